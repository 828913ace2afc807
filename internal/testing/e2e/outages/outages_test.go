package outages

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const (
	routeToB = "172.20.10.128/26 via 172.20.10.128 dev flannel.1 onlink"
	// The link has lost its IPv6 address and its routes.
	raiseUplink = `ip link set eth0 up; ip address add fd00:62::223/64 dev eth0 nodad
		ip route add default via 10.62.66.1; ip route add fd00:20:128::/64 via fd00:62::224`
	unplug, plug = "ip link set eth0 down", "ip link set eth0 up"
)

func TestOutagesOfTheNodeDegradeIt(t *testing.T) {
	runAll(t, []row{
		{"overlay deleted", "a1", web, here("ip link del flannel.1"), routeDirectly, "route|overlay", "web no_answer"},
		{"route of one peer deleted", "a1", web, here("ip route del " + routeToB), here("ip route add " + routeToB), "route", "web no_answer"},
		{"uplink down", "a1", web, here("ip link set eth0 down"), here(raiseUplink), "eth0|flannel.1", "web no_answer"},
		{"bridge down", "node-a", local, here("ip link set docker0 down"), here("ip link set docker0 up"), "docker0|route", "local no_answer"},
		{
			"forwarding off on one link", "outside", webPort, here("echo 0 >/proc/sys/net/ipv4/conf/eth0/forwarding"),
			here("echo 1 >/proc/sys/net/ipv4/conf/eth0/forwarding"), "eth0/forwarding", "web no_answer",
		},
		// The few ports of earlier connections come free again, so some may get through.
		{"source ports used up", "outside", dbPort, usePortsUp, forgetConnections, "source ports", "db no_answer|"},
		{"silent next hop", "a1", web, on("node-b", unplug), on("node-b", plug), "next hop 172.20.10.128 on flannel.1", "web no_answer"},
		{
			"silent link", "a1", db, on("outside", "ip link set veth-node-a nomaster"), on("outside", "ip link set veth-node-a master eth0"),
			"nothing answers on the link eth0", "db no_answer",
		},
	}, []row{
		{
			"DROP", "a1", web, here("iptables -t mangle -I FORWARD -p tcp --dport 8080 -j DROP"),
			here("iptables -t mangle -D FORWARD -p tcp --dport 8080 -j DROP"), "--dport 8080 -j DROP", "web no_answer",
		},
		{
			"DROP of outsiders in IPv6", "outside", webPort6, here("ip6tables -t mangle -I FORWARD -i eth0 -p tcp -j DROP"),
			here("ip6tables -t mangle -D FORWARD -i eth0 -p tcp -j DROP"), "-i eth0 -p tcp -j DROP", "web no_answer",
		},
		{
			"NOTRACK", "a1", web, here("iptables -t raw -I PREROUTING -p tcp --dport 80 -j NOTRACK"),
			here("iptables -t raw -D PREROUTING -p tcp --dport 80 -j NOTRACK"), "(?i)notrack", "web no_answer",
		},
		{"FORWARD DROP in the other variant", "a1", web, here("OTHER -P FORWARD DROP"), here("OTHER -P FORWARD ACCEPT"), "FORWARD", "web no_answer"},
		{
			"masquerading lost", "a1", db, here("nft flush ruleset; iptables -t nat -F POSTROUTING"),
			here("iptables -t nat -A POSTROUTING -s 172.20.0.0/16 ! -d 172.20.0.0/16 -j MASQUERADE"), "masquerad", "db no_answer",
		},
	})
}

func TestOutagesElsewhereLeaveTheNodeOK(t *testing.T) {
	policy := func(chain string) (cause, fix step) {
		return here("iptables -t mangle -N " + chain + "; iptables -t mangle -A " + chain + " -p tcp --dport 8080 -j DROP; iptables -t mangle -A FORWARD -j " + chain),
			here("iptables -t mangle -F " + chain)
	}
	calico, noCalico := policy("cali-fw-cali0123")
	kubeRouter, noKubeRouter := policy("KUBE-POD-FW-ABCDEF")
	runAll(t, []row{
		{"wrong target_port", "a1", web, targetPort("8081"), targetPort("8080"), "", "web only_refusals"},
		{"application hangs", "a1", web, silence("b1", "b2"), revive("b1", "b2"), "", "web no_answer"},
		{"local pod gone", "a1", local, on("a2", "ip link set eth0 down"), on("a2", "ip link set eth0 up; ip route add default via 172.20.10.65"), "", "local no_answer"},
		{"machine on the LAN dead", "a1", db, on("master", unplug), on("master", plug), "", "db no_answer"},
		{"dead node routed round", "a1", spread, on("node-b", unplug), on("node-b", plug), "", ""},
		{"policy on the far node", "a1", web, on("node-b", "iptables -I FORWARD -j DROP"), on("node-b", "iptables -F FORWARD"), "", "web no_answer"},
		{
			"one client banned, another served", "outside", webPort, func(s *scene) {
				s.dial("a1", web)
				here("iptables -t mangle -I FORWARD -s 10.62.66.1 -j DROP")(s)
			}, here("iptables -t mangle -D FORWARD -s 10.62.66.1 -j DROP"), "", "",
		},
	}, []row{
		{"Calico", "a1", web, calico, noCalico, "", "web no_answer"},
		{"kube-router", "a1", web, kubeRouter, noKubeRouter, "", "web no_answer"},
		{
			"kube-network-policies", "a1", web, here(`nft 'add table inet kube-network-policies
				add chain inet kube-network-policies postrouting { type filter hook postrouting priority 95; }
				add rule inet kube-network-policies postrouting tcp dport 8080 drop'`),
			here("nft delete table inet kube-network-policies"), "", "web no_answer",
		},
	})
}

func TestAnOutageReachesTheAlertUntilNobodyAsks(t *testing.T) {
	t.Parallel()
	l := labtest.New(t, lab.Options{Backend: lab.NFT})
	labtest.Check(t, l.NodeA.WriteSource("served.toml", strings.Replace(served, "8080", "8081", 1)))
	labtest.Start(t, l.NodeA)
	client := http.Client{Transport: &http.Transport{DialContext: l.NodeA.DialContext, DisableKeepAlives: true}}
	await := func(want bool) {
		labtest.Eventually(t, func() error {
			time.Sleep(400 * time.Millisecond)
			response, err := client.Get("http://127.0.0.1:10249/metrics")
			labtest.Check(t, err)
			defer response.Body.Close()
			text, err := io.ReadAll(response.Body)
			if strings.Contains(string(text), `stillproxy_service_unavailable{reason="only_refusals",service="default/web"} 1`) != want {
				return fmt.Errorf("the series should be there: %t", want)
			}
			return err
		})
	}
	stream := l.A1.StartTraffic(lab.TCP(web), 100*time.Millisecond)
	await(true)
	stream.Stop()
	await(false)
}

func routeDirectly(s *scene) {
	here("ip route add 172.20.10.128/26 via 10.62.66.224; ip route add 172.20.10.192/26 via 10.62.66.254")(s)
	on("node-b", "ip route replace 172.20.10.64/26 via 10.62.66.223")(s)
}

func targetPort(port string) step {
	return func(s *scene) {
		labtest.Check(s.t, s.NodeA.WriteSource("served.toml", strings.Replace(served, "8080", port, 1)))
		labtest.Stillproxy(s.t, s.NodeA, "reload")
	}
}

func silence(hosts ...string) step {
	return func(s *scene) {
		for _, name := range hosts {
			labtest.Check(s.t, s.Host(name).Echo.Silence())
		}
	}
}

func revive(hosts ...string) step {
	return func(s *scene) {
		for _, name := range hosts {
			labtest.Check(s.t, s.Host(name).Echo.Start())
		}
	}
}

// usePortsUp gives conntrack an open connection to db from each of node-a's ports.
func usePortsUp(s *scene) {
	labtest.Check(s.t, s.NodeA.Do(func() error {
		handle, err := netlink.NewHandle(unix.NETLINK_NETFILTER)
		if err != nil {
			return err
		}
		defer handle.Close()
		node, endpoint := net.IP(s.NodeA.IP.AsSlice()), net.IP(s.Master.IP.AsSlice())
		take := func(port int) error {
			return handle.ConntrackCreate(netlink.ConntrackTable, unix.AF_INET, &netlink.ConntrackFlow{
				FamilyType: unix.AF_INET, TimeOut: 600, ProtoInfo: &netlink.ProtoInfoTCP{State: nl.TCP_CONNTRACK_ESTABLISHED},
				Forward: netlink.IPTuple{Protocol: unix.IPPROTO_TCP, SrcIP: node, SrcPort: uint16(port), DstIP: endpoint, DstPort: 8080},
				Reverse: netlink.IPTuple{Protocol: unix.IPPROTO_TCP, SrcIP: endpoint, SrcPort: 8080, DstIP: node, DstPort: uint16(port)},
			})
		}
		var inUse []int
		for port := 1024; port <= 65535; port++ {
			if take(port) != nil {
				inUse = append(inUse, port)
			}
		}
		// On a busy machine, real connections take so many ports meanwhile that all later ones would find one.
		var dialled netlink.ConntrackFilter
		if err := errors.Join(dialled.AddProtocol(unix.IPPROTO_TCP), dialled.AddPort(netlink.ConntrackOrigDstPort, 30084)); err != nil {
			return err
		}
		_, err = handle.ConntrackDeleteFilters(netlink.ConntrackTable, unix.AF_INET, &dialled)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return err
		}
		for _, port := range inUse {
			_ = take(port) // A real connection may have it again.
		}
		return nil
	}))
}

func forgetConnections(s *scene) {
	labtest.Check(s.t, s.NodeA.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
}
