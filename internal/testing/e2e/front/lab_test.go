package front

import (
	"net/netip"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var (
	// vips are the service's addresses, and gateways the servers' default gateways: one in each family.
	vips     = []netip.Addr{netip.MustParseAddr("10.62.66.100"), netip.MustParseAddr("fd00:62::100")}
	gateways = []netip.Addr{netip.MustParseAddr("10.70.0.100"), netip.MustParseAddr("fd00:70::100")}
)

const (
	// announceVIPs is an [announce] table for the service's addresses alone. More keys may follow it.
	announceVIPs = `[announce]
peers = ["10.62.66.223", "10.62.66.224"]
key_file = "announce.key"
addresses = ["10.62.66.100", "fd00:62::100", "10.70.0.100", "fd00:70::100", "10.70.0.112/28", "fd00:70::110/124"]
`
	// announceAll also moves the servers' gateways with them.
	announceAll = announceVIPs + `together = [["10.62.66.100", "10.70.0.100"], ["fd00:62::100", "fd00:70::100"]]
`
	// webService leads to the echo servers of s1 and s2. More keys may follow it.
	webService = `[services.web]
external_ips = ["10.62.66.100", "fd00:62::100"]
ports = [{ port = 80, target_port = 8080 }, { port = 53, target_port = 8080, protocol = "udp" }]
endpoints = ["10.70.0.50", "10.70.0.51", "fd00:70::50", "fd00:70::51"]
`
)

// site is a lab.Front in a test.
type site struct {
	*lab.Front
	t     testing.TB
	nodes []*lab.Host
}

// newSite gives both nodes the same files, and starts nothing.
func newSite(t testing.TB, backend lab.Backend, settings, services string) *site {
	f := labtest.NewFront(t, backend)
	s := &site{f, t, []*lab.Host{f.NodeA, f.NodeB}}
	for _, h := range s.nodes {
		labtest.Check(t, h.WriteKey("secret"), h.SystemIs("running"), h.WriteSettings(settings))
	}
	s.write(services)
	return s
}

// write replaces the services of both nodes.
func (s *site) write(services string) {
	for _, h := range s.nodes {
		labtest.Check(s.t, h.WriteSource("services.toml", services))
	}
}

// start lets node-a take the addresses, then starts node-b, and waits until both are ok.
func (s *site) start(addrs ...netip.Addr) {
	s.t.Helper()
	labtest.Start(s.t, s.NodeA)
	s.awaitHolder(s.NodeA, addrs...)
	labtest.Start(s.t, s.NodeB)
	for _, h := range s.nodes {
		_, err := h.Daemon().WaitState("ok")
		labtest.Check(s.t, err)
	}
}

// awaitHolder waits until the node alone answers for each address, on the LAN that the address belongs to.
func (s *site) awaitHolder(h *lab.Host, addrs ...netip.Addr) {
	s.t.Helper()
	for _, addr := range addrs {
		labtest.AwaitAnswers(s.t, s.switchOf(addr), addr, h)
	}
}

func (s *site) switchOf(addr netip.Addr) *lab.Host {
	if lab.ServerLAN.Contains(addr) || lab.ServerLAN6.Contains(addr) {
		return s.Rack
	}
	return s.Outside
}

// port sets a node's port on the switch s.Outside or s.Rack: "down", "up", or "nomaster" to lose only its traffic.
func (s *site) port(on, node *lab.Host, setting string) {
	labtest.Shell(s.t, on, "ip link set veth-"+node.Name+" "+setting)
}

// kill is a power cut: the node loses both links and its daemon, and says no goodbye.
func (s *site) kill(node *lab.Host) {
	node.Daemon().Kill()
	s.port(s.Outside, node, "down")
	s.port(s.Rack, node, "down")
}

// routeServersVia replaces the default gateways of s1 and s2 with the host of their LAN whose addresses end
// in n: "223" is node-a, "224" is node-b, and "1" is the rack, which takes replies past both nodes.
func (s *site) routeServersVia(n string) {
	for _, h := range []*lab.Host{s.S1, s.S2} {
		labtest.Shell(s.t, h, "ip route replace default via 10.70.0."+n+"; ip -6 route replace default via fd00:70::"+n)
	}
}

// web is a flow to the TCP port of webService.
func web(vip netip.Addr) lab.Flow { return lab.TCP(netip.AddrPortFrom(vip, 80).String()) }

func TestServersOnAnotherLANAreServedByEitherNode(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.NFT, announceVIPs, webService)
	s.start(vips...)
	served := func() {
		for _, vip := range vips {
			flow := web(vip).FromClient(300)
			labtest.Eventually(t, func() error { return s.Outside.Ask(flow.Within(time.Second)).Err })
			labtest.Expect(t, s.Outside, flow, "s1:8080/rewritten s2:8080/rewritten")
		}
	}
	served()
	s.kill(s.NodeA)
	s.awaitHolder(s.NodeB, vips...)
	served()
}
