package tracer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// nftTable makes the chains of a table of nftables, ours or another program's. It
// reads only the chains that a packet enters, and has the kernel look up each key
// in our sets, so its cost does not grow with the services.
type nftTable struct {
	*Table
	socket  netfilter.Socket
	nfproto uint8
	name    string          // without its family
	packets services.Family // those that are followed: an inet table sees both
	ours    bool

	chains   map[string]*Chain
	elements map[[2]string][]byte // by set and key
}

// ReadNative makes walks go through a table of nftables, such as "inet firewalld".
func (s *Ruleset) ReadNative(name string) error {
	socket, err := s.socket()
	if err != nil {
		return fmt.Errorf("cannot read nftables: %w", err)
	}
	bases := s.Tables.bases[name]
	t := &nftTable{
		Table: &Table{Program: "nftables", Name: name}, socket: socket, nfproto: bases[0].Family, name: bases[0].Table,
		packets: s.family, ours: name == ownTable(s.family), chains: map[string]*Chain{}, elements: map[[2]string][]byte{},
	}
	head, err := t.ask(unix.NFT_MSG_GETTABLE)
	if head == nil || netfilter.Uint32(head, unix.NFTA_TABLE_FLAGS)&unix.NFT_TABLE_F_DORMANT != 0 {
		return err
	}
	for _, base := range bases {
		if t.ours && nftables.IsWatch(base.Name) {
			continue
		}
		c := t.chain(base.Name)
		c.Base, c.NAT, c.Drops, c.hook, c.priority = true, base.NAT, base.Drops, hook(base.Hook), base.Priority
		if t.nfproto != unix.NFPROTO_NETDEV && t.nfproto != unix.NFPROTO_BRIDGE {
			if c.hook <= postrouting {
				s.attach(c)
			}
			continue
		}
		mayStop := func(r *Rule) bool { return slices.Contains([]Action{Drop, Reset, Refuse, Reject, Opaque}, r.Action) }
		if c.Drops || slices.ContainsFunc(foreignRules(c), mayStop) {
			return fmt.Errorf("the %s family is not followed", netfilter.FamilyNames[t.nfproto])
		}
	}
	return nil
}

// ask returns one object of the table. One that is not there is nil, with no error.
func (t *nftTable) ask(kind int, attributes ...*nl.RtAttr) ([]byte, error) {
	// Every kind of message has the table's name in the same attribute.
	replies, err := t.socket.Ask(kind, 0, t.nfproto, append(attributes, netfilter.Name(unix.NFTA_TABLE_NAME, t.name))...)
	if errors.Is(err, unix.ENOENT) {
		err = nil
	}
	return slices.Concat(replies...), err
}

func (t *nftTable) chain(name string) *Chain {
	if name == "" || t.chains[name] != nil {
		return t.chains[name]
	}
	c := &Chain{Table: t.Table, Name: name}
	if t.ours {
		c.Role, c.local = nftables.RoleOf(name)
	}
	c.Rules = sync.OnceValue(func() (rules []*Rule) {
		messages, err := t.socket.Rules(t.nfproto, t.name, name)
		if err != nil {
			return []*Rule{{Chain: c, Text: "that cannot be read (" + err.Error() + ")", Action: Opaque}}
		}
		for i, message := range messages {
			handle := binary.BigEndian.Uint64(netfilter.Get(message, unix.NFTA_RULE_HANDLE))
			r := &Rule{Chain: c, Position: i + 1, Text: fmt.Sprint("the rule with handle ", handle)}
			expressions := netfilter.Get(message, unix.NFTA_RULE_EXPRESSIONS)
			if t.ours {
				r.Text = fmt.Sprintf("%s (handle %d)", nftables.Describe(t.packets, expressions), handle)
			}
			rules = append(rules, t.compile(r, expressions)...)
		}
		return rules
	})
	t.chains[name] = c
	return c
}

// From linux/netfilter/nf_tables.h. Kernels before 5.13 refuse it.
const elementCatchAll = 2

// element asks a set for the attributes of the element that a key meets. They are nil if it meets none.
func (t *nftTable) element(set string, key []byte) ([]byte, error) {
	found, asked := t.elements[[2]string{set, string(key)}]
	if asked {
		return found, nil
	}
	list := nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_ELEMENTS|unix.NLA_F_NESTED, nil)
	item := list.AddRtAttr(unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED, nil)
	if key != nil {
		item.AddRtAttr(unix.NFTA_SET_ELEM_KEY|unix.NLA_F_NESTED, nil).AddRtAttr(unix.NFTA_DATA_VALUE, key)
	} else {
		item.AddRtAttr(unix.NFTA_SET_ELEM_FLAGS, nl.BEUint32Attr(elementCatchAll))
	}
	reply, err := t.ask(unix.NFT_MSG_GETSETELEM, netfilter.Name(unix.NFTA_SET_ELEM_LIST_SET, set), list)
	if err != nil && key != nil {
		return nil, err
	}
	found = netfilter.Get(reply, unix.NFTA_SET_ELEM_LIST_ELEMENTS, unix.NFTA_LIST_ELEM)
	if found == nil && key != nil {
		found, _ = t.element(set, nil)
	}
	t.elements[[2]string{set, string(key)}] = found
	return found, nil
}

// member is a value or a range in a set. The catch-all has no keys.
type member struct {
	first, last []byte
	data        []byte // in a map
}

// members lists a set, with its catch-all last.
func (t *nftTable) members(set string) (all []member, _ error) {
	messages, err := t.socket.Dump(unix.NFT_MSG_GETSETELEM, t.nfproto,
		netfilter.Name(unix.NFTA_TABLE_NAME, t.name), netfilter.Name(unix.NFTA_SET_ELEM_LIST_SET, set))
	var ends [][]byte // A set of ranges has an element just past the end of each.
	for _, message := range messages {
		for _, element := range netfilter.All(netfilter.Get(message, unix.NFTA_SET_ELEM_LIST_ELEMENTS)) {
			key := netfilter.Get(element, unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
			if netfilter.Uint32(element, unix.NFTA_SET_ELEM_FLAGS)&unix.NFT_SET_ELEM_INTERVAL_END != 0 {
				ends = append(ends, key)
			} else {
				all = append(all, member{key, key, netfilter.Get(element, unix.NFTA_SET_ELEM_DATA)})
			}
		}
	}
	slices.SortFunc(ends, bytes.Compare)
	slices.SortFunc(all, func(a, b member) int { return bytes.Compare(b.first, a.first) })
	for i, m := range all {
		if next := slices.IndexFunc(ends, func(end []byte) bool { return bytes.Compare(end, m.first) > 0 }); next >= 0 {
			all[i].last = minusOne(ends[next])
		} else if ends != nil {
			all[i].last = highest(len(m.first))
		}
	}
	return all, err
}

func highest(size int) []byte { return bytes.Repeat([]byte{0xff}, size) }

func minusOne(number []byte) []byte {
	number = slices.Clone(number)
	for i := range slices.Backward(number) {
		number[i]--
		if number[i] != 0xff {
			break
		}
	}
	return number
}
