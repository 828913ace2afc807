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
//	      pick/*.new   picks for a client that affinity does not know yet, and adds it to @clients/*
//	prerouting-unused, output-unused     behind other programs' NAT: look once more, then refuse the rest of the service range
//	postrouting ─ source                 masquerades, by what the client dialled
//	└─ snat/*                            source_address
//	forward-guard, output-guard          drop what would break a connection
//	stray-guard ─ stray                  drops replies that come before their connection is picked up
//	watch-* ─ watch                      log samples of connections, within the limits in @watch-*
//
// The n endpoints of an ordinary port are in the maps slot-0 to slot-(n-1). A
// connection tries slot i with a chance of 1 in i+1, from the top down, and an
// empty slot passes it on. That is even for any n, and a change to such a port
// touches no rule and no jump, so the kernel need not validate the table again.
//
// A new release takes over the table of the old one under running traffic, with the
// clients that it remembers.
package nftables

import (
	"cmp"
	"slices"
	"strings"

	"github.com/google/nftables"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// TableName is the name of our table in each family.
const TableName = "stillproxy"

// The kinds of object. The table's own Text says what about it no update can fix.
// A chain's Text is its rules, a line each. An element's is its data as the kernel
// holds it, or the chain of a goto. Chains and sets have their definition as Detail.
const (
	tableKind backend.Kind = iota
	setKind
	chainKind
	elementKind
)

var tableKey = backend.Key{Kind: tableKind}

func setKey(name string) backend.Key   { return backend.Key{Kind: setKind, Name: name} }
func chainKey(name string) backend.Key { return backend.Key{Kind: chainKind, Name: name} }

// elementKey takes bytes as the kernel holds them. An interval's key is its start and its end.
func elementKey(set, key string) backend.Key {
	return backend.Key{Kind: elementKind, Name: set, Element: key}
}

// table collects all of our table, or the part of it that some services make.
type table struct {
	syntax
	// objects lacks the chains until done is called.
	objects backend.Objects
	chains  map[string]*chain
	// shared counts the uses of each object that several services may need.
	shared map[backend.Key]int
}

type set struct {
	key, data []field // data is nil for a set that is no map
	interval  bool
	counted   bool
	// dynamic means that packets add the elements, which are then no part of a table.
	dynamic bool
	size    int // of a dynamic set
}

type chain struct {
	hook  *hook // nil unless it is a base chain
	rules []rule
	owner services.Name
	// rangePort is the first port of a range, which a rule that translates leaves out.
	rangePort uint16
}

type hook struct {
	kind     nftables.ChainType
	number   nftables.ChainHook
	priority nftables.ChainPriority
}

func newTable(family services.Family) *table {
	return &table{syntax{family}, backend.Objects{}, map[string]*chain{}, map[backend.Key]int{}}
}

// share adds a hairpin or a set of clients.
func (t *table) share(k backend.Key) {
	t.shared[k]++
	t.objects[k] = backend.Object{Detail: clientSet}
}

// done returns the table's objects.
func (t *table) done() backend.Objects {
	for name, c := range t.chains {
		var text strings.Builder
		for _, r := range c.rules {
			text.WriteString(r.text)
			text.WriteByte('\n')
		}
		t.objects[chainKey(name)] = backend.Object{Text: text.String(), Owner: c.owner, Detail: c}
	}
	return t.objects
}

// wholeTable returns the objects of a plan, and the uses of those that are shared.
func wholeTable(p *plan.Plan) (backend.Objects, map[backend.Key]int) {
	t, size := newTable(p.Family), p.Catalog.Size()
	t.objects = make(backend.Objects, (size.Ports+size.Endpoints)*size.Proxied[p.Family]/max(1, size.Services))
	t.objects[tableKey] = backend.Object{}
	t.addFrame(p.Host)
	t.addWatch()
	t.addStrays(p)
	for s := range p.Services() {
		t.addService(s)
	}
	return t.done(), t.shared
}

// namesOf lists the objects of one kind.
func namesOf(objects backend.Objects, kind backend.Kind) (names []string) {
	for k := range objects {
		if k.Kind == kind {
			names = append(names, k.Name)
		}
	}
	slices.Sort(names)
	return names
}

// chainIn returns an empty chain for one that is missing.
func chainIn(objects backend.Objects, name string) *chain {
	c, _ := objects[chainKey(name)].Detail.(*chain)
	return cmp.Or(c, &chain{})
}

// setIn returns nil for a set that is missing, or that was read from the kernel.
func setIn(objects backend.Objects, name string) *set {
	s, _ := objects[setKey(name)].Detail.(*set)
	return s
}
