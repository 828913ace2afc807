package doctor

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
)

// iptablesWalls reads the rules of others. With shared, ours are in the same tables.
func iptablesWalls(dump iptables.Dump, shared bool) (walls []*wall) {
	for _, name := range []string{"raw", "mangle", "nat", "filter"} {
		table, chains := dump[name], map[string][]rule{}
		for chain := range table.Chains {
			// kube-proxy has a check of its own.
			if !strings.HasPrefix(chain, render.ChainPrefix) && !iptables.IsKubeProxyChain(chain) {
				_, builtIn := table.Policies[chain]
				for _, text := range table.Rules(chain) {
					chains[chain] = append(chains[chain], iptablesRule(text, table, shared && name == "nat", builtIn))
				}
			}
		}
		for _, entry := range slices.Sorted(maps.Keys(table.Policies)) {
			if name == "nat" && entry == "INPUT" {
				continue
			}
			walls = append(walls, &wall{
				table: name, entry: entry, hook: strings.ToLower(entry), chains: chains, drops: table.Policies[entry] == "DROP",
				translated: name == "filter" || entry == "FORWARD" || entry == "INPUT",
			})
		}
	}
	return walls
}

// passingJumps are the jumps of ours past which no other rule matters.
var passingJumps = func() (targets []string) {
	for _, j := range render.Jumps() {
		if j.Placement != render.AheadOfAccepts {
			targets = append(targets, j.To)
		}
	}
	return targets
}()

// iptablesRule reads a rule. In ourNAT, one that ends the walk keeps the packet from us.
func iptablesRule(text string, table iptables.Table, ourNAT, builtIn bool) rule {
	r, words := rule{text: text}, iptables.Words(text)
	var module string
	for negate := false; len(words) > 0; {
		option, value := words[0], ""
		if option == "!" {
			negate, words = true, words[1:]
			continue
		}
		if words = words[1:]; len(words) > 0 && (option == "--comment" || words[0] != "!" && !strings.HasPrefix(words[0], "-")) {
			value, words = words[0], words[1:]
		}
		switch option {
		case "-m":
			if module = value; !slices.Contains(judgedModules, module) {
				r.tests = append(r.tests, unknown)
			}
		case "--comment":
		case "-j", "-g":
			r.target = value
			_, isChain := table.Chains[value]
			switch {
			case slices.Contains(passingJumps, value):
				r.action = accept
			case isChain:
				r.action = map[string]action{"-j": jump, "-g": goTo}[option]
			case ourNAT && (value == "ACCEPT" || value == "RETURN" && builtIn), value == "CT" && slices.Contains(words, "--notrack"):
				r.action = block
			default:
				r.action = iptablesActions[value]
			}
			return r
		default:
			t := iptablesTest(module, option, value)
			if negate {
				t = t.negated()
			}
			r.tests, negate = append(r.tests, t), false
		}
	}
	return r
}

var iptablesActions = map[string]action{
	"ACCEPT": accept, "QUEUE": accept, "NFQUEUE": accept, "RETURN": leave,
	"DROP": block, "REJECT": block, "DNAT": block, "REDIRECT": block, "NETMAP": block, "NOTRACK": block,
}

// judgedModules match every packet until an option says otherwise.
var judgedModules = []string{"comment", "tcp", "udp", "sctp", "multiport", "state", "conntrack", "connmark", "addrtype"}

func iptablesTest(module, option, value string) test {
	each := func(one func(string) test) test {
		var tests []test
		for item := range strings.SplitSeq(value, ",") {
			tests = append(tests, one(item))
		}
		return anyOf(tests)
	}
	switch {
	case option == "-s" || option == "-d":
		if prefix, err := netip.ParsePrefix(value); err == nil {
			return addressIn(option == "-d", prefix.Contains)
		}
	case option == "-i" || option == "-o":
		return interfaceIs(option == "-o", value, "+")
	case option == "-p":
		return protocolIs(value)
	case option == "--dport" || option == "--dports":
		return each(iptablesPorts)
	case option == "--state" || option == "--ctstate":
		return each(stateIs)
	case option == "--dst-type" && value == "LOCAL":
		return func(v view) answer { return answerOf(v.translated && v.endsHere || !v.translated && v.dialsHost) }
	case option == "--mark" && module == "connmark":
		markText, maskText, _ := strings.Cut(value, "/")
		mark, _ := strconv.ParseUint(markText, 0, 32)
		mask, _ := strconv.ParseUint(maskText, 0, 32)
		return connmarkIs(uint32(mark), uint32(mask))
	}
	return unknown
}

func iptablesPorts(text string) test {
	firstText, lastText, isRange := strings.Cut(text, ":")
	if !isRange {
		lastText = firstText
	}
	first, firstErr := strconv.ParseUint(firstText, 10, 16)
	last, lastErr := strconv.ParseUint(lastText, 10, 16)
	if firstErr != nil || lastErr != nil {
		return unknown
	}
	return portIn(uint16(first), uint16(last))
}

// iptablesCure lets our traffic past a rule and leaves the rule as it is. Before
// the nat table nothing tells that traffic from other, so there the rule must go.
func (b *blockage) iptablesCure(program, mark string) cure {
	const lasting = "Make the same change where the rules come from, or the next restore undoes it."
	switch {
	case b.wall.translated:
		insert := []string{program, "-w", "-t", b.wall.table, "-I", b.chain, strconv.Itoa(b.position)}
		return run("%s", shell(slices.Concat(insert, b.first.passIPTables(mark), []string{"-j", "ACCEPT"})...)).and(lasting)
	case b.rule == nil:
		return run("%s", shell(program, "-w", "-t", b.wall.table, "-P", b.chain, "ACCEPT")).and(lasting)
	}
	return run("%s", hook{table: b.wall.table, chain: b.chain, rule: b.rule.text}.deletion(program)).
		and("If the rule is needed, narrow it so that it spares the service. " + lasting)
}
