package nftables

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
)

// A set that starts with many elements is given a size, as the kernel fills one without
// at half the speed. A write that outgrows the size fails, and the table is then made anew.
const (
	manyElements = 2000
	roomToGrow   = 4
)

// writer makes transactions for the table of one family.
type writer struct {
	nftables.Conn
	syntax
	socket netfilter.Socket
	table  *nftables.Table
}

func (r reader) writer(table string) *writer {
	family := nftables.TableFamily(netfilter.Family(r.family))
	return &writer{syntax: syntax{r.family}, socket: r.Socket, table: &nftables.Table{Name: table, Family: family}}
}

// commit ends a transaction that starts with some messages.
func (w *writer) commit(first ...netlink.Message) error {
	if err := w.socket.Commit(&w.Conn, first...); err != nil {
		return fmt.Errorf("the kernel refused to change the nftables table %s: %w", w.table.Name, err)
	}
	return nil
}

// write commits an update, and the changes to clients that it needs. One that writes the
// table itself starts from no table at all.
func (w *writer) write(u backend.Update, clients clientChanges) error {
	if u.After.Has(tableKey) {
		w.DelTable(w.AddTable(w.table))
		w.AddTable(w.table)
	}
	oldChains, chains := namesOf(u.Before, chainKind), namesOf(u.After, chainKind)
	for _, name := range oldChains {
		w.FlushChain(w.chain(name, nil))
	}
	for _, name := range chains {
		if !u.Before.Has(chainKey(name)) {
			w.AddChain(w.chain(name, chainIn(u.After, name).hook))
		}
	}
	// The kernel finds a set by walking them all, so those that every service uses come first.
	sets := namesOf(u.After, setKind)
	slices.SortFunc(sets, func(a, b string) int { return len(a) - len(b) })
	deletions, _ := w.elements(unix.NFT_MSG_DELSETELEM, u.Before)
	additions, counts := w.elements(unix.NFT_MSG_NEWSETELEM, u.After)
	var errs []error
	for _, name := range sets {
		s := w.set(name, setIn(u.After, name))
		if counts[name] >= manyElements && !s.Interval {
			s.Size = roomToGrow * max(counts[name], counts[addressSpace.ordinary()])
		}
		errs = append(errs, w.AddSet(s, nil))
	}
	for name, list := range clients.forget {
		// To delete a client that has just expired would fail, so each is added first.
		s := w.set(name, clientSet)
		errs = append(errs, w.SetAddElements(s, list), w.SetDeleteElements(s, list))
	}
	for name, list := range clients.add {
		errs = append(errs, w.SetAddElements(w.set(name, clientSet), list))
	}
	first, err := netfilter.Take(&w.Conn)
	messages := slices.Concat(first, deletions, additions)
	for _, name := range chains {
		for _, r := range chainIn(u.After, name).rules {
			messages = append(messages, w.message(unix.NFT_MSG_NEWRULE, unix.NFTA_RULE_CHAIN, name, unix.NFTA_RULE_EXPRESSIONS, r.code))
		}
	}
	for _, name := range namesOf(u.Before, setKind) {
		w.DelSet(&nftables.Set{Table: w.table, Name: name})
	}
	for _, name := range oldChains {
		if !u.After.Has(chainKey(name)) {
			w.DelChain(w.chain(name, nil))
		}
	}
	if err := errors.Join(append(errs, err)...); err != nil {
		return err
	}
	return w.commit(messages...)
}

// message adds a list to a chain or a set, or deletes it there. The kinds are those of the attributes.
func (w *writer) message(kind netlink.HeaderType, nameKind uint16, name string, listKind uint16, list []byte) netlink.Message {
	data := append(make([]byte, 0, 40+len(name)+len(list)), byte(w.table.Family), 0, 0, 0)
	data = netfilter.Append(data, w.table.Name+"\x00", tableAttribute)
	data = netfilter.Append(data, name+"\x00", nameKind)
	data = netfilter.Append(data, list, listKind|unix.NLA_F_NESTED)
	header := netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | kind, Flags: netlink.Create | netlink.Append}
	return netlink.Message{Header: header, Data: data}
}

func (w *writer) chain(name string, h *hook) *nftables.Chain {
	if h == nil {
		return &nftables.Chain{Table: w.table, Name: name}
	}
	return &nftables.Chain{Table: w.table, Name: name, Type: h.kind, Hooknum: &h.number, Priority: &h.priority}
}

func (w *writer) set(name string, definition *set) *nftables.Set {
	out := &nftables.Set{
		Table: w.table, Name: name, KeyType: w.datatype(definition.key), Counter: definition.counted, Size: uint32(definition.size),
		Interval: definition.interval, Concatenation: definition.interval, Dynamic: definition.dynamic, HasTimeout: definition.dynamic,
	}
	if definition.data != nil {
		out.IsMap, out.DataType = true, w.datatype(definition.data)
	}
	return out
}

// elements returns the messages that add or delete the elements among the objects, and
// how many each set has. The library would allocate a dozen times for each.
func (w *writer) elements(kind netlink.HeaderType, objects backend.Objects) (messages []netlink.Message, counts map[string]uint32) {
	// An attribute holds 64 kB at most.
	const enough = 32 << 10
	lists, counts := map[string][]byte{}, map[string]uint32{}
	flush := func(set string) {
		messages = append(messages, w.message(kind, unix.NFTA_SET_ELEM_LIST_SET, set, unix.NFTA_SET_ELEM_LIST_ELEMENTS, lists[set]))
		lists[set] = lists[set][:0]
	}
	var item []byte
	for k, o := range objects {
		if k.Kind != elementKind {
			continue
		}
		if kind == unix.NFT_MSG_DELSETELEM {
			o = backend.Object{}
		}
		if len(lists[k.Name]) > enough {
			flush(k.Name)
		}
		item = frameSets[k.Name].appendElement(item[:0], k.Element, o)
		lists[k.Name] = netfilter.Append(lists[k.Name], item, unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED)
		counts[k.Name]++
	}
	for set := range lists {
		flush(set)
	}
	return messages, counts
}

// appendElement is the reverse of visitor.each.
func (s *set) appendElement(item []byte, key string, o backend.Object) []byte {
	if half := len(key) / 2; s.interval {
		item, key = netfilter.Append(item, key[half:], nftables.NFTA_SET_ELEM_KEY_END, unix.NFTA_DATA_VALUE), key[:half]
	}
	item = netfilter.Append(item, key, unix.NFTA_SET_ELEM_KEY, unix.NFTA_DATA_VALUE)
	switch {
	case o.Text == "":
	case slices.Contains(s.data, verdictField):
		item = appendVerdict(item, unix.NFTA_SET_ELEM_DATA, &expr.Verdict{Kind: expr.VerdictGoto, Chain: o.Text})
	default:
		item = netfilter.Append(item, o.Text, unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE)
	}
	if o.Comment != "" {
		item = netfilter.Append(item, userdata.AppendString(nil, userdata.NFTNL_UDATA_SET_ELEM_COMMENT, o.Comment), unix.NFTA_SET_ELEM_USERDATA)
	}
	return item
}
