package services

import (
	"cmp"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
)

// Document is what a service file holds.
type Document struct {
	Services []*Service
	Cluster  Cluster
	Warnings []conditions.Condition
}

// Cluster is what a source records beside its services.
type Cluster struct {
	ServiceCIDRs []netip.Prefix
	Nodes        []Node
	// AddedCIDRs are those of ServiceCIDRs that were added beside the API
	// server's own range. They count even where service_cidr is set.
	AddedCIDRs []netip.Prefix
	// SourceRevision is etcd's revision when the file was published, and zero
	// in any other file. It is no part of a catalog's revision.
	SourceRevision int64
}

// Node is a host of the cluster. Name may be empty, and so may Address where there is a Zone.
type Node struct {
	Name          string
	Address       netip.Addr
	SecondAddress netip.Addr // in the other family, if any
	Zone          string
}

// Concat returns one document with the services and warnings of all in their
// order, and their ranges and nodes sorted and without repeats.
func Concat(documents ...*Document) *Document {
	all := new(Document)
	c := &all.Cluster
	for _, d := range documents {
		all.Services = append(all.Services, d.Services...)
		all.Warnings = append(all.Warnings, d.Warnings...)
		c.ServiceCIDRs = append(c.ServiceCIDRs, d.Cluster.ServiceCIDRs...)
		c.AddedCIDRs = append(c.AddedCIDRs, d.Cluster.AddedCIDRs...)
		c.Nodes = append(c.Nodes, d.Cluster.Nodes...)
	}
	slices.SortFunc(c.Nodes, func(a, b Node) int { return cmp.Or(cmp.Compare(a.Name, b.Name), a.Address.Compare(b.Address)) })
	c.ServiceCIDRs, c.AddedCIDRs, c.Nodes = SortedRanges(c.ServiceCIDRs), SortedRanges(c.AddedCIDRs), slices.Compact(c.Nodes)
	return all
}
