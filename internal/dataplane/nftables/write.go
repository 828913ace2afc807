package nftables

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"stillproxy/internal/netfilter"
)

// writer makes transactions for the table of one family.
type writer struct {
	nftables.Conn
	socket netfilter.Socket
	table  *nftables.Table
}

func (r reader) writer(table string) *writer {
	return &writer{socket: r.Socket, table: &nftables.Table{Name: table, Family: nftables.TableFamily(netfilter.Family(r.family))}}
}

// commit ends a transaction.
func (w *writer) commit() error {
	if err := w.socket.Commit(&w.Conn); err != nil {
		return fmt.Errorf("the kernel refused to change the nftables table %s: %w", w.table.Name, err)
	}
	return nil
}

// write commits an update. With replace it starts from no table at all.
func (w *writer) write(u *update, replace bool) error {
	if replace {
		w.DelTable(w.AddTable(w.table))
		w.AddTable(w.table)
	}
	for _, name := range u.writeChains {
		if _, exists := u.from.chains[name]; exists {
			w.FlushChain(w.chain(name, nil))
		} else {
			w.AddChain(w.chain(name, u.to.chains[name].hook))
		}
	}
	for _, name := range u.deleteChains {
		w.FlushChain(w.chain(name, nil))
	}
	var errs []error
	// The kernel finds a set by walking them all, so those that every service uses come first.
	slices.SortFunc(u.addSets, func(a, b string) int { return len(a) - len(b) })
	for _, name := range u.addSets {
		errs = append(errs, w.AddSet(w.set(name, u.to.syntax, u.to.sets[name]), nil))
	}
	for name, clients := range u.clients {
		s := w.set(name, u.to.syntax, u.to.sets[name])
		w.FlushSet(s)
		errs = append(errs, w.SetAddElements(s, clients))
	}
	for name, keys := range u.deleteElements {
		errs = append(errs, w.elements(w.SetDeleteElements, name, keys, nil))
	}
	for name, keys := range u.addElements {
		errs = append(errs, w.elements(w.SetAddElements, name, keys, u.to))
	}
	for _, name := range u.writeChains {
		for _, r := range u.to.chains[name].rules {
			w.AddRule(&nftables.Rule{Table: w.table, Chain: w.chain(name, nil), Exprs: r.code})
		}
	}
	for _, name := range u.deleteSets {
		w.DelSet(&nftables.Set{Table: w.table, Name: name})
	}
	for _, name := range u.deleteChains {
		w.DelChain(w.chain(name, nil))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return w.commit()
}

func (w *writer) chain(name string, h *hook) *nftables.Chain {
	if h == nil {
		return &nftables.Chain{Table: w.table, Name: name}
	}
	return &nftables.Chain{Table: w.table, Name: name, Type: h.kind, Hooknum: &h.number, Priority: &h.priority}
}

func (w *writer) set(name string, s syntax, definition *set) *nftables.Set {
	out := &nftables.Set{
		Table: w.table, Name: name, KeyType: s.datatype(definition.key), Counter: definition.counted,
		Interval: definition.interval, Concatenation: definition.interval, Dynamic: definition.dynamic, HasTimeout: definition.dynamic,
	}
	if out.IsMap = definition.data != nil; out.IsMap {
		out.DataType = s.datatype(definition.data)
	}
	if definition.dynamic {
		out.Size = maxClients
	}
	return out
}

// elements adds or deletes keys. It takes their data from the table, which may be nil.
func (w *writer) elements(do func(*nftables.Set, []nftables.SetElement) error, name string, keys []string, from *table) error {
	definition := frameSets[name]
	list := make([]nftables.SetElement, len(keys))
	for i, k := range keys {
		if list[i].Key = []byte(k); definition.interval {
			list[i].Key, list[i].KeyEnd = list[i].Key[:len(k)/2], list[i].Key[len(k)/2:]
		}
		if from == nil {
			continue
		}
		e := from.elements[elementKey{name, k}]
		if list[i].Comment = e.comment; slices.Contains(definition.data, verdictField) {
			list[i].VerdictData = &expr.Verdict{Kind: expr.VerdictGoto, Chain: e.data}
		} else {
			list[i].Val = []byte(e.data)
		}
	}
	return do(&nftables.Set{Table: w.table, Name: name}, list)
}
