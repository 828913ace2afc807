package services

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
)

// Catalog is a set of valid services with no conflicts among them. It never
// changes. A nil Catalog is empty.
type Catalog struct {
	services []*Service
	digests  []digest
	cluster  Cluster
	revision string
}

// NewCatalog sorts the services into a catalog, and keeps the slice. What was
// worked out for a service in previous, which may be nil, is not worked out again.
func NewCatalog(list []*Service, cluster Cluster, previous *Catalog) *Catalog {
	slices.SortFunc(list, func(a, b *Service) int { return a.Name.Compare(b.Name) })
	c := &Catalog{services: list, digests: make([]digest, len(list)), cluster: cluster}
	sum := sha256.New()
	old, j := previous.Services(), 0
	for i, s := range list {
		for j < len(old) && old[j] != s && old[j].Name.Compare(s.Name) <= 0 {
			j++
		}
		if j < len(old) && old[j] == s {
			c.digests[i] = previous.digests[j]
		} else {
			c.digests[i] = s.digest()
		}
		sum.Write(c.digests[i][:])
	}
	c.revision = hex.EncodeToString(sum.Sum(nil)[:8])
	return c
}

// Services returns the services, sorted by name. The caller must not change them.
func (c *Catalog) Services() []*Service {
	if c == nil {
		return nil
	}
	return c.services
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
		return NewCatalog(nil, Cluster{}, nil).revision
	}
	return c.revision
}

// Find returns the named service, or nil.
func (c *Catalog) Find(name Name) *Service {
	i, found := slices.BinarySearchFunc(c.Services(), name, func(s *Service, n Name) int { return s.Name.Compare(n) })
	if !found {
		return nil
	}
	return c.services[i]
}
