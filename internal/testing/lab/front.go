package lab

import (
	"errors"
	"net/netip"
)

// The ranges of a Front, beside LAN and LAN6.
var (
	ServerLAN  = netip.MustParsePrefix("10.70.0.0/24")
	ServerLAN6 = netip.MustParsePrefix("fd00:70::/64")
	// The outside host can connect from every address of these, as if it were a router to many clients.
	Clients  = netip.MustParsePrefix("198.18.0.0/16")
	Clients6 = netip.MustParsePrefix("2001:db8::/112")
)

// Downlink is a Front node's link to the servers.
const Downlink = "eth1"

// Front is two nodes between clients and servers, as a pair of load balancers stands. It has no pods.
//
//	outside 10.62.66.1      the nodes' gateway; is also every client in 198.18.0.0/16 and 2001:db8::/112
//	   │  LAN 10.62.66.0/24, fd00:62::/64, on eth0
//	node-a .223, node-b .224
//	   │  the servers' LAN 10.70.0.0/24, fd00:70::/64, on eth1
//	   ├─ s1 .50, s2 .51    their gateway is .100, which nobody has until a node announces it
//	   └─ rack .1           the switch, and a client on the servers' own subnet; does not forward
type Front struct {
	Outside, Rack *Host
	NodeA, NodeB  *Host
	S1, S2        *Host

	lab Lab
}

// NewFront builds a Front.
func NewFront(opts Options) (*Front, error) {
	f := &Front{lab: Lab{opts: opts}}
	err := inTurn(
		f.addOutside,
		f.addRack,
		func() (err error) { f.NodeA, err = f.AddNode("node-a", 223); return },
		func() (err error) { f.NodeB, err = f.AddNode("node-b", 224); return },
		func() (err error) { f.S1, err = f.AddServer("s1", 50); return },
		func() (err error) { f.S2, err = f.AddServer("s2", 51); return },
	)
	if err != nil {
		return nil, errors.Join(err, f.lab.Close())
	}
	return f, nil
}

// Hosts returns every host.
func (f *Front) Hosts() []*Host { return f.lab.Hosts() }

// AddNode adds a node at 10.62.66.n and 10.70.0.n.
func (f *Front) AddNode(name string, n byte) (*Host, error) {
	h, err := f.lab.attach(name, f.Outside, Uplink, lanMTU, nth(LAN, LAN6, n), nth(LAN, LAN6, 1))
	if err != nil {
		return nil, err
	}
	down := nth(ServerLAN, ServerLAN6, n)
	return h, errors.Join(
		h.SetSysctls("net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1"),
		f.Rack.plug(h, Downlink, Uplink, lanMTU, down.v4, down.v6),
	)
}

// AddServer adds a server at 10.70.0.n. It answers on EchoPorts.
func (f *Front) AddServer(name string, n byte) (*Host, error) {
	h, err := f.lab.attach(name, f.Rack, Uplink, lanMTU, nth(ServerLAN, ServerLAN6, n), nth(ServerLAN, ServerLAN6, 100))
	if err != nil {
		return nil, err
	}
	return h, h.Echo.Serve(EchoPorts...)
}

func (f *Front) addOutside() error {
	if err := f.lab.addOutside(); err != nil {
		return err
	}
	f.Outside = f.lab.Outside
	return errors.Join(
		// A router asks for its neighbours from its own address, not from a client's.
		f.Outside.SetSysctls("net.ipv4.conf.all.arp_announce=2", "net.ipv6.ip_nonlocal_bind=1"),
		f.Outside.Run("ip", "route", "add", "local", Clients.String(), "dev", "lo"),
		f.Outside.Run("ip", "route", "add", "local", Clients6.String(), "dev", "lo"),
	)
}

func (f *Front) addRack() (err error) {
	address, gateway := nth(ServerLAN, ServerLAN6, 1), nth(ServerLAN, ServerLAN6, 100)
	if f.Rack, err = f.lab.newHost("rack", address); err != nil {
		return err
	}
	return errors.Join(
		f.Rack.AddBridge(Uplink, address.v4, address.v6),
		f.Rack.AddRoute(LAN, gateway.v4.Addr()),
		f.Rack.AddRoute(LAN6, gateway.v6.Addr()),
	)
}

// FromClient returns the flow with the nth address of Clients or Clients6 as its source, counting from 0.
func (f Flow) FromClient(n int) Flow {
	base := Clients
	if f.To.Addr().Is6() {
		base = Clients6
	}
	raw := base.Addr().AsSlice()
	raw[len(raw)-2], raw[len(raw)-1] = byte(n/250), byte(n%250+1)
	client, _ := netip.AddrFromSlice(raw)
	return f.From(client)
}
