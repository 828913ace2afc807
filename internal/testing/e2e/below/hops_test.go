package below

import (
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestDoctorNamesWhatIsBrokenBelowIP(t *testing.T) {
	t.Parallel()
	const hostGateway = "ip link del flannel.1\n"
	const cablePull = "ip link set eth0 down; ip link set eth0 up; ip route replace default via 10.62.66.1\n"
	for _, c := range []struct {
		name, on, script string
		flow             lab.Flow
		flannel          bool
		check, cause     string
	}{
		{"host-gw routes vanish", "node-a", hostGateway + cablePull, far, true, "endpoint-route", "the route to their node is missing"},
		{"they vanish with no flannel file", "node-a", hostGateway, far, false, "neighbour", "only the default route leads to the endpoints 172.20.10.130:8080"},
		{"one host-gw route vanishes", "node-a", hostGateway + "ip route add 172.20.10.192/26 via 10.62.66.254", far, false, "endpoint-route", "the route to their node is missing"},
		{"a veth is outside its bridge", "node-a", "ip link set veth-a2 nomaster", near, false, "neighbour", "veth-a2 leads to a container, but is in no bridge"},
		{"a port is blocked", "node-a", "bridge link set dev veth-a2 state 0", near, false, "neighbour", "the port veth-a2 of docker0 is blocked"},
		{"a port is down", "node-a", "ip link set veth-a2 down", near, false, "neighbour", "the port veth-a2 of docker0 is down"},
		{"ports are isolated", "node-a", "for p in a1 a2; do bridge link set dev veth-$p isolated on; done", near, false, "neighbour", "veth-a2 of docker0 is isolated"},
		{"the bridge has no address", "node-a", "ip addr flush dev docker0", near, false, "endpoint-route", "there is no address on docker0"},
		{"no carrier", "outside", "ip link set veth-node-a down", far, false, "next-hop", "eth0 has no carrier"},
		{"the uplink is down", "node-a", "ip link set eth0 down", far, false, "next-hop", "no route leads to the other nodes of the overlay flannel.1"},
		{"the bridge lacks its uplink", "node-a", lanOnBridge + "ip link set eth0 nomaster", far, false, "next-hop", "the bridge br0 has no ports"},
		{"the uplink is blocked", "node-a", lanOnBridge + "bridge link set dev eth0 state 0", far, false, "next-hop", "br0"},
		{"the address stays on a port", "node-a", "ip link add br0 up type bridge; ip link set eth0 master br0", far, false, "next-hop", "eth0 is a port of br0"},
		{"no VXLAN neighbour entry", "node-a", "ip neigh del 172.20.10.128 dev flannel.1", far, false, "next-hop", "no neighbour entry for 172.20.10.128"},
		{"no VXLAN forwarding entry", "node-a", "bridge fdb del $(bridge fdb show dev flannel.1 | awk '/10.62.66.224/ {print $1}') dev flannel.1", far, false,
			"next-hop", "no forwarding entry for 172.20.10.128"},
		{"a node is silent", "outside", "ip link set veth-node-b nomaster", far, false, "neighbour", "10.62.66.224 does not answer ARP on eth0"},
		{"an endpoint on the LAN is silent", "outside", "ip link set veth-master nomaster", onLAN, false, "neighbour", "10.62.66.254 does not answer ARP on eth0"},
		{"a pod is silent", "a2", "ip addr flush dev eth0", near, false, "neighbour", "172.20.10.67 does not answer ARP on docker0"},
		{"ARP is off", "node-a", "ip link set eth0 arp off; ip neigh flush dev eth0", far, false, "neighbour", "ARP is off on eth0"},
		{"neighbour discovery is blocked", "node-a", "ip6tables -A INPUT -i eth0 -p ipv6-icmp -j DROP; ip -6 neigh flush dev eth0", far6, false,
			"neighbour", "fd00:62::224 does not answer neighbour discovery on eth0"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			l := served(t, lab.NFT)
			if c.flannel {
				labtest.Check(t, l.WriteFlannelEnv(l.NodeA))
			}
			answer := map[lab.Flow]string{far: "b1", far6: "b1", near: "a2", onLAN: "master"}[c.flow]
			client := map[bool]*lab.Host{true: l.NodeA, false: l.A1}[c.flow == onLAN]
			labtest.Await(t, client, c.flow, answer)
			expectSound(t, l.NodeA)
			labtest.Shell(t, l.Host(c.on), c.script)
			awaitBroken(t, client, c.flow)
			if expectFinding(t, l.NodeA, c.check, c.cause).Runnable {
				for _, f := range examine(t, l.NodeA).Findings {
					labtest.Shell(t, l.NodeA, f.Fix)
				}
				labtest.Await(t, client, c.flow, answer)
				expectSound(t, l.NodeA)
			}
		})
	}
}

func TestPodsThatTheGatewayRoutesAreSound(t *testing.T) {
	t.Parallel()
	l := served(t, lab.NFT)
	for _, node := range []*lab.Host{l.NodeA, l.NodeB} {
		labtest.Shell(t, node, "ip link del flannel.1")
	}
	labtest.Shell(t, l.Outside, `sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0
		ip route add 172.20.10.64/26 via 10.62.66.223; ip route add 172.20.10.128/26 via 10.62.66.224`)
	labtest.Await(t, l.A1, far, "b1")
	expectSound(t, l.NodeA)
}

func TestStoppedPodsAreNoFinding(t *testing.T) {
	t.Parallel()
	l := served(t, lab.NFT)
	labtest.Await(t, l.A1, near, "a2")
	for _, port := range []string{"veth-a2", "veth-a1"} {
		labtest.Shell(t, l.NodeA, "ip link del "+port)
		expectSound(t, l.NodeA)
	}
}

func TestTraceGivesTheLinkThatDropsLargeFrames(t *testing.T) {
	t.Parallel()
	l := served(t, lab.NFT)
	labtest.Shell(t, l.A2, "ip link set eth0 mtu 1280")
	conn, err := l.NodeA.Dial("udp", "172.20.10.67:8053")
	labtest.Check(t, err)
	defer conn.Close()
	awaitTrace(t, l.NodeA, "172.20.10.67:8053/udp", "link: veth-a2 tx_dropped rose", func() {
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		_, _ = conn.Write(make([]byte, 1400))
	})
}
