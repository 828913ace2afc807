package services

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"sync"
)

// Catalog is a set of valid services with no conflicts among them. It never
// changes. A nil Catalog is empty.
type Catalog struct {
	root    *entry
	cluster Cluster
	size    Size

	// These cost as much as the whole catalog, so they wait until they are asked for.
	listed, hashed sync.Once
	list           []*Service
	revision       string
}

// Size counts what a catalog holds.
type Size struct {
	Services, Ports, Endpoints int
	// Rules is the sum of Service.Rules.
	Rules int
	// Proxied counts the services that get rules, by Family.
	Proxied [2]int
	// ClusterIPs counts those of them that have a cluster IP.
	ClusterIPs [2]int
}

func (n *Size) add(s *Service, times int) {
	if s == nil {
		return
	}
	n.Services += times
	n.Ports += times * len(s.Ports)
	n.Endpoints += times * len(s.Endpoints)
	n.Rules += times * s.Rules()
	for _, ip := range s.ClusterIPs {
		n.ClusterIPs[FamilyOf(ip)] += times
	}
	for _, family := range Families() {
		if s.ProxiedIn(family) {
			n.Proxied[family] += times
		}
	}
}

// NewCatalog sorts the services into a catalog, and keeps the slice. What was
// worked out for a service in previous, which may be nil, is not worked out again.
func NewCatalog(list []*Service, cluster Cluster, previous *Catalog) *Catalog {
	slices.SortFunc(list, func(a, b *Service) int { return a.Name.Compare(b.Name) })
	c := &Catalog{cluster: cluster}
	c.listed.Do(func() { c.list = list })
	entries := make([]*entry, len(list))
	for i, s := range list {
		entries[i] = newEntry(s, previous.tree().find(s.Name))
		c.size.add(s, 1)
	}
	c.root = treeOf(entries)
	return c
}

// With returns the catalog without the services named in remove, and with those
// in set added or replaced. It costs as much as the change, and so does
// ChangesSince between the two.
func (c *Catalog) With(set []*Service, remove []Name) *Catalog {
	next := c.WithCluster(c.Cluster())
	for _, name := range remove {
		next.size.add(next.Find(name), -1)
		next.root = next.root.without(name)
	}
	for _, s := range set {
		if old := next.Find(s.Name); old != s {
			next.size.add(old, -1)
			next.size.add(s, 1)
			next.root = next.root.with(newEntry(s, nil))
		}
	}
	return next
}

// WithCluster returns the same services in another cluster.
func (c *Catalog) WithCluster(cluster Cluster) *Catalog {
	return &Catalog{root: c.tree(), cluster: cluster, size: c.Size()}
}

func (c *Catalog) tree() *entry {
	if c == nil {
		return nil
	}
	return c.root
}

// Size costs nothing, where counting Services costs as much as the catalog.
func (c *Catalog) Size() Size {
	if c == nil {
		return Size{}
	}
	return c.size
}

// Services returns the services, sorted by name. The caller must not change them.
func (c *Catalog) Services() []*Service {
	if c == nil {
		return nil
	}
	c.listed.Do(func() {
		c.list = slices.Grow(c.list, c.size.Services)
		c.root.each(func(e *entry) { c.list = append(c.list, e.service) })
	})
	return c.list
}

// Cluster returns what the sources record beside their services.
func (c *Catalog) Cluster() Cluster {
	if c == nil {
		return Cluster{}
	}
	return c.cluster
}

// Revision returns a hash of the definitions. Equal definitions give the same
// one, whatever their format, files or order.
func (c *Catalog) Revision() string {
	if c == nil {
		c = &Catalog{}
	}
	c.hashed.Do(func() {
		sum := sha256.New()
		c.root.each(func(e *entry) { sum.Write(e.digest[:]) })
		c.revision = hex.EncodeToString(sum.Sum(nil)[:8])
	})
	return c.revision
}

// Find returns the named service, or nil.
func (c *Catalog) Find(name Name) *Service {
	if e := c.tree().find(name); e != nil {
		return e.service
	}
	return nil
}

// TouchedSince names the services that are not the very same as in an earlier
// catalog. Unlike ChangesSince, it counts one that has only moved in its file.
func (c *Catalog) TouchedSince(earlier *Catalog) (names []Name) {
	compareTrees(earlier.tree(), c.tree(), func(before, after *entry) {
		if before == nil || after == nil || before.service != after.service {
			names = append(names, cmp.Or(before, after).service.Name)
		}
	})
	return names
}
