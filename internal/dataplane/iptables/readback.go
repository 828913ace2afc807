package iptables

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

// rule is one rule of a chain of ours.
type rule string

// value returns the word after a flag.
func (r rule) value(flag string) string {
	for rest := string(r); rest != ""; {
		var word string
		if word, rest, _ = strings.Cut(rest, " "); word == flag {
			value, _, _ := strings.Cut(rest, " ")
			return strings.Trim(value, `"`)
		}
		// Our rules have no space inside a word, so they are spared the slow way.
		if strings.Count(word, `"`) == 1 {
			words := Words(string(r))
			if i := slices.Index(words, flag); i >= 0 && i+1 < len(words) {
				return words[i+1]
			}
			break
		}
	}
	return ""
}

func (r rule) target() string {
	if strings.Contains(string(r), `"`) {
		target, _ := Target(string(r))
		return target
	}
	return r.value("-j") + r.value("-g")
}

func (r rule) role() render.Role {
	role, _ := render.RoleOf(r.target())
	return role
}

// socket is the same for the leaf that dispatches and the one that matches.
func (r rule) socket() (at plan.Socket) {
	address, _, _ := strings.Cut(r.value("-d")+r.value("--ctorigdst"), "/")
	at.Address, _ = netip.ParseAddr(address)
	at.Protocol, _ = services.ParseProtocol(r.value("-p"))
	first, last, _ := strings.Cut(r.value("--dport")+r.value("--dports")+r.value("--ctorigdstport"), ":")
	low, _ := strconv.ParseUint(first, 10, 16)
	high, _ := strconv.ParseUint(last, 10, 16)
	at.First, at.Last = uint16(low), uint16(max(low, high))
	return at
}

func (r rule) step(family services.Family) (s backend.Step) {
	if seconds, err := strconv.Atoi(r.value("--seconds")); err == nil {
		return backend.Step{Sticky: time.Duration(seconds) * time.Second}
	}
	s.Chance, _ = strconv.ParseFloat(cmp.Or(r.value("--probability"), "1"), 64)
	switch target := r.target(); {
	case target == "DNAT":
		to := r.value("--to-destination")
		if addr, err := netip.ParseAddr(to); err == nil {
			s.Target = netip.AddrPortFrom(addr, 0)
		} else {
			s.Target, _ = netip.ParseAddrPort(to)
		}
	case r.role() == render.RoleDrop:
		s.Drop = true
	case target == "RETURN" || isOurs(target):
		if s.Next = target; r.value("--src-type") == "" && r.value("!") == "" {
			s.Clients, _ = netip.ParsePrefix(cmp.Or(r.value("-s"), [...]string{"0.0.0.0/0", "::/0"}[family]))
		}
	}
	return s
}

func rulesOf(body string) (rules []rule) {
	for line := range strings.Lines(body) {
		rules = append(rules, rule(strings.TrimSuffix(line, "\n")))
	}
	return rules
}

// forest is what the trees of one rule set hold, whatever their shape.
type forest struct {
	*backend.Rules
	leaves   map[services.Name][]rule // sorted
	hairpins map[netip.Addr]rule
	branches map[chainIn]rule // by the chain that each leads to
	matches  [2][]rule        // the leaves under STILL-MATCH, by table
	// flaws holds, by chain, what no render would have written there.
	flaws map[chainIn][]string
}

type chainIn struct {
	table render.Table
	chain string
}

func isTree(role render.Role) bool {
	return role == render.RoleDispatch || role == render.RoleHairpin || role == render.RoleOpen || role == render.RoleMatch
}

func isOfPort(role render.Role) bool {
	return role == render.RolePick || role == render.RolePickLocal || role == render.RoleExternal || role == render.RoleFirewall
}

var jobs = map[render.Role]backend.Job{
	render.RoleFirewall: backend.Balancer, render.RoleExternal: backend.External, render.RolePick: backend.Pick,
	render.RolePickLocal: backend.PickLocal, render.RoleEndpoint: backend.PickAmong, render.RoleAllow: backend.Allow,
}

// ReadBack returns what our chains say.
func ReadBack(family services.Family, set render.RuleSet) *backend.Rules {
	return readForest(family, set).Rules
}

func readForest(family services.Family, set render.RuleSet) forest {
	f := forest{leaves: map[services.Name][]rule{}, hairpins: map[netip.Addr]rule{}, branches: map[chainIn]rule{}, flaws: map[chainIn][]string{}}
	f.Rules = backend.NewRules(func(chain string) (_ backend.Job, steps []backend.Step) {
		body, exists := set[render.NAT][chain]
		role, _ := render.RoleOf(chain)
		if !exists || jobs[role] == backend.NoJob {
			return backend.NoJob, nil
		}
		for _, r := range rulesOf(body) {
			steps = append(steps, r.step(family))
		}
		return jobs[role], steps
	})
	for _, r := range rulesOf(set[render.NAT]["STILL-SERVICES"]) {
		if serviceRange, err := netip.ParsePrefix(r.value("-d")); err == nil && r.role() == render.RoleCluster {
			f.ServiceRanges = append(f.ServiceRanges, serviceRange)
		}
	}
	for _, table := range render.Tables() {
		var inner []chainIn
		for chain, body := range set[table] {
			role, hash := render.RoleOf(chain)
			if isTree(role) {
				f.readNode(chainIn{table, chain}, role, rulesOf(body))
			}
			if isTree(role) && hash != "" && body != "" {
				inner = append(inner, chainIn{table, chain})
			}
		}
		for _, at := range inner {
			if f.branches[at] == "" {
				f.flaws[at] = append(f.flaws[at], "no rule leads to it")
			}
		}
	}
	for _, leaves := range f.leaves {
		slices.Sort(leaves)
	}
	return f
}

func (f *forest) readNode(at chainIn, role render.Role, rules []rule) {
	for i, r := range rules {
		target, labelled := r.target(), r
		leadsTo, hash := render.RoleOf(target)
		if leadsTo == render.RoleCluster && i+1 < len(rules) {
			// A cluster IP outside the service ranges is marked just ahead of its leaf.
			labelled = rules[i+1]
		}
		name, label, named := backend.Labelled(labelled.value("--comment"))
		switch {
		case leadsTo == role:
			f.branches[chainIn{at.table, target}] = r
		case role == render.RoleMatch && leadsTo == render.RoleFrame:
			f.matches[at.table] = append(f.matches[at.table], r)
		case role == render.RoleHairpin && target == "MASQUERADE":
			addr := r.socket().Address
			f.hairpins[addr], f.Hairpins[addr] = r, true
		case named && role == render.RoleDispatch && isOfPort(leadsTo):
			external := leadsTo == render.RoleExternal || leadsTo == render.RoleFirewall
			picks := []string{"STILL-SVC-" + hash, "STILL-SVL-" + hash}
			f.Entries[name] = append(f.Entries[name], backend.Entry{
				Socket: r.socket(), Label: label, External: external, Chain: target,
				Beside: picks, Behind: []string{"STILL-EXT-" + hash},
			})
			f.leaves[name] = append(f.leaves[name], r)
		case named && (leadsTo == render.RoleCluster || role == render.RoleOpen && target == "ACCEPT"):
			if port := r.socket(); role == render.RoleOpen && !port.Address.IsValid() {
				f.HealthPorts[name] = port.First
			}
			f.leaves[name] = append(f.leaves[name], r)
		default:
			f.flaws[at] = append(f.flaws[at], "- "+string(r))
		}
	}
}
