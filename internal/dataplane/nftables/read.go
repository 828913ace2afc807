package nftables

import (
	"bytes"
	"errors"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// reader reads the table of one family. The library's decoders lose parts of a
// rule, and allocate too much for 50,000 elements, so it reads attributes in place.
type reader struct {
	netfilter.Socket
	family services.Family
}

// tableAttribute names the table in every kind of message.
const tableAttribute = unix.NFTA_TABLE_NAME

func (r reader) get(kind int, table string, more ...*nl.RtAttr) ([]byte, error) {
	replies, err := r.Ask(kind, 0, netfilter.Family(r.family), append(more, netfilter.Name(tableAttribute, table))...)
	if err != nil || len(replies) == 0 {
		return nil, ignoreMissing(err)
	}
	return replies[0], nil
}

func (r reader) list(kind int, table string, more ...*nl.RtAttr) ([][]byte, error) {
	replies, err := r.Dump(kind, netfilter.Family(r.family), append(more, netfilter.Name(tableAttribute, table))...)
	// The kernel lists the chains of all tables.
	return slices.DeleteFunc(replies, func(reply []byte) bool { return netfilter.Text(reply, tableAttribute) != table }), ignoreMissing(err)
}

func ignoreMissing(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

func (r reader) elements(set string) ([][]byte, error) {
	return r.list(unix.NFT_MSG_GETSETELEM, TableName, netfilter.Name(unix.NFTA_SET_ELEM_LIST_SET, set))
}

// eachElement visits the elements of a message, with the attributes of each.
func eachElement(message []byte, visit func(elementKey, element, []byte)) {
	set := netfilter.Text(message, unix.NFTA_SET_ELEM_LIST_SET)
	for _, attributes := range netfilter.All(netfilter.Get(message, unix.NFTA_SET_ELEM_LIST_ELEMENTS)) {
		k := string(netfilter.Get(attributes, unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)) +
			string(netfilter.Get(attributes, nftables.NFTA_SET_ELEM_KEY_END, unix.NFTA_DATA_VALUE))
		e := element{data: string(netfilter.Get(attributes, unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE))}
		if verdict := netfilter.Get(attributes, unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VERDICT); int32(netfilter.Uint32(verdict, unix.NFTA_VERDICT_CODE)) == unix.NFT_GOTO {
			e.data = netfilter.Text(verdict, unix.NFTA_VERDICT_CHAIN)
		}
		e.comment, _ = userdata.GetString(netfilter.Get(attributes, unix.NFTA_SET_ELEM_USERDATA), userdata.NFTNL_UDATA_SET_ELEM_COMMENT)
		visit(elementKey{set, k}, e, attributes)
	}
}

// read is readAll, but returns nil if only a new table can become want.
func (r reader) read(want *table) (*table, error) {
	have, err := r.readAll(want)
	if have == nil || len(have.misfits) > 0 {
		return nil, err
	}
	return have, nil
}

// readAll returns the kernel's table or nil, as far as it differs from want: a rule
// that is not want's has no text.
func (r reader) readAll(want *table) (*table, error) {
	head, err := r.get(unix.NFT_MSG_GETTABLE, TableName)
	if head == nil {
		return nil, err
	}
	chains, chainsErr := r.list(unix.NFT_MSG_GETCHAIN, TableName)
	rules, rulesErr := r.list(unix.NFT_MSG_GETRULE, TableName)
	sets, setsErr := r.list(unix.NFT_MSG_GETSET, TableName)
	if err := errors.Join(chainsErr, rulesErr, setsErr); err != nil {
		return nil, err
	}
	have := newTable(r.family)
	have.elements = make(map[elementKey]element, len(want.elements))
	if netfilter.Uint32(head, unix.NFTA_TABLE_FLAGS) != 0 {
		have.misfits = append(have.misfits, "the table is dormant, or has other flags")
	}
	for _, c := range chains {
		name := netfilter.Text(c, unix.NFTA_CHAIN_NAME)
		if have.add(name); want.chains[name] != nil && !want.chains[name].hook.matches(c) {
			have.misfits = append(have.misfits, "the chain "+name+" has another hook, priority or policy")
		}
	}
	for _, raw := range rules {
		name := netfilter.Text(raw, unix.NFTA_RULE_CHAIN)
		c, found := have.add(name), rule{}
		if wanted := want.chains[name]; wanted != nil && len(c.rules) < len(wanted.rules) && have.matches(wanted.rules[len(c.rules)], raw) {
			found = wanted.rules[len(c.rules)]
		}
		c.rules, c.raw = append(c.rules, found), append(c.raw, raw)
	}
	for _, raw := range sets {
		name := netfilter.Text(raw, unix.NFTA_SET_NAME)
		// An anonymous set goes with its rule.
		if netfilter.Uint32(raw, unix.NFTA_SET_FLAGS)&unix.NFT_SET_ANONYMOUS != 0 {
			continue
		}
		wanted := want.sets[name]
		if have.sets[name] = wanted; wanted != nil && !have.fits(wanted, raw) {
			have.misfits = append(have.misfits, "the set "+name+" has another type")
			continue
		} else if wanted == nil || wanted.dynamic {
			continue
		}
		messages, err := r.elements(name)
		if err != nil {
			return nil, err
		}
		for _, message := range messages {
			eachElement(message, func(k elementKey, e element, _ []byte) { have.elements[k] = e })
		}
	}
	return have, nil
}

const policyAccept = 1

func (h *hook) matches(chain []byte) bool {
	found := netfilter.Get(chain, unix.NFTA_CHAIN_HOOK)
	if h == nil || found == nil {
		return h == nil && found == nil
	}
	return netfilter.Uint32(chain, unix.NFTA_CHAIN_POLICY) == policyAccept && *h == hook{
		nftables.ChainType(netfilter.Text(chain, unix.NFTA_CHAIN_TYPE)),
		nftables.ChainHook(netfilter.Uint32(found, unix.NFTA_HOOK_HOOKNUM)),
		nftables.ChainPriority(netfilter.Uint32(found, unix.NFTA_HOOK_PRIORITY)),
	}
}

func (s syntax) fits(want *set, found []byte) bool {
	key, flags := s.datatype(want.key), netfilter.Uint32(found, unix.NFTA_SET_FLAGS)
	has := func(flag uint32) bool { return flags&flag != 0 }
	size := netfilter.Uint32(found, unix.NFTA_SET_DESC, unix.NFTA_SET_DESC_SIZE)
	return netfilter.Uint32(found, unix.NFTA_SET_KEY_TYPE) == key.GetNFTMagic() && has(unix.NFT_SET_MAP) == (want.data != nil) &&
		has(unix.NFT_SET_INTERVAL) == want.interval && has(unix.NFT_SET_TIMEOUT) == want.dynamic && (size != 0) == want.dynamic
}

// matches reports whether a rule of the kernel's is the wanted one.
func (s syntax) matches(want rule, raw []byte) bool {
	code := want.code
	for _, found := range netfilter.All(netfilter.Get(raw, unix.NFTA_RULE_EXPRESSIONS)) {
		if len(code) == 0 {
			return false
		}
		wanted, err := expr.Marshal(netfilter.Family(s.family), code[0])
		name := netfilter.Text(wanted, unix.NFTA_EXPR_NAME)
		if err != nil || netfilter.Text(found, unix.NFTA_EXPR_NAME) != name ||
			!sameAttributes(name, netfilter.Get(wanted, unix.NFTA_EXPR_DATA), netfilter.Get(found, unix.NFTA_EXPR_DATA)) {
			return false
		}
		code = code[1:]
	}
	return len(code) == 0
}

// sameAttributes takes an attribute that is left out for a zero.
func sameAttributes(expression string, wanted, found []byte) bool {
	if expression == "counter" {
		return true
	}
	same := func(kind uint16) bool {
		a, b := netfilter.Get(wanted, kind), netfilter.Get(found, kind)
		switch {
		case expression == "immediate" && netfilter.Uint32(wanted, unix.NFTA_IMMEDIATE_DREG) == unix.NFT_REG_VERDICT && kind == unix.NFTA_IMMEDIATE_DATA:
			return bytes.Equal(netfilter.Get(a, unix.NFTA_DATA_VERDICT), netfilter.Get(b, unix.NFTA_DATA_VERDICT))
		case (expression == "nat" || expression == "redir") && (a == nil || kind == unix.NFTA_NAT_FLAGS):
			// The kernel fills in flags and the ends of ranges.
			return true
		}
		return bytes.Equal(bytes.TrimLeft(a, "\x00"), bytes.TrimLeft(b, "\x00"))
	}
	for _, attributes := range [][]byte{wanted, found} {
		for kind := range netfilter.All(attributes) {
			if !same(kind) {
				return false
			}
		}
	}
	return true
}
