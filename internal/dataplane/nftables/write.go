package nftables

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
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

// write commits an update, and fills some affinity sets anew. One that writes the
// table itself starts from no table at all.
func (w *writer) write(u backend.Update, clients map[string][]nftables.SetElement) error {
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
	for name, list := range clients {
		s := w.set(name, clientSet)
		w.FlushSet(s)
		errs = append(errs, w.SetAddElements(s, list))
	}
	first, err := netfilter.Take(&w.Conn)
	for _, name := range chains {
		for _, r := range chainIn(u.After, name).rules {
			w.AddRule(&nftables.Rule{Table: w.table, Chain: w.chain(name, nil), Exprs: r.code})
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
	return w.commit(slices.Concat(first, deletions, additions)...)
}

func (w *writer) chain(name string, h *hook) *nftables.Chain {
	if h == nil {
		return &nftables.Chain{Table: w.table, Name: name}
	}
	return &nftables.Chain{Table: w.table, Name: name, Type: h.kind, Hooknum: &h.number, Priority: &h.priority}
}

func (w *writer) set(name string, definition *set) *nftables.Set {
	out := &nftables.Set{
		Table: w.table, Name: name, KeyType: w.datatype(definition.key), Counter: definition.counted,
		Interval: definition.interval, Concatenation: definition.interval, Dynamic: definition.dynamic, HasTimeout: definition.dynamic,
	}
	if definition.data != nil {
		out.IsMap, out.DataType = true, w.datatype(definition.data)
	}
	if definition.dynamic {
		out.Size = uint32(cmp.Or(definition.size, maxClients))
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
		data := netfilter.Append([]byte{byte(w.table.Family), 0, 0, 0}, w.table.Name+"\x00", tableAttribute)
		data = netfilter.Append(data, set+"\x00", unix.NFTA_SET_ELEM_LIST_SET)
		data = netfilter.Append(data, lists[set], unix.NFTA_SET_ELEM_LIST_ELEMENTS|unix.NLA_F_NESTED)
		header := netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | kind, Flags: netlink.Create}
		messages, lists[set] = append(messages, netlink.Message{Header: header, Data: data}), lists[set][:0]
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
		verdict := netfilter.Append(nil, be32(1<<32+unix.NFT_GOTO), unix.NFTA_VERDICT_CODE)
		verdict = netfilter.Append(verdict, o.Text+"\x00", unix.NFTA_VERDICT_CHAIN)
		item = netfilter.Append(item, verdict, unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VERDICT|unix.NLA_F_NESTED)
	default:
		item = netfilter.Append(item, o.Text, unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE)
	}
	if o.Comment != "" {
		item = netfilter.Append(item, userdata.AppendString(nil, userdata.NFTNL_UDATA_SET_ELEM_COMMENT, o.Comment), unix.NFTA_SET_ELEM_USERDATA)
	}
	return item
}
