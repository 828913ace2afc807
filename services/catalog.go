package services

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"
	"sync"
	"weak"
)

// Catalog is a set of valid services with no conflicts among them. It never
// changes. A nil Catalog is empty.
type Catalog struct {
	entries []*entry // sorted by name
	cluster Cluster
	size    Size

	// changes lead here from the catalog that With was called on. The list travels with the
	// catalog, so that its readers need not each work it out. madeFrom keeps no old catalog alive.
	changes  []Change
	madeFrom weak.Pointer[Catalog]

	// These are worked out when they are first asked for.
	listed, hashed sync.Once
	list           []*Service
	revision       string
}

// entry is shared by all catalogs that hold the service, so comparing two of them is mostly comparing pointers.
type entry struct {
	*Service
	sum digest
}

var noServices Catalog

func (c *Catalog) orEmpty() *Catalog { return cmp.Or(c, &noServices) }

// Size counts what a catalog holds.
type Size struct {
	Services, Ports, Endpoints int
	// Rules is the sum of Service.Rules.
	Rules int
	// Proxied counts the services that get rules, by Family.
	Proxied [2]int
	// ClusterIPs counts those of them that have a cluster IP.
	ClusterIPs [2]int
	// Sourced counts the services that set source_address, and Portable those for which Service.Portable holds.
	Sourced, Portable int
}

// Portable reports whether every node translates a connection alike, so that one
// can pick up another's open connections.
func (s *Service) Portable() bool { return s.Balance == BalanceSource && !s.SourceAddress.IsNode() }

func (n *Size) add(s *Service, times int) {
	n.Services += times
	n.Ports += times * len(s.Ports)
	n.Endpoints += times * len(s.Endpoints)
	n.Rules += times * s.Rules()
	if !s.SourceAddress.IsNode() {
		n.Sourced += times
	}
	if s.Portable() {
		n.Portable += times
	}
	for _, ip := range s.ClusterIPs {
		n.ClusterIPs[FamilyOf(ip)] += times
	}
	for _, family := range Families() {
		if s.ProxiedIn(family) {
			n.Proxied[family] += times
		}
	}
}

// NewCatalog sorts the list, and returns its catalog.
func NewCatalog(list []*Service, cluster Cluster) *Catalog {
	slices.SortFunc(list, func(a, b *Service) int { return a.Name.Compare(b.Name) })
	c := &Catalog{cluster: cluster}
	for _, s := range list {
		c.append(s, nil)
	}
	return c
}

// append adds a service, with the digest that it has in previous, which may be nil.
func (c *Catalog) append(s *Service, previous *Catalog) *entry {
	e := previous.find(s.Name)
	if e.Service != s {
		e = &entry{s, s.digest()}
	}
	c.entries = append(c.entries, e)
	c.size.add(s, 1)
	return e
}

// With returns the catalog without the services named in remove, and with those
// in set added or replaced. It copies one pointer for each other service.
func (c *Catalog) With(set []*Service, remove []Name) *Catalog {
	edits := make(map[Name]*Service, len(set))
	for _, name := range remove {
		edits[name] = nil
	}
	for _, s := range set {
		edits[s.Name] = s
	}
	next := &Catalog{cluster: c.Cluster(), size: c.Size(), madeFrom: weak.Make(c)}
	rest := c.orEmpty().entries
	next.entries = make([]*entry, 0, len(rest)+len(set))
	next.changes = slices.Grow(next.changes, max(0, len(set)-len(rest)))
	for _, name := range slices.SortedFunc(maps.Keys(edits), Name.Compare) {
		i, found := search(rest, name)
		next.entries = append(next.entries, rest[:i]...)
		before, after := absent, absent
		if found {
			before = rest[i]
			next.size.add(before.Service, -1)
			i++
		}
		rest = rest[i:]
		if s := edits[name]; s != nil {
			after = next.append(s, c)
		}
		next.changes = appendChange(next.changes, name, before, after)
	}
	next.entries = append(next.entries, rest...)
	return next
}

// WithCluster returns the same services in another cluster.
func (c *Catalog) WithCluster(cluster Cluster) *Catalog {
	c = c.orEmpty()
	return &Catalog{entries: c.entries, cluster: cluster, size: c.size, changes: c.changes, madeFrom: c.madeFrom}
}

// Size costs nothing, where counting Services costs as much as the catalog.
func (c *Catalog) Size() Size { return c.orEmpty().size }

// Cluster returns what the sources record beside their services.
func (c *Catalog) Cluster() Cluster { return c.orEmpty().cluster }

// Services returns the services, sorted by name. The caller must not change them.
func (c *Catalog) Services() []*Service {
	c = c.orEmpty()
	c.listed.Do(func() {
		c.list = slices.Grow(c.list, len(c.entries))
		for _, e := range c.entries {
			c.list = append(c.list, e.Service)
		}
	})
	return c.list
}

// Revision returns a hash of the definitions. Equal definitions give the same
// one, whatever their format, files or order.
func (c *Catalog) Revision() string {
	c = c.orEmpty()
	c.hashed.Do(func() {
		hash := sha256.New()
		for _, e := range c.entries {
			hash.Write(e.sum[:])
		}
		c.revision = hex.EncodeToString(hash.Sum(nil)[:8])
	})
	return c.revision
}

// Find returns the named service, or nil.
func (c *Catalog) Find(name Name) *Service { return c.find(name).Service }

// absent stands for a service that a catalog lacks.
var absent = &entry{}

func (c *Catalog) find(name Name) *entry {
	if i, found := search(c.orEmpty().entries, name); found {
		return c.entries[i]
	}
	return absent
}

func search(entries []*entry, name Name) (int, bool) {
	return slices.BinarySearchFunc(entries, name, func(e *entry, name Name) int { return e.Name.Compare(name) })
}
