// Package nftables serves a plan from a table of its own, "stillproxy", in each
// address family. It talks netlink, and runs no program.
//
//	prerouting, output                   just ahead of other programs' NAT
//	└─ services
//	   ├─ dns                            built-in DNS
//	   ├─ @addresses ─ pick-address      ordinary ports, which need no chain of their own
//	   ├─ floating                       the rest of a floating address: ping, or a refusal
//	   ├─ @nodeports ─ pick-nodeport
//	   └─ @address-chains, @*-range-chains, @nodeport-chains, to the chains of one port:
//	      balancer/*   load balancer source ranges
//	      external/*   a Local policy for external addresses and node ports
//	      pick/*       picks an endpoint; local/* picks a local one
//	      allow/*      allow_from
//	      to/*         an endpoint with affinity; all its ports share one @clients/*
//	prerouting-unused, output-unused     behind other programs' NAT: look once more, then refuse the rest of the service range
//	postrouting ─ source                 masquerades, by what the client dialled
//	forward-guard, output-guard          drop what would break a connection
//
// The n endpoints of an ordinary port are in the maps slot-0 to slot-(n-1). A
// connection tries slot i with a chance of 1 in i+1, from the top down, and an
// empty slot passes it on. That is even for any n, and a change to such a port
// touches no rule and no jump, so the kernel need not validate the table again.
//
// The names never change: a new release takes over the table of the old one under
// running traffic, with the clients that it remembers.
package nftables

import (
	"slices"
	"time"

	"github.com/google/nftables"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// TableName is the name of our table in each family.
const TableName = "stillproxy"

// table is all of our table, or the part of it that some services make.
type table struct {
	syntax
	sets     map[string]*set
	chains   map[string]*chain
	elements map[elementKey]element
	// misfits says what of a table that was read no update can put right.
	misfits []string
}

type set struct {
	key, data []field // data is nil for a set that is no map
	interval  bool
	counted   bool
	// dynamic means that packets add the elements, which are then no part of a table.
	dynamic bool
	timeout time.Duration // of an affinity set's clients
}

type chain struct {
	hook  *hook // nil unless it is a base chain
	rules []rule
	raw   [][]byte // the rules as the kernel lists them, if they were read
	owner services.Name
	// rangePort is the first port of a range, which a rule that translates leaves out.
	rangePort uint16
	// clients is the affinity set that the chain adds to, if any.
	clients string
}

type hook struct {
	kind     nftables.ChainType
	number   nftables.ChainHook
	priority nftables.ChainPriority
}

// elementKey holds bytes as the kernel does. An interval's key is its start and its end.
type elementKey struct{ set, key string }

type element struct {
	data    string // bytes, or the chain of a goto
	comment string
	owner   services.Name
}

func newTable(family services.Family) *table {
	return &table{syntax{family}, map[string]*set{}, map[string]*chain{}, map[elementKey]element{}, nil}
}

// wholeTable returns the table for a plan, and how often each hairpin occurs in it.
func wholeTable(p *plan.Plan) (*table, hairpins) {
	t, uses, size := newTable(p.Family), hairpins{}, p.Catalog.Size()
	t.elements = make(map[elementKey]element, (size.Ports+size.Endpoints)*size.Proxied[p.Family]/max(1, size.Services))
	t.addFrame(p.Host)
	for s := range p.Services() {
		t.addService(s)
		uses.add(s, 1)
	}
	for addr := range uses {
		t.addHairpin(addr)
	}
	return t, uses
}

// update is the least that turns one table into another.
type update struct {
	from, to *table

	addSets, deleteSets         []string
	writeChains, deleteChains   []string
	addElements, deleteElements map[string][]string // keys by set
	elements                    int                 // how many differ

	// clients are those of affinity sets whose timeout may change, by set.
	clients map[string][]nftables.SetElement
}

func (t *table) since(have *table) *update {
	u := &update{from: have, to: t, addElements: map[string][]string{}, deleteElements: map[string][]string{}}
	u.addSets, u.deleteSets = differing(have.sets, t.sets, func(_, _ *set) bool { return true })
	u.writeChains, u.deleteChains = differing(have.chains, t.chains, func(a, b *chain) bool {
		return slices.EqualFunc(a.rules, b.rules, func(a, b rule) bool { return a.text == b.text })
	})
	write, gone := differing(have.elements, t.elements, func(a, b element) bool { return a.data == b.data && a.comment == b.comment })
	u.elements = len(write) + len(gone)
	for _, k := range write {
		u.addElements[k.set] = append(u.addElements[k.set], k.key)
		if _, replaces := have.elements[k]; replaces {
			gone = append(gone, k)
		}
	}
	for _, k := range gone {
		u.deleteElements[k.set] = append(u.deleteElements[k.set], k.key)
	}
	return u
}

// differing returns the keys that want adds or changes, and those that it lacks.
func differing[K comparable, V any](have, want map[K]V, same func(a, b V) bool) (write, gone []K) {
	for k, v := range want {
		if old, exists := have[k]; !exists || !same(old, v) {
			write = append(write, k)
		}
	}
	for k := range have {
		if _, stays := want[k]; !stays {
			gone = append(gone, k)
		}
	}
	return write, gone
}

func (u *update) chains() int { return len(u.writeChains) + len(u.deleteChains) }

func (u *update) size() int { return u.chains() + u.elements + len(u.addSets) + len(u.deleteSets) }
