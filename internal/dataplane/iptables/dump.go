package iptables

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"stillproxy/render"
)

// Dump is what iptables-save printed, by table name.
type Dump map[string]Table

// Table is everyone's chains in one table.
type Table struct {
	Chains   render.Chains
	Policies map[string]string // of the built-in chains
}

// A protocol's name comes from /etc/protocols, where there is one.
var protocolSpellings = strings.NewReplacer("-p icmpv6 ", "-p ipv6-icmp ", "-p 58 ", "-p ipv6-icmp ", "-p 132 ", "-p sctp ")

// ParseDump reads the output of iptables-save or of "iptables -S", and may change it.
func ParseDump(text []byte) (Dump, error) {
	dump := Dump{}
	var (
		table Table
		chain string
		body  []byte
	)
	flush := func() {
		if len(body) > 0 {
			table.Chains[chain] += string(body)
			body = body[:0]
		}
	}
	for line := range bytes.Lines(unbroken(text)) {
		switch {
		case line[0] == '*':
			table = Table{render.Chains{}, map[string]string{}}
			dump[string(bytes.TrimSpace(line[1:]))] = table
		case line[0] == '#' && bytes.Contains(line, []byte("is incompatible")):
			if bytes.Contains(line, []byte("nat'")) || bytes.Contains(line, []byte("filter'")) {
				return nil, fmt.Errorf("iptables-save says %q: another program wrote to it with nft", bytes.TrimSpace(line[1:]))
			}
		case table.Chains == nil:
		case line[0] == ':':
			if fields := bytes.Fields(line[1:]); len(fields) >= 2 {
				table.Chains[string(fields[0])] = ""
				if policy := string(fields[1]); policy != "-" {
					table.Policies[string(fields[0])] = policy
				}
			}
		case bytes.HasPrefix(line, []byte("-N ")), bytes.HasPrefix(line, []byte("-P ")):
			name, policy, builtIn := strings.Cut(strings.TrimSpace(string(line[3:])), " ")
			if flush(); builtIn {
				table.Policies[name] = policy
			}
			table.Chains[name] = ""
		case bytes.HasPrefix(line, []byte("-A ")):
			name, rule, _ := bytes.Cut(bytes.TrimSpace(line[3:]), []byte(" "))
			if string(name) != chain {
				flush()
				chain = string(name)
			}
			if bytes.Contains(rule, []byte("-m icmp6")) || bytes.Contains(rule, []byte("-p 132 ")) {
				rule = []byte(protocolSpellings.Replace(string(rule)))
			}
			body = append(append(body, rule...), '\n')
		default:
			flush()
		}
	}
	flush()
	return dump, nil
}

// unbroken turns the line breaks within quoted text, such as a comment that was
// written on two lines, into spaces. iptables-save prints them as they are.
func unbroken(text []byte) []byte {
	for at := 0; ; at++ {
		quote := bytes.Index(text[at:], []byte(` "`))
		if quote < 0 {
			return text
		}
		option := text[at+bytes.LastIndexAny(text[at:at+quote], " \n")+1:]
		if at += quote + 1; !bytes.HasPrefix(option, []byte("--")) {
			continue
		}
		for at++; at < len(text) && text[at] != '"'; at++ {
			switch text[at] {
			case '\\':
				at++
			case '\n':
				text[at] = ' '
			}
		}
		if at >= len(text) {
			return text
		}
	}
}

// Ours returns our chains.
func (d Dump) Ours() render.RuleSet {
	var ours render.RuleSet
	for _, table := range render.Tables() {
		ours[table] = render.Chains{}
		for name, rules := range d[table.String()].Chains {
			if isOurs(name) {
				ours[table][name] = rules
			}
		}
	}
	return ours
}

// Size returns the number of rules.
func (d Dump) Size() (rules int) {
	for _, table := range d {
		for _, text := range table.Chains {
			rules += strings.Count(text, "\n")
		}
	}
	return rules
}

func isOurs(chain string) bool { return strings.HasPrefix(chain, render.ChainPrefix) }

// Rules returns the rules of a chain.
func (t Table) Rules(chain string) []string {
	if t.Chains[chain] == "" {
		return nil
	}
	return strings.Split(strings.TrimSuffix(t.Chains[chain], "\n"), "\n")
}

// Words splits a rule into its arguments, undoing the quoting of iptables-save.
func Words(rule string) []string {
	var (
		words           []string
		word            []byte
		quoted, escaped bool
	)
	for i, c := range []byte(rule + " ") {
		switch {
		case escaped:
			word, escaped = append(word, c), false
		case c == '\\' && quoted:
			escaped = true
		case c == '"':
			quoted = !quoted
		case c != ' ' || quoted:
			word = append(word, c)
		case i > 0 && rule[i-1] != ' ':
			words, word = append(words, string(word)), word[:0]
		}
	}
	return words
}

// Target returns where a rule jumps or goes to, and whether it does so for
// every packet.
func Target(rule string) (target string, always bool) {
	words := Words(rule)
	if i := slices.Index(words, "--comment"); i >= 2 && i+1 < len(words) {
		words = slices.Delete(words, i-2, i+2)
	}
	i := slices.IndexFunc(words, func(word string) bool { return word == "-j" || word == "-g" })
	if i < 0 || i+1 == len(words) {
		return "", false
	}
	return words[i+1], i == 0
}

// addPinned adds to want, empty, each leftover chain of ours that a rule of
// someone else's points at. The kernel would refuse the write that deletes it.
func (d Dump) addPinned(want render.RuleSet) {
	for _, table := range render.Tables() {
		found := d[table.String()]
		for name, rules := range found.Chains {
			if isOurs(name) || !strings.Contains(rules, render.ChainPrefix) {
				continue
			}
			for _, rule := range found.Rules(name) {
				target, _ := Target(rule)
				if _, wanted := want[table][target]; isOurs(target) && !wanted && !isJump(name, rule) {
					want[table][target] = ""
				}
			}
		}
	}
}
