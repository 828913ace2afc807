package services

import (
	"net/netip"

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
