package tracer

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/services"
)

// attachNative reads another program's table from "nft -j list table". It knows
// only the plainest rules, enough for a firewall such as firewalld. Any other
// counts as one that cannot be judged.
func (s *Ruleset) attachNative(name string, listing []byte) error {
	var items struct {
		Nftables []struct {
			Chain *struct {
				Name, Type, Hook, Policy string
				Prio                     int
			}
			Rule *struct {
				Chain  string
				Handle int
				Expr   []any
			}
		}
	}
	if err := json.Unmarshal(listing, &items); err != nil {
		return err
	}
	if family, _, _ := strings.Cut(name, " "); family == "netdev" || family == "bridge" {
		if bytes.Contains(listing, []byte(`"drop"`)) || bytes.Contains(listing, []byte(`"reject"`)) {
			return fmt.Errorf("the %s family is not followed", family)
		}
		return nil
	}
	table, chains, rules := &Table{Program: "nftables", Name: name}, map[string]*Chain{}, map[string][]*Rule{}
	for _, item := range items.Nftables {
		if c := item.Chain; c != nil {
			at := slices.Index(hookNames, c.Hook)
			chains[c.Name] = &Chain{
				Table: table, Name: c.Name, Rules: func() []*Rule { return rules[c.Name] },
				Base: at >= 0, NAT: c.Type == "nat", Drops: c.Policy == "drop", hook: hook(at), priority: c.Prio,
			}
			// A table that iptables cannot print may still have chains that it listed.
			if at >= 0 && !madeByIPTables(name, c.Name) {
				s.attach(chains[c.Name])
			}
		}
	}
	for _, item := range items.Nftables {
		if r := item.Rule; r != nil {
			rule := Rule{Chain: chains[r.Chain], Text: fmt.Sprintf("the rule with handle %d", r.Handle)}
			rules[r.Chain] = append(rules[r.Chain], s.nftRules(rule, r.Expr, chains)...)
		}
	}
	return nil
}

// member takes apart an object of one key, which is how nft writes an expression.
func member(expression any) (key string, value any) {
	object, _ := expression.(map[string]any)
	for key, value := range object {
		return key, value
	}
	return "", nil
}

func get[T any](object any, key string) T {
	members, _ := object.(map[string]any)
	value, _ := members[key].(T)
	return value
}

var nftActions = map[string]Action{
	"accept": Accept, "drop": Drop, "reject": Reject, "return": Return, "jump": Jump, "goto": Goto,
	"masquerade": Masquerade, "snat": Masquerade, "notrack": Untrack,
	"queue": Opaque, "dnat": Opaque, "redirect": Opaque, "tproxy": Opaque,
}

// nftRules reads one rule. A verdict map becomes a rule for each of its entries.
func (s *Ruleset) nftRules(r Rule, statements []any, chains map[string]*Chain) (rules []*Rule) {
	for _, statement := range statements {
		kind, value := member(statement)
		entries := get[[]any](get[any](value, "data"), "set")
		switch action, decides := nftActions[kind]; {
		case kind == "match":
			r.matches = append(r.matches, s.nftMatch(&r, get[string](value, "op"), get[any](value, "left"), get[any](value, "right")))
		case kind == "vmap" && entries != nil:
			for _, entry := range entries {
				if pair, _ := entry.([]any); len(pair) == 2 {
					one := r
					one.addresses, one.ports = slices.Clip(r.addresses), slices.Clip(r.ports)
					one.matches = append(slices.Clip(r.matches), s.nftMatch(&one, "==", get[any](value, "key"), pair[0]))
					rules = append(rules, s.nftRules(one, pair[1:], chains)...)
				}
			}
			return rules
		case kind == "vmap" || kind == "xt":
			// Nothing says whether it matches, or what it decides.
			r.matches, r.Action = append(r.matches, always(unknown)), Opaque
			return []*Rule{&r}
		case decides:
			if r.Action, r.Next = action, chains[get[string](value, "target")]; action == Masquerade {
				r.change = func(p *Packet) { p.masquerade(netip.Addr{}) }
			}
			return []*Rule{&r}
		case !slices.Contains([]string{"counter", "log", "comment", "mangle"}, kind):
			r.matches = append(r.matches, always(unknown))
		}
	}
	return nil
}

func (s *Ruleset) nftMatch(r *Rule, op string, left, right any) match {
	values, isList := right.([]any)
	if set := get[[]any](right, "set"); set != nil {
		values = set
	} else if !isList {
		values = []any{right}
	}
	m := anyOf(values, func(value any) match { return s.nftValue(r, left, value) }).unless(op == "!=")
	if op != "==" && op != "!=" && op != "in" {
		m = always(unknown)
	}
	// A header's field also asks for that header.
	has := always(yes)
	switch header := get[string](get[any](left, "payload"), "protocol"); header {
	case "", "th", "ether":
	case "ip", "ip6":
		has = always(truthOf((header == "ip") == (s.family == services.IPv4)))
	default:
		has = protocolIs(header)
	}
	return func(p *Packet) truth { return min(has(p), m(p)) }
}

func (s *Ruleset) nftValue(r *Rule, left, value any) match {
	first, last := value, value
	if ends := get[[]any](value, "range"); len(ends) == 2 {
		first, last = ends[0], ends[1]
	}
	word, _ := value.(string)
	low, isNumber := first.(float64)
	high, _ := last.(float64)
	kind, operand := member(left)
	key := kind + " " + get[string](operand, "key") + get[string](operand, "field")
	of := (*Packet).to
	if strings.HasPrefix(key, "payload s") {
		of = (*Packet).from
	}
	switch pair, _ := operand.([]any); {
	case strings.HasPrefix(word, "@"): // a named set
	case key == "payload saddr" || key == "payload daddr":
		if prefix := get[any](value, "prefix"); prefix != nil {
			return r.addressIn(of, fmt.Sprint(get[string](prefix, "addr"), "/", get[float64](prefix, "len")))
		}
		return r.addressIn(of, fmt.Sprint(first)+"-"+fmt.Sprint(last))
	case isNumber && (key == "payload sport" || key == "payload dport"):
		return r.portIn(of, int(low), int(high))
	case isNumber && kind == "&" && len(pair) == 2 && get[string](get[any](pair[0], "ct"), "key") == "mark":
		mask, _ := pair[1].(float64)
		return markIs(true, uint32(low), uint32(mask))
	case kind == "fib" && value == false && slices.Contains(get[[]any](operand, "flags"), "iif"):
		return when(routesBack).unless(true)
	case word == "":
	case strings.HasPrefix(key, "meta iif") || strings.HasPrefix(key, "meta oif"):
		if suffix := key[len("meta iif"):]; suffix == "" || suffix == "name" {
			return linkIs(key[5] == 'o', word, "*")
		}
	case key == "meta nfproto":
		return always(truthOf((word == "ipv4") == (s.family == services.IPv4)))
	case key == "meta l4proto" || key == "payload protocol" || key == "payload nexthdr":
		return protocolIs(word)
	case key == "ct state" || key == "ct status" || key == "ct direction":
		return stateIs(word)
	}
	return always(unknown)
}
