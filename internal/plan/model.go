package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"stillproxy/services"
)

// Service is what one service does to packets of one family.
type Service struct {
	Name  services.Name
	Ports []Port
	// AllowFrom, unless nil, drops every client but those in it and the host itself.
	AllowFrom *Sources
	// Balance says how a client that is not remembered gets its target. See Choices.
	Balance services.Balance
	// Sticky is how long a client keeps its server, over all ports; zero without affinity.
	Sticky time.Duration
	// HealthPort is a TCP port of the host that the firewall must let in, or zero.
	HealthPort uint16

	reach map[Server]int // see Remembering
}

// Sources is a list of allowed clients, which may be empty.
type Sources []netip.Prefix

// Port is one port, or range of ports, of a service.
type Port struct {
	Label    string // tells it from the service's others of its protocol
	Protocol services.Protocol
	// Span is how many ports of a range follow the first. A connection to a range
	// keeps the port that it dialled.
	Span      uint16
	Frontends []Frontend

	// Cluster takes connections under the Cluster policy. With no target it refuses them.
	Cluster []Target
	// Local is nil unless a Local policy applies.
	Local *Local
	// External is nil for a port that has only cluster IPs.
	External *External
	// Hairpins are the targets that may be their own client, and are then masqueraded.
	Hairpins []netip.Addr
	// Draining targets take no new connection unless they are listed above too.
	Draining []netip.AddrPort
	// Down targets lose their open TCP connections, for close_connections.
	Down []netip.AddrPort
	// OnlySYN refuses a TCP connection that conntrack does not know and that is already under
	// way. So one that was closed is reset here, and is not taken for one from another node.
	OnlySYN bool
}

// Local takes connections under a Local policy.
type Local struct {
	Targets []Target
	// Drop means that only other nodes have targets. A refusal would then keep
	// the client from trying again through one of those.
	Drop bool
}

// External is what the frontends beside the cluster IP have in common. Under the
// Cluster policy their connections are masqueraded. Under Local only the host's are.
type External struct {
	Policy services.Policy
	// Insiders, like the host, get the Cluster targets under a Local policy: they
	// would have come back through the load balancer.
	Insiders []netip.Prefix
	// Balancer, unless nil, drops every other client of a load balancer IP. It is
	// empty where all source ranges are of the other family.
	Balancer *Sources
}

// Target is where a connection can be sent. For a range of ports, Address holds the first.
type Target struct {
	Address netip.AddrPort
	Weight  int
	// Own means that a client may have dialled the target itself, as with an
	// ingress in the host's network whose address is also an external IP.
	Own bool
	// Open means that it is also a port of this host, which the firewall must let in.
	Open bool
	// Mark, unless zero, is the packet mark that takes such an untranslated
	// connection from one of the SeparateLANs to another.
	Mark uint32
	// Server is empty without session affinity or BalanceSource.
	Server Server
}

// Kind says which of a service's addresses a frontend is.
type Kind uint8

// The kinds of frontend.
const (
	ClusterIP Kind = iota
	BalancerIP
	ExternalIP
	NodePort
)

// Frontend is where clients dial a port.
type Frontend struct {
	Socket
	Kind   Kind
	Policy services.Policy
	// InRange means that a service range covers the address.
	InRange bool
	// Source, unless nil, says whom the targets see, whatever the policy.
	Source *Source
}

// Socket is an address, protocol and run of ports. A node port has no address.
type Socket struct {
	Address     netip.Addr
	Protocol    services.Protocol
	First, Last uint16
}

// Compare orders sockets that do not overlap.
func (s Socket) Compare(other Socket) int {
	if c := s.Address.Compare(other.Address); c != 0 {
		return c
	}
	return cmp.Or(cmp.Compare(s.Protocol, other.Protocol), cmp.Compare(s.First, other.First))
}

func (s Socket) covers(port uint16) bool { return s.First <= port && port <= s.Last }

// Targets returns the targets of both policies. One may stand twice.
func (p *Port) Targets() []Target {
	if p.Local == nil {
		return p.Cluster
	}
	return slices.Concat(p.Cluster, p.Local.Targets)
}

// SocketOf returns all the ports at which a target serves.
func (p *Port) SocketOf(t Target) Socket {
	return Socket{t.Address.Addr(), p.Protocol, t.Address.Port(), t.Address.Port() + p.Span}
}
