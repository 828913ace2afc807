package nftables

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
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

// commit ends a transaction.
func (w *writer) commit() error {
	if err := w.socket.Commit(&w.Conn); err != nil {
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
	var errs []error
	for _, name := range sets {
		errs = append(errs, w.AddSet(w.set(name, setIn(u.After, name)), nil))
	}
	for name, list := range clients {
		s := w.set(name, clientSet)
		w.FlushSet(s)
		errs = append(errs, w.SetAddElements(s, list))
	}
	errs = append(errs, w.elements(w.SetDeleteElements, u.Before, false), w.elements(w.SetAddElements, u.After, true))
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

// elements adds or deletes the elements among the objects, with one call for each set.
func (w *writer) elements(do func(*nftables.Set, []nftables.SetElement) error, objects backend.Objects, withData bool) (err error) {
	bySet := map[string][]nftables.SetElement{}
	for k, o := range objects {
		if k.Kind != elementKind {
			continue
		}
		definition, e := frameSets[k.Name], nftables.SetElement{Key: []byte(k.Element)}
		if half := len(e.Key) / 2; definition.interval {
			e.Key, e.KeyEnd = e.Key[:half], e.Key[half:]
		}
		switch {
		case !withData:
		case slices.Contains(definition.data, verdictField):
			e.Comment, e.VerdictData = o.Comment, &expr.Verdict{Kind: expr.VerdictGoto, Chain: o.Text}
		default:
			e.Comment, e.Val = o.Comment, []byte(o.Text)
		}
		bySet[k.Name] = append(bySet[k.Name], e)
	}
	for name, list := range bySet {
		err = errors.Join(err, do(&nftables.Set{Table: w.table, Name: name}, list))
	}
	return err
}
