package diff

import (
	"slices"
	"strings"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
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
			words := iptables.Words(string(r))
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
		target, _ := iptables.Target(string(r))
		return target
	}
	return r.value("-j") + r.value("-g")
}

func (r rule) role() render.Role {
	role, _ := render.RoleOf(r.target())
	return role
}

func (r rule) address(flag string) string {
	address, _, _ := strings.Cut(r.value(flag), "/")
	return address
}

// port is spelt as in a service file.
func (r rule) port() string {
	return strings.Replace(r.value("--dport")+r.value("--dports"), ":", "-", 1) + "/" + r.value("-p")
}

// frontend is the same for the leaf that dispatches and the one that matches.
func (r rule) frontend() string {
	return r.address("-d") + r.address("--ctorigdst") + " " + strings.Replace(r.value("--ctorigdstport"), ":", "-", 1) + r.port()
}

func rulesOf(body string) (rules []rule) {
	for line := range strings.Lines(body) {
		rules = append(rules, rule(strings.TrimSuffix(line, "\n")))
	}
	return rules
}

// forest is what the trees of one rule set hold, whatever their shape.
type forest struct {
	leaves   map[string][]rule // by service, sorted
	hairpins map[string]rule   // by address
	branches map[place]rule    // by the chain that each leads to
	matches  [2][]rule         // the leaves under STILL-MATCH, by table
	// flaws holds, by chain, what no render would have written there.
	flaws map[place][]string
}

type place struct {
	table render.Table
	chain string
}

func isTree(role render.Role) bool {
	return role == render.RoleDispatch || role == render.RoleHairpin || role == render.RoleOpen || role == render.RoleMatch
}

func isOfPort(role render.Role) bool {
	return role == render.RolePick || role == render.RolePickLocal || role == render.RoleExternal || role == render.RoleFirewall
}

func readForest(set render.RuleSet) forest {
	f := forest{map[string][]rule{}, map[string]rule{}, map[place]rule{}, [2][]rule{}, map[place][]string{}}
	for _, table := range render.Tables() {
		var inner []string
		for chain, body := range set[table] {
			role, hash := render.RoleOf(chain)
			if !isTree(role) {
				continue
			}
			if hash != "" && body != "" {
				inner = append(inner, chain)
			}
			for _, stray := range f.readNode(table, role, rulesOf(body)) {
				f.flaws[place{table, chain}] = append(f.flaws[place{table, chain}], "- "+string(stray))
			}
		}
		for _, chain := range inner {
			if f.branches[place{table, chain}] == "" {
				f.flaws[place{table, chain}] = append(f.flaws[place{table, chain}], "no rule leads to it")
			}
		}
	}
	for _, leaves := range f.leaves {
		slices.Sort(leaves)
	}
	return f
}

func (f *forest) readNode(table render.Table, role render.Role, rules []rule) (strays []rule) {
	for i, r := range rules {
		target := r.target()
		leadsTo, _ := render.RoleOf(target)
		service := r.service()
		switch {
		case leadsTo == role:
			f.branches[place{table, target}] = r
		case role == render.RoleMatch && leadsTo == render.RoleFrame:
			f.matches[table] = append(f.matches[table], r)
		case role == render.RoleHairpin && target == "MASQUERADE":
			f.hairpins[r.address("-d")] = r
		case service != "" && (role == render.RoleDispatch && isOfPort(leadsTo) || role == render.RoleOpen && target == "ACCEPT"):
			f.leaves[service] = append(f.leaves[service], r)
		case leadsTo == render.RoleCluster && i+1 < len(rules) && rules[i+1].service() != "":
			// A cluster IP outside the service ranges is marked just ahead of its leaf.
			next := rules[i+1].service()
			f.leaves[next] = append(f.leaves[next], r)
		default:
			strays = append(strays, r)
		}
	}
	return strays
}

// service returns the "namespace/name" that a leaf's comment starts with.
func (r rule) service() string {
	if name, _, _ := strings.Cut(r.value("--comment"), ":"); strings.Count(name, "/") == 1 {
		return name
	}
	return ""
}

// reading is a family whose two sides have been sorted by service.
type reading struct {
	*family
	before, after forest
	// chains lists each service's nat chains, of either side.
	chains map[string][]string
	owned  map[string]bool
	// reshapes remembers the answers of reshaped.
	reshapes map[render.Role]bool
}

func read(f *family) *reading {
	r := &reading{
		family: f, before: readForest(f.have), after: readForest(f.want),
		chains: map[string][]string{}, owned: map[string]bool{}, reshapes: map[render.Role]bool{},
	}
	owners := map[string]string{} // by hash
	for _, side := range [...]forest{r.before, r.after} {
		for service, leaves := range side.leaves {
			for _, leaf := range leaves {
				if _, hash := render.RoleOf(leaf.value("-g")); hash != "" {
					owners[hash] = service
				}
			}
		}
	}
	for _, chains := range [...]render.Chains{f.want[render.NAT], f.have[render.NAT]} {
		for chain, body := range chains {
			role, hash := render.RoleOf(chain)
			service := owners[hash]
			if !isOfPort(role) || service == "" {
				continue
			}
			r.own(service, chain)
			if !strings.Contains(body, render.ChainPrefix) {
				continue
			}
			for _, each := range rulesOf(body) {
				if role := each.role(); role == render.RoleAllow || role == render.RoleEndpoint {
					r.own(service, each.target())
				}
			}
		}
	}
	return r
}

func (r *reading) own(service, chain string) {
	if !r.owned[chain] {
		r.owned[chain] = true
		r.chains[service] = append(r.chains[service], chain)
	}
}

// differs reports whether a sync would write or delete a chain.
func (f *family) differs(table render.Table, chain string) bool {
	have, had := f.have[table][chain]
	want, wanted := f.want[table][chain]
	return had != wanted || have != want
}

// touches reports whether any rule of a service differs.
func (r *reading) touches(service string) bool {
	return !slices.Equal(r.before.leaves[service], r.after.leaves[service]) ||
		slices.ContainsFunc(r.chains[service], func(chain string) bool { return r.differs(render.NAT, chain) })
}
