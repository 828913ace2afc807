package doctor

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
)

// nftListing is what "nft -j list table" prints.
type nftListing struct {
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

// nftWalls reads the filtering base chains that iptables did not make.
func nftWalls(table string, text []byte, own []string) (walls []*wall, err error) {
	const dstnatPriority = -100
	var listing nftListing
	if err := json.Unmarshal(text, &listing); err != nil {
		return nil, fmt.Errorf("reading nft's table %s: %w", table, err)
	}
	chains := map[string][]rule{}
	for _, item := range listing.Nftables {
		if c := item.Chain; c != nil && c.Type == "filter" && slices.Contains(own, c.Name) && (c.Prio > dstnatPriority || c.Hook == "forward" || c.Hook == "input") {
			walls = append(walls, &wall{table: table, entry: c.Name, hook: c.Hook, translated: true, drops: c.Policy == "drop", chains: chains})
		} else if r := item.Rule; r != nil {
			chains[r.Chain] = append(chains[r.Chain], nftRules(fmt.Sprintf("the rule with handle %d", r.Handle), r.Expr)...)
		}
	}
	return walls, nil
}

// member takes apart an object of one key, which is how nft writes an expression.
func member(expression any) (key string, value any) {
	object, _ := expression.(map[string]any)
	for key, value := range object {
		return key, value
	}
	return "", nil
}

func field[T any](object any, key string) T {
	fields, _ := object.(map[string]any)
	value, _ := fields[key].(T)
	return value
}

var nftActions = map[string]action{"accept": accept, "queue": accept, "drop": block, "reject": block, "return": leave, "jump": jump, "goto": goTo}

// nftRules reads one rule. A verdict map becomes a rule for each of its entries.
func nftRules(text string, statements []any) []rule {
	r := rule{text: text}
	for _, statement := range statements {
		switch kind, value := member(statement); kind {
		case "counter", "log", "comment", "mangle":
		case "match":
			r.tests = append(r.tests, nftMatch(field[string](value, "op"), field[any](value, "left"), field[any](value, "right")))
		case "vmap":
			return nftMap(r, value)
		case "xt":
			// Nothing says whether it matches or decides.
			return []rule{{text, append(r.tests, unknown), accept, ""}}
		default:
			if action, decides := nftActions[kind]; decides {
				return []rule{{text, r.tests, action, field[string](value, "target")}}
			}
			r.tests = append(r.tests, unknown)
		}
	}
	return nil
}

func nftMap(r rule, vmap any) (rules []rule) {
	entries := field[[]any](field[any](vmap, "data"), "set")
	if entries == nil {
		return []rule{{r.text, append(r.tests, unknown), accept, ""}} // a named map
	}
	for _, entry := range entries {
		if pair, _ := entry.([]any); len(pair) == 2 {
			kind, value := member(pair[1])
			tests := append(slices.Clip(r.tests), nftMatch("==", field[any](vmap, "key"), pair[0]))
			rules = append(rules, rule{r.text, tests, nftActions[kind], field[string](value, "target")})
		}
	}
	return rules
}

func nftMatch(op string, left, right any) test {
	values, isList := right.([]any)
	if set := field[[]any](right, "set"); set != nil {
		values = set
	} else if !isList {
		values = []any{right}
	}
	var tests []test
	for _, value := range values {
		if name, _ := value.(string); name != "" && name[0] == '@' {
			tests = append(tests, unknown) // a named set
		} else {
			tests = append(tests, nftTest(left, value))
		}
	}
	t := anyOf(tests)
	if op == "!=" {
		t = t.negated()
	} else if op != "==" && op != "in" {
		t = unknown
	}
	// A header's field also asks for that header.
	has := nftHeader(field[string](field[any](left, "payload"), "protocol"))
	return func(v view) answer { return min(has(v), t(v)) }
}

func nftHeader(name string) test {
	switch name {
	case "", "th", "ether":
		return func(view) answer { return yes }
	case "ip", "ip6":
		return func(v view) answer { return answerOf(cmp.Or(v.source, v.target.Addr()).Is4() == (name == "ip")) }
	}
	return protocolIs(name)
}

func nftTest(left, value any) test {
	kind, operand := member(left)
	word, isWord := value.(string)
	number, isNumber := value.(float64)
	switch key := kind + " " + field[string](operand, "key") + field[string](operand, "field"); key {
	case "meta iifname", "meta iif", "meta oifname", "meta oif":
		if isWord {
			return interfaceIs(key[5] == 'o', word, "*")
		}
	case "meta nfproto":
		return nftHeader(map[bool]string{true: "ip", false: "ip6"}[word == "ipv4"])
	case "meta l4proto", "payload protocol", "payload nexthdr":
		if isWord {
			return protocolIs(word)
		}
	case "ct state", "ct status":
		if isWord {
			return stateIs(word)
		}
	case "payload saddr", "payload daddr":
		if holds := nftAddresses(value); holds != nil {
			return addressIn(key == "payload daddr", holds)
		}
	case "payload dport":
		if ends := field[[]any](value, "range"); len(ends) == 2 {
			first, _ := ends[0].(float64)
			last, _ := ends[1].(float64)
			return portIn(uint16(first), uint16(last))
		} else if isNumber {
			return portIn(uint16(number), uint16(number))
		}
	case "& ":
		if pair, _ := operand.([]any); len(pair) == 2 && isNumber && field[string](field[any](pair[0], "ct"), "key") == "mark" {
			mask, _ := pair[1].(float64)
			return connmarkIs(uint32(number), uint32(mask))
		}
	}
	return unknown
}

// nftAddresses reads an address, a prefix or a range; else it returns nil.
func nftAddresses(value any) func(netip.Addr) bool {
	if p := field[any](value, "prefix"); p != nil {
		if prefix, err := netip.ParsePrefix(fmt.Sprintf("%s/%v", field[string](p, "addr"), field[float64](p, "len"))); err == nil {
			return prefix.Contains
		}
		return nil
	}
	ends := field[[]any](value, "range")
	if len(ends) != 2 {
		ends = []any{value, value}
	}
	first, firstErr := netip.ParseAddr(fmt.Sprint(ends[0]))
	last, lastErr := netip.ParseAddr(fmt.Sprint(ends[1]))
	if firstErr != nil || lastErr != nil {
		return nil
	}
	return func(addr netip.Addr) bool { return first.Compare(addr) <= 0 && addr.Compare(last) <= 0 }
}
