package nftables

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// reader reads the table of one family. The library's decoders lose parts of a
// rule, and allocate too much for 50,000 elements, so it reads attributes in place.
type reader struct {
	netfilter.Socket
	family services.Family
}

func openReader(family services.Family) (reader, error) {
	socket, err := netfilter.Open()
	return reader{socket, family}, err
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

// rules lists one chain. The kernel would list those of a whole table in quadratic time.
func (r reader) rules(chain string) ([][]byte, error) {
	return r.list(unix.NFT_MSG_GETRULE, TableName, netfilter.Name(unix.NFTA_RULE_CHAIN, chain))
}

func ignoreMissing(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// visitor is given an element, and its attributes.
type visitor func(backend.Key, backend.Object, []byte)

// eachElement visits all elements of a set.
func (r reader) eachElement(set string, visit visitor) error {
	messages, err := r.list(unix.NFT_MSG_GETSETELEM, TableName, netfilter.Name(unix.NFTA_SET_ELEM_LIST_SET, set))
	for _, message := range messages {
		visit.each(message)
	}
	return err
}

// lookUp visits the element with the key, if there is one.
func (r reader) lookUp(set string, key []byte, visit visitor) error {
	list := nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_ELEMENTS|unix.NLA_F_NESTED, nil)
	item := list.AddRtAttr(unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED, nil)
	item.AddRtAttr(unix.NFTA_SET_ELEM_KEY|unix.NLA_F_NESTED, nil).AddRtAttr(unix.NFTA_DATA_VALUE, key)
	reply, err := r.get(unix.NFT_MSG_GETSETELEM, TableName, netfilter.Name(unix.NFTA_SET_ELEM_LIST_SET, set), list)
	visit.each(reply)
	return err
}

// each visits the elements of one message.
func (visit visitor) each(message []byte) {
	set := netfilter.Text(message, unix.NFTA_SET_ELEM_LIST_SET)
	for _, attributes := range netfilter.All(netfilter.Get(message, unix.NFTA_SET_ELEM_LIST_ELEMENTS)) {
		value := func(kind uint16) string { return string(netfilter.Get(attributes, kind, unix.NFTA_DATA_VALUE)) }
		e := backend.Object{Text: value(unix.NFTA_SET_ELEM_DATA)}
		if verb, chain := verdictIn(netfilter.Get(attributes, unix.NFTA_SET_ELEM_DATA)); verb == "goto" {
			e.Text = chain
		}
		e.Comment, _ = userdata.GetString(netfilter.Get(attributes, unix.NFTA_SET_ELEM_USERDATA), userdata.NFTNL_UDATA_SET_ELEM_COMMENT)
		visit(elementKey(set, value(unix.NFTA_SET_ELEM_KEY)+value(nftables.NFTA_SET_ELEM_KEY_END)), e, attributes)
	}
}

// read returns the objects of the kernel's table, or nil if there is none. Those that
// are as in want are spelt as they are there.
func (r reader) read(want backend.Objects) (backend.Objects, error) {
	head, err := r.get(unix.NFT_MSG_GETTABLE, TableName)
	if head == nil {
		return nil, err
	}
	chains, chainsErr := r.list(unix.NFT_MSG_GETCHAIN, TableName)
	sets, setsErr := r.list(unix.NFT_MSG_GETSET, TableName)
	err = errors.Join(chainsErr, setsErr)

	have, misfits := newTable(r.family), ""
	have.objects = make(backend.Objects, len(want))
	if netfilter.Uint32(head, unix.NFTA_TABLE_FLAGS) != 0 {
		misfits += "the table is dormant, or has other flags\n"
	}
	for _, raw := range chains {
		name := netfilter.Text(raw, unix.NFTA_CHAIN_NAME)
		c := have.add(name)
		if want.Has(chainKey(name)) && !chainIn(want, name).hook.matches(raw) {
			misfits += "the chain " + name + " has another hook, priority or policy\n"
		}
		rules, rulesErr := r.rules(name)
		err = cmp.Or(err, rulesErr)
		for place, raw := range rules {
			c.rules = append(c.rules, have.spell(raw, chainIn(want, name).rules, place))
		}
	}
	for _, raw := range sets {
		// An anonymous set goes with its rule.
		if netfilter.Uint32(raw, unix.NFTA_SET_FLAGS)&unix.NFT_SET_ANONYMOUS != 0 {
			continue
		}
		name := netfilter.Text(raw, unix.NFTA_SET_NAME)
		have.objects[setKey(name)] = backend.Object{}
		switch wanted := setIn(want, name); {
		case wanted == nil:
		case !have.fits(wanted, raw):
			misfits += "the set " + name + " has another type\n"
		case !wanted.dynamic:
			err = errors.Join(err, r.eachElement(name, func(k backend.Key, e backend.Object, _ []byte) { have.objects[k] = e }))
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read nftables: %w", err)
	}
	have.objects[tableKey] = backend.Object{Text: misfits}
	return have.done(), nil
}

// spell gives a text to the kernel's rule at a place in its chain: that of a wanted
// rule near that place, or else our own words for it.
func (s syntax) spell(raw []byte, wanted []rule, place int) rule {
	const near = 16 // keeps the time for a long chain linear
	for distance := range near {
		for _, i := range [...]int{place - distance, place + distance} {
			if i >= 0 && i < len(wanted) && matches(wanted[i], raw) {
				return wanted[i]
			}
		}
	}
	// Our words may leave parts out. "nft --handle list" finds the rule.
	words := Describe(s.family, netfilter.Get(raw, unix.NFTA_RULE_EXPRESSIONS))
	handle := netfilter.Get(raw, unix.NFTA_RULE_HANDLE)
	return rule{text: fmt.Sprintf("%s # handle %d", words, binary.BigEndian.Uint64(handle))}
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
		has(unix.NFT_SET_INTERVAL) == want.interval && has(unix.NFT_SET_TIMEOUT) == want.dynamic && (size != 0 || !want.dynamic)
}

// matches reports whether a rule of the kernel's is the wanted one.
func matches(want rule, raw []byte) bool {
	code := want.code
	for _, found := range netfilter.All(netfilter.Get(raw, unix.NFTA_RULE_EXPRESSIONS)) {
		if len(code) == 0 {
			return false
		}
		wanted := netfilter.Get(code, unix.NFTA_LIST_ELEM)
		name := netfilter.Text(wanted, unix.NFTA_EXPR_NAME)
		if netfilter.Text(found, unix.NFTA_EXPR_NAME) != name ||
			!sameAttributes(name, netfilter.Get(wanted, unix.NFTA_EXPR_DATA), netfilter.Get(found, unix.NFTA_EXPR_DATA)) {
			return false
		}
		code = code[unix.SizeofNlAttr+len(wanted):]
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
		case expression == "dynset" && kind == unix.NFTA_DYNSET_EXPR:
			return sameAttributes("", netfilter.Get(a, unix.NFTA_EXPR_DATA), netfilter.Get(b, unix.NFTA_EXPR_DATA))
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
