package doctor

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"stillproxy/route"
	"stillproxy/services"
)

type nftTable struct{ family, name string }

func (t nftTable) String() string { return t.family + " " + t.name }

func (t nftTable) sees(family services.Family) bool {
	return t.family == "inet" || t.family == [...]string{"ip", "ip6"}[family]
}

// baseChains asks only a kernel that has nftables running, as asking would load it.
func (e *exam) baseChains() ([]route.BaseChain, error) {
	if !e.modules().present("nf_tables") {
		return nil, nil
	}
	return route.BaseChains()
}

func madeByIPTables(c route.BaseChain) bool {
	return c.Family != "inet" && slices.Contains([]string{"filter", "nat", "mangle", "raw", "security"}, c.Table) &&
		slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, c.Name)
}

// hasNFTablesChains reports whether iptables' nft back end is in use.
func (e *exam) hasNFTablesChains(family services.Family) bool {
	chains, _ := e.baseChains()
	return slices.ContainsFunc(chains, func(c route.BaseChain) bool { return madeByIPTables(c) && nftTable{c.Family, c.Table}.sees(family) })
}

// checkNFTables looks at tables such as firewalld's. A packet must get past
// every base chain, so no accept of ours helps there.
func checkNFTables(e *exam) {
	chains, err := e.baseChains()
	if err != nil {
		e.blind(err)
	}
	tables := map[nftTable][]string{}
	for _, c := range chains {
		if table := (nftTable{c.Family, c.Table}); !madeByIPTables(c) && slices.ContainsFunc(e.served, table.sees) {
			tables[table] = append(tables[table], c.Name)
		}
	}
	for _, table := range slices.SortedFunc(maps.Keys(tables), func(a, b nftTable) int { return cmp.Compare(a.String(), b.String()) }) {
		switch {
		case table.name == "kube-proxy":
			e.foundKubeProxy("nft delete table "+table.String(), "kube-proxy's nftables table "+table.String()+" is still there")
		case !installed("nft"):
			e.note("the nftables table %s may stop service traffic, and cannot be read without the nft program", table)
		default:
			if err := e.judgeNFTable(table, tables[table]); err != nil {
				e.note("the nftables table %s may stop service traffic, and cannot be read: %v", table, err)
			}
		}
	}
}

func (e *exam) judgeNFTable(table nftTable, baseChains []string) error {
	// nft joins its arguments into a script, in which such a name would be a command.
	if !plainWord.MatchString(table.name) {
		return strconv.ErrSyntax
	}
	text, err := e.output("nft", "-j", "list", "table", table.family, table.name)
	if err != nil {
		return err
	}
	walls, err := nftWalls(table.String(), text, baseChains)
	told := map[cure]bool{} // An inet table stops both families alike.
	for _, family := range e.served {
		if !table.sees(family) {
			continue
		}
		for _, b := range e.blocks(family, walls) {
			if c := e.nftCure(table, b); !told[c] {
				told[c] = true
				e.found(c, "%s %s, whatever iptables accepts: %s", b.where("nftables"), b.effect(), b.text())
			}
		}
	}
	return err
}

func (e *exam) nftCure(table nftTable, b *blockage) cure {
	if table.name != "firewalld" {
		if !plainWord.MatchString(b.chain) {
			return byHand("put %q ahead of that rule", b.first.passNFT(e.mark())+" accept")
		}
		place := "insert"
		if b.rule == nil {
			place = "add"
		}
		return run("%s", shell("nft", strings.Join([]string{place, "rule", table.String(), b.chain, b.first.passNFT(e.mark()), "accept"}, " "))).
			and("Make the same change where the rules come from, such as /etc/sysconfig/nftables.conf.")
	}
	// firewalld writes its table anew on each reload.
	p, words := b.first, []string{"firewall-cmd", "--permanent"}
	switch {
	case p.fromHost || p.kind == toService && !p.source.IsValid() && !p.endsHere:
		return byHand("add a firewalld policy that accepts traffic to %s; from version 1.0 on, firewalld lets translated flows pass unless told otherwise", p.target.Addr())
	case !p.source.IsValid():
		words = append(words, "--add-port="+strconv.Itoa(int(p.target.Port()))+"/"+p.protocol.String())
	default:
		words = append(words, "--zone=trusted")
		for _, pods := range e.podSubnets() {
			if slices.Contains(e.served, services.FamilyOf(pods.Addr())) {
				words = append(words, "--add-source="+pods.String())
			}
		}
	}
	return run("%s && firewall-cmd --reload", shell(words...))
}

// podSubnets returns the pod ranges, and the bridge's subnets that lie outside them.
func (e *exam) podSubnets() []netip.Prefix {
	subnets := slices.Clone(e.site.PodRanges)
	for _, own := range e.site.Locality.BridgeSubnets {
		if !services.InRanges(e.site.PodRanges, own.Addr()) {
			subnets = append(subnets, own)
		}
	}
	return subnets
}
