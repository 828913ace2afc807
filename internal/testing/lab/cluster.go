package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
)

// The cluster's ranges.
var (
	LAN           = netip.MustParsePrefix("10.62.66.0/24")
	LAN6          = netip.MustParsePrefix("fd00:62::/64")
	PodRange      = netip.MustParsePrefix("172.20.0.0/16")
	PodRange6     = netip.MustParsePrefix("fd00:20::/32")
	ServiceRange  = netip.MustParsePrefix("172.21.0.0/16")
	ServiceRange6 = netip.MustParsePrefix("fd00:21::/112")
	// ExternalRange is what the outside host routes to node-a.
	ExternalRange = netip.MustParsePrefix("192.0.2.0/24")
	// OutsideIP2 is the second address of the outside host.
	OutsideIP2 = netip.MustParseAddr("10.62.66.2")
)

// The names of a node's links.
const (
	Uplink  = "eth0"
	Bridge  = "docker0"
	Overlay = "flannel.1"
)

const (
	lanMTU     = 1500
	overlayMTU = lanMTU - 50
)

// Lab is the cluster that the package comment draws. Add hosts to it from one goroutine.
type Lab struct {
	Outside              *Host
	NodeA, NodeB, Master *Host
	A1, A2, B1, B2       *Host

	opts    Options
	hosts   []*Host
	members []*member
}

// New builds the cluster.
func New(opts Options) (*Lab, error) {
	l := &Lab{opts: opts}
	err := inTurn(
		l.addOutside,
		func() (err error) { l.NodeA, err = l.addNode("node-a", 223, true); return },
		func() (err error) { l.NodeB, err = l.addNode("node-b", 224, true); return },
		func() (err error) { l.Master, err = l.AddMaster("master", 254); return },
		func() (err error) { l.A1, err = l.AddPod(l.NodeA, "a1", 66); return },
		func() (err error) { l.A2, err = l.AddPod(l.NodeA, "a2", 67); return },
		func() (err error) { l.B1, err = l.AddPod(l.NodeB, "b1", 130); return },
		func() (err error) { l.B2, err = l.AddPod(l.NodeB, "b2", 131); return },
		func() error { return l.Outside.AddRoute(ExternalRange, l.NodeA.IP) },
	)
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// Close closes every host.
func (l *Lab) Close() error {
	var errs []error
	for _, h := range l.hosts {
		errs = append(errs, h.Close())
	}
	return errors.Join(errs...)
}

// Hosts returns every host: outside, nodes, masters and pods.
func (l *Lab) Hosts() []*Host { return slices.Clone(l.hosts) }

// Nodes returns the hosts on the overlay: node-a, node-b, the master, and any added master.
func (l *Lab) Nodes() []*Host {
	var nodes []*Host
	for _, m := range l.members {
		nodes = append(nodes, m.host)
	}
	return nodes
}

// Host returns the host with a name such as "node-a" or "b1", or nil.
func (l *Lab) Host(name string) *Host {
	for _, h := range l.hosts {
		if h.Name == name {
			return h
		}
	}
	return nil
}

// AddHost adds a plain host at 10.62.66.n. It knows nothing of pods, and answers on EchoPorts.
func (l *Lab) AddHost(name string, n byte) (*Host, error) {
	h, err := l.attach(name, l.Outside, Uplink, lanMTU, nth(LAN, LAN6, n), nth(LAN, LAN6, 1))
	if err != nil {
		return nil, err
	}
	return h, h.Echo.Serve(EchoPorts...)
}

// AddMaster adds a node at 10.62.66.n that is on the overlay, has no bridge, and answers on EchoPorts.
func (l *Lab) AddMaster(name string, n byte) (*Host, error) {
	h, err := l.addNode(name, n, false)
	if err != nil {
		return nil, err
	}
	return h, h.Echo.Serve(EchoPorts...)
}

// AddPod adds a pod at 172.20.10.n to a node's bridge. It answers on EchoPorts.
func (l *Lab) AddPod(node *Host, name string, n byte) (*Host, error) {
	m, err := l.member(node)
	if err != nil {
		return nil, err
	}
	address := nth(m.subnet, m.subnet6, n)
	if !m.subnet.Contains(address.v4.Addr()) {
		return nil, fmt.Errorf("%s lies outside %s, the subnet of %s", address.v4.Addr(), m.subnet, node.Name)
	}
	h, err := l.attach(name, node, Bridge, overlayMTU, address, m.gateway())
	if err != nil {
		return nil, err
	}
	return h, h.Echo.Serve(EchoPorts...)
}

func (l *Lab) addOutside() (err error) {
	address := nth(LAN, LAN6, 1)
	if l.Outside, err = l.newHost("outside", address); err != nil {
		return err
	}
	return l.Outside.AddBridge(Uplink, address.v4, netip.PrefixFrom(OutsideIP2, LAN.Bits()), address.v6)
}

func (l *Lab) addNode(name string, n byte, bridged bool) (*Host, error) {
	h, err := l.attach(name, l.Outside, Uplink, lanMTU, nth(LAN, LAN6, n), nth(LAN, LAN6, 1))
	if err != nil {
		return nil, err
	}
	m, err := l.joinOverlay(h)
	if err != nil || !bridged {
		return h, err
	}
	return h, h.AddBridge(Bridge, m.gateway().v4, m.gateway().v6)
}

// attach makes a host, plugs it into another's bridge, and gives it default routes.
func (l *Lab) attach(name string, to *Host, bridge string, mtu int, address, gateway dualStack) (*Host, error) {
	h, err := l.newHost(name, address)
	if err != nil {
		return nil, err
	}
	return h, inTurn(
		func() error { return to.Plug(h, bridge, mtu, address.v4, address.v6) },
		func() error { return h.AddRoute(netip.PrefixFrom(netip.IPv4Unspecified(), 0), gateway.v4.Addr()) },
		func() error { return h.AddRoute(netip.PrefixFrom(netip.IPv6Unspecified(), 0), gateway.v6.Addr()) },
	)
}

func (l *Lab) newHost(name string, address dualStack) (*Host, error) {
	h, err := NewHost(name, l.opts)
	if err != nil {
		return nil, err
	}
	h.IP, h.IP6 = address.v4.Addr(), address.v6.Addr()
	l.hosts = append(l.hosts, h)
	return h, nil
}

// dualStack is a link's two addresses, each with the length of its subnet.
type dualStack struct{ v4, v6 netip.Prefix }

// nth returns the addresses that end in the digits of n, such as .223 and ::223.
func nth(subnet, subnet6 netip.Prefix, n byte) dualStack {
	v4 := subnet.Addr().As4()
	v4[3] = n
	return dualStack{
		v4: netip.PrefixFrom(netip.AddrFrom4(v4), subnet.Bits()),
		v6: netip.MustParsePrefix(fmt.Sprintf("%s%d/%d", subnet6.Addr(), n, subnet6.Bits())),
	}
}
