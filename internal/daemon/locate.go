package daemon

import (
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/config"
	"stillproxy/internal/resolve"
	"stillproxy/services"
)

// place is what this node knows of the addresses on a machine.
type place struct {
	resolve.Target
	self     bool // it is this node
	isNode   bool // it was asked for by a node's name, and so may have pods
	unmarked bool // some endpoint of it is not in maintenance
	// addresses are those of its endpoints, also ones that have left the files.
	addresses map[netip.Addr]bool
	// elsewhere are those known to be on another node, and named those behind other host names.
	elsewhere, named map[netip.Addr]bool

	here *services.Locality
	// pods are the cluster's pod ranges, and lan this host's subnets that the machine is on.
	pods, lan []netip.Prefix
	recorded  services.Node
	isPod     bool // an endpoint of it is in a pod range
}

// locate gathers the evidence for "drained".
func (s *snapshot) locate(machine config.Machine) *place {
	cluster := services.Cluster{Nodes: slices.Clone(s.catalog.Cluster().Nodes)}
	for _, peer := range s.report.Peers {
		cluster.Nodes = append(cluster.Nodes, services.Node{Name: peer.Name, Address: peer.Address})
	}
	p := &place{
		Target: resolve.TargetOf(machine, cluster, &s.here), recorded: cluster.Node(machine.Name), here: &s.here,
		addresses: map[netip.Addr]bool{}, elsewhere: map[netip.Addr]bool{}, named: map[netip.Addr]bool{},
	}
	p.self = p.IsNode(&s.here) || slices.ContainsFunc(s.here.Addresses, p.Covers)
	p.isNode = p.Name != "" && (p.self || p.recorded.Name != "")
	for _, n := range cluster.Nodes {
		if n.Name != "" {
			p.elsewhere[n.Address], p.elsewhere[n.SecondAddress] = true, true
		}
	}
	// A guessed pod range is only this node's own.
	p.pods = slices.DeleteFunc(slices.Clone(s.host.PodRanges), func(r netip.Prefix) bool {
		return slices.Contains(s.host.Guessed, r)
	})
	for _, link := range s.host.Links {
		for _, subnet := range link.Addresses {
			if subnet.Contains(p.recorded.Address) || subnet.Contains(p.recorded.SecondAddress) {
				p.lan = append(p.lan, subnet)
			}
		}
	}

	left := map[netip.Addr]bool{} // its endpoints that the files no longer have
	for _, entry := range s.maintenance {
		if p.Name != "" && p.Within(entry) {
			p.isNode = p.isNode || entry.SeenAsNode
			for _, addr := range entry.Seen {
				left[addr] = true
			}
		}
	}
	for _, service := range s.catalog.Services() {
		for _, e := range service.Endpoints {
			delete(left, e.Address)
			p.note(&e)
		}
	}
	maps.Copy(p.addresses, left)
	return p
}

func (p *place) note(e *services.Endpoint) {
	switch {
	case !e.Address.IsValid():
	case p.Has(e), p.Name != "" && p.self && p.here.IsLocal(e):
		p.addresses[e.Address] = true
		p.unmarked = p.unmarked || !e.Maintenance
		p.isNode = p.isNode || p.Name != "" && services.SameNode(e.Node, p.Name)
		p.isPod = p.isPod || services.InRanges(p.pods, e.Address)
	case e.Node != "":
		p.elsewhere[e.Address] = true
	case e.Host != "":
		p.named[e.Address] = true
	}
}

// known is false for a name that stands for nothing here, such as a mistyped one.
func (p *place) known() bool { return p.Name == "" || p.isNode || len(p.addresses) > 0 }

// has also knows an endpoint by an address that another service gives the machine.
func (p *place) has(e *services.Endpoint) bool {
	return p.Has(e) || p.addresses[e.Address] && !p.elsewhere[e.Address]
}

// mayHave reports whether an address that is not known to be on the machine could be.
func (p *place) mayHave(addr netip.Addr) bool {
	pod := services.InRanges(p.pods, addr)
	switch {
	case p.Name == "", p.elsewhere[addr], p.here.IsLocal(&services.Endpoint{Address: addr}):
		return false
	case p.self:
		return pod && len(p.here.BridgeSubnets) == 0
	case !p.isNode:
		// An endpoint's host name may also be that of a node with pods.
		return pod && !p.isPod && !p.named[addr]
	case pod, !p.recorded.Address.IsValid():
		return true
	}
	// It is not the node's own address. Without a pod range, only the node's neighbours are surely not its pods.
	return len(services.FamilyOf(addr).Ranges(p.pods)) == 0 && !services.InRanges(p.lan, addr)
}
