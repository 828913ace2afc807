package explain

import (
	"strings"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
)

// chain is one chain of the dump, parsed.
type chain struct {
	table, name string
	role        render.Role
	policy      string // of a built-in chain
	rules       []*rule
}

// rule is one line of iptables-save.
type rule struct {
	chain   *chain
	text    string
	comment string
	matches []match
	target  string
	goes    bool // -g: the caller's caller is returned to
	options options
}

// match is one "-m" and its options. The built-in matches have no module.
type match struct {
	module  string
	options options
}

type option struct {
	name    string
	values  []string
	negated bool
}

type options []option

func (o option) value() string { return strings.Join(o.values, " ") }

func (all options) find(name string) (value string, found bool) {
	for _, o := range all {
		if o.name == name {
			return o.value(), true
		}
	}
	return "", false
}

func (all options) has(name string) bool {
	_, found := all.find(name)
	return found
}

// String gives the rule as the arguments that would add it.
func (r *rule) String() string { return "-t " + r.chain.table + " -A " + r.chain.name + " " + r.text }

func (r *rule) isForeign() bool { return r != nil && r.chain.role == render.RoleForeign }

// freeText lists the options whose value may look like an option.
var freeText = map[string]bool{"--comment": true, "--log-prefix": true, "--nflog-prefix": true, "--string": true, "--name": true}

func parseRule(c *chain, text string) *rule {
	r := &rule{chain: c, text: text, matches: []match{{}}}
	words, negated := iptables.Words(text), false
	for len(words) > 0 {
		o := option{name: words[0], negated: negated}
		if words, negated = words[1:], o.name == "!"; negated {
			continue
		}
		n := 0
		for n < len(words) && (n == 0 && freeText[o.name] || words[n] != "!" && !strings.HasPrefix(words[n], "-")) {
			n++
		}
		o.values, words = words[:n], words[n:]
		switch last := &r.matches[len(r.matches)-1]; {
		case o.name == "-j" || o.name == "-g":
			r.target, r.goes = o.value(), o.name == "-g"
		case o.name == "-m":
			r.matches = append(r.matches, match{module: o.value()})
		case r.target != "":
			r.options = append(r.options, o)
		case o.name == "--comment":
			r.comment = o.value()
		default:
			last.options = append(last.options, o)
		}
	}
	return r
}

// ruleSet parses a chain when a packet first enters it, as one packet sees few.
type ruleSet struct {
	dump   iptables.Dump
	parsed map[[2]string]*chain
	calls  map[position]*position
}

func newRuleSet(dump iptables.Dump) *ruleSet {
	return &ruleSet{dump, map[[2]string]*chain{}, map[position]*position{}}
}

// intern gives equal positions one address, so that packets in them compare equal.
func (s *ruleSet) intern(at position) *position {
	if s.calls[at] == nil {
		s.calls[at] = &at
	}
	return s.calls[at]
}

// chain returns nil where the table has no such chain.
func (s *ruleSet) chain(table, name string) *chain {
	if c, known := s.parsed[[2]string{table, name}]; known {
		return c
	}
	var c *chain
	t := s.dump[table]
	if _, exists := t.Chains[name]; exists {
		c = &chain{table: table, name: name, policy: t.Policies[name]}
		c.role, _ = render.RoleOf(name)
		for _, text := range t.Rules(name) {
			c.rules = append(c.rules, parseRule(c, text))
		}
	}
	s.parsed[[2]string{table, name}] = c
	return c
}
