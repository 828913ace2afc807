package explain

import (
	"fmt"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const shop = `[services.nc-service]
cluster_ip = "172.21.145.28"
ports = [{ port = 5000, target_port = 9000 }]
endpoints = ["172.20.10.130"]

[services."shop/web"]
cluster_ip = "172.21.1.1"
ports = [
  { name = "http", port = 80, target_port = 8080, node_port = 30080 },
  { name = "stats", port = 514, target_port = 9001, protocol = "udp" },
]
endpoints = ["172.20.10.66", { address = "172.20.10.130", weight = 3 }, { address = "172.20.10.131", backup = true }]

[services."shop/empty"]
cluster_ip = "172.21.1.3"
ports = [80]

[services."shop/edge"]
cluster_ip = "172.21.1.6"
ports = [{ port = 80, target_port = 8080, node_port = 30082 }]
endpoints = ["172.20.10.130"]
external_traffic_policy = "Local"
allow_from = ["10.62.66.1/32"]

[services."shop/cart"]
cluster_ip = "172.21.1.2"
ports = [8080]
endpoints = ["172.20.10.67", "172.20.10.130"]
session_affinity = "ClientIP"
session_affinity_timeout = "3s"

[services."shop/db"]
cluster_ip = "None"
ports = [5432]
`

func TestExplainGivesItsReasons(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(shop)
		const kernel = "iptables-save | grep -v '^#' | sed 's/ \\[.*//'; ip route; nft -s list ruleset"
		labtest.NeedTools(t, "nft")
		before := c.shell(kernel)
		c.says(0, "explain shop/web", "172.21.1.1:80/tcp from this host", "172.21.1.1:514/udp", "port http", "services.toml:6",
			"source 172.20.10.65, out of docker0", c.inMode("nat OUTPUT > STILL-SERVICES", "ip stillproxy output > services"), c.inMode("STILL-SVC-", "pick/shop/web/tcp/http"),
			"172.20.10.66:8080 25% by docker0", "172.20.10.130:8080 75% by flannel.1 masqueraded to 172.20.10.64",
			"172.20.10.131:8080 (a backup)", "the host itself sends it", "verdict sent to one of 2 endpoints", "!warning", "!\x1b")
		c.says(0, "explain shop/web --udp", "514/udp", "!80/tcp")
		c.says(0, "explain shop/web:http --netns "+c.pid(c.A1), "source 172.20.10.66, out of eth0 via 172.20.10.65, into this host's docker0",
			"(hairpin)", "kept: the client is in a pod range", "!udp")
		c.says(0, "explain 10.62.66.223:30080 --from 10.62.66.1", "shop/web", "external_traffic_policy is Cluster")
		c.says(0, "explain nc-service --from 10.62.66.1", c.inMode("STILL-SVC-362XK5X6TGXLXGID", "pick-address"), "outside the pod ranges")
		c.says(0, "explain shop/empty", "refused: the service has no usable endpoint")
		c.says(0, "explain 172.21.9.9:80", "refused: the rules have no service at this address")
		c.says(0, "explain 10.62.66.223:30082 --from 10.62.66.1", "external_traffic_policy is Local, and no usable", "(on another node)")
		c.says(0, "explain 10.62.66.223:30082 --from 10.62.66.2", "10.62.66.2 is not in the service's allow_from", "!warning")
		c.says(0, "explain 10.62.66.223:31000", "refused: nothing on this host listens")
		c.says(0, "explain 127.0.0.1:30080", "node ports do not answer at loopback")
		c.says(0, "explain 10.62.66.224:30080", "leaves by eth0 untranslated: this host has no service there")
		c.says(0, "explain nc-service --from 172.20.10.130", "172.20.10.130 is a pod of another node")
		c.says(0, "explain 10.62.66.223:30080 --from 172.20.10.131", "!another node")
		c.says(0, "explain nc-service --netns "+c.pid(c.B1), "not one end of a veth pair with this host")
		if after := c.shell(kernel); after != before {
			t.Errorf("explain changed the kernel from\n%s\nto\n%s", before, after)
		}

		c.says(1, "explain shop/db", "headless")
		c.says(1, "explain web", "did you mean shop/web?")
		c.says(1, "explain shop/web:81", "it has 172.21.1.1:80/tcp")
		c.says(1, "explain shop/web --netns 99999999", "no process")
		for _, wrong := range []string{"", "172.21.1.1", "172.21.1.1:0", "172.21.1.1:80 --from fd00::1", "shop/web --from a1", "shop/web --from 127.0.0.1", "shop/web --netns 0", "shop/web --from 172.20.10.66 --probe"} {
			c.says(2, "explain "+wrong)
		}
		c.says(2, "explain [fe80::1%\x1bc]:80", "!\x1b")

		c.shell(c.inMode("iptables -t nat -I STILL-SVC-362XK5X6TGXLXGID -j STILL-DROP", "nft insert rule ip stillproxy pick-address drop"))
		c.says(0, "explain nc-service", "dropped (a time-out) by the rule "+c.inMode("-t nat -A STILL-SVC-362XK5X6TGXLXGID -j STILL-DROP", "drop (handle"))
		c.apply(shop)

		c.write(strings.Replace(shop, `["172.20.10.130"]`, `["172.20.10.131"]`, 1))
		c.says(0, "explain nc-service", "sent to 172.20.10.130:9000", "the rules and the files differ", "172.20.10.131:9000 (not in the rules)")
		c.write(shop + "[broken")
		c.says(0, "explain shop/web", "the files have 1 problem", "172.20.10.130:8080 75%", "514/udp")
		labtest.Check(t, c.NodeA.ReplaceTool("iptables-save", "exit 1"))
		c.says(1, "explain shop/web", "iptables-save failed", "!neither")
	})
}

func TestExplainKnowsWhenAffinityEnds(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(shop)
		cart := lab.TCP("172.21.1.2:8080")
		labtest.Eventually(t, func() error {
			first := c.A1.Ask(cart)
			if paths := c.explain(c.NodeA, c.A1, cart, false).Paths; len(paths) != 1 || c.nameOf(paths[0].Endpoint.Addr()) != first.Backend {
				return fmt.Errorf("the client met %s, and explain says %+v", first, paths)
			}
			return nil
		})
		labtest.Eventually(t, func() error {
			if paths := c.explain(c.NodeA, c.A1, cart, false).Paths; len(paths) != 2 {
				return fmt.Errorf("the client is still bound: %+v", paths)
			}
			return nil
		})
	})
}

func TestExplainNamesOtherProgramsRules(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(shop)
		for _, rule := range []struct {
			text string
			says []string
		}{
			{"OUTPUT -t nat -p tcp -j DNAT --to-destination 172.20.10.67:8080", []string{
				c.inMode("takes the packet first: -t nat -A OUTPUT", "!warning"), c.inMode("sent to 172.20.10.67:8080", "sent to 172.20.10.130:9000"),
			}},
			{"OUTPUT -t nat -d 172.21.0.0/16 -j ACCEPT", []string{c.inMode("takes the packet first", "!warning"), c.inMode("not served", "sent to 172.20.10.130:9000")}},
			{"OUTPUT -t raw -p tcp -j CT --notrack", []string{"keeps it from being translated", "not served"}},
			{"OUTPUT -d 172.20.10.130 -j DROP", []string{"dropped (a time-out) by another program's rule -t filter -A OUTPUT -d 172.20.10.130/32 -j DROP"}},
			{"OUTPUT -m owner --uid-owner 7 -j DROP", []string{"cannot be judged: -t filter -A OUTPUT -m owner", "verdict cannot be judged"}},
			{"OUTPUT -m owner --uid-owner 7 -j ACCEPT", []string{"!cannot be judged"}},
			{"OUTPUT -p udp -m owner --uid-owner 7 -j DROP", []string{"!cannot be judged"}},
		} {
			c.shell("iptables -I " + rule.text)
			c.says(0, "explain nc-service", rule.says...)
			c.shell("iptables -D " + rule.text)
		}
		other := lab.Legacy
		if c.NodeA.Backend == lab.Legacy {
			other = lab.NFT
		}
		program, err := other.Program()
		labtest.Check(t, err, c.NodeA.Run(program, "iptables", "-t", "mangle", "-A", "OUTPUT", "-p", "tcp", "-j", "DROP"))
		c.says(0, "explain nc-service", "does not show cannot be judged", "table mangle")
	})
}

func TestExplainFindsTheOverlayTrap(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.write(shop)
		c.comesToSay(1, "explain nc-service --probe --timeout 1s", "not served", "no rule serves it here", "172.20.10.130:9000 directly: ok", "the service fails")

		// The rules of a proxy that does not masquerade, on a host that knows no ranges.
		labtest.Check(t, c.NodeA.RemoveSource("services.toml"), c.NodeA.WriteSettings(""))
		c.shell(`iptables -t nat -N KUBE-SERVICES
			iptables -t nat -A OUTPUT -j KUBE-SERVICES
			iptables -t nat -A KUBE-SERVICES -d 172.21.145.28 -p tcp --dport 5000 -j DNAT --to-destination 172.20.10.130:9000`)
		c.comesToSay(1, "explain 172.21.145.28:5000 --probe --timeout 1s", "source 10.62.66.223", "by flannel.1 source kept", "--masquerade-all",
			"likely to time out", "rp_filter", "172.21.145.28:5000: 1 timeout", "the path fails")

		c.shell("iptables -t nat -A POSTROUTING -o flannel.1 -j MASQUERADE")
		c.says(0, "explain 172.21.145.28:5000 --probe --timeout 20s", "!rp_filter", "the service and every endpoint answer")
	})
}

func TestExplainFindsFaultsOfTheHost(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const self = "[services.self]\ncluster_ip = \"172.21.1.9\"\nports = [8080]\nendpoints = [\"172.20.10.66\"]\n"
		for _, fault := range []struct {
			script string
			client *lab.Host
			to     string
			says   string
		}{
			{"ip link set veth-a1 type bridge_slave hairpin off", c.A1, "172.21.1.9:8080", "not in hairpin mode"},
			{"echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables; ip link set docker0 type bridge nf_call_iptables 0", c.A2, "172.21.1.9:8080", "nf_call_iptables"},
			{"echo 0 >/proc/sys/net/ipv4/ip_forward", c.A1, "172.21.145.28:5000", "net.ipv4.ip_forward=1"},
			{"iptables -I FORWARD -p tcp --dport 9000 -j REJECT --reject-with tcp-reset", c.A1, "172.21.145.28:5000", "the client ignores it"},
			{"iptables -F FORWARD; iptables -P FORWARD DROP", c.A1, "172.21.145.28:5000", "the policy of filter FORWARD is DROP"},
		} {
			c.apply(shop + self)
			labtest.Expect(t, c.A2, lab.TCP("172.21.1.9:8080"), "a1")
			c.shell(fault.script)
			c.comesToSay(1, "explain "+fault.to+" --probe --timeout 700ms --netns "+c.pid(fault.client), fault.says, fault.to+": 1 timeout")
		}
	})
}

func TestProbeSaysWhichPartFails(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(shop)
		const patient = " --probe --timeout 20s"
		fromPod := patient + " --netns " + c.pid(c.A2)
		c.says(0, "explain shop/web"+fromPod, "172.21.1.1:80: 16 ok", "172.21.1.1:514: 16 ok", "the service and every endpoint answer")
		c.says(1, "explain shop/empty"+patient, "1 refused", "the service fails")

		c.shell("iptables -P FORWARD DROP")
		if c.NodeA.Backend == lab.Native {
			c.says(0, "explain nc-service --from 172.20.10.67", "lacks stillproxy's accepts")
			c.apply(shop)
		}
		c.says(0, "explain nc-service"+fromPod, "blocked by this host's rules", "the service answers")

		c.B1.Echo.Stop()
		c.says(1, "explain shop/web:http"+patient, "the endpoint 172.20.10.130:8080 (refused) fails", "172.20.10.66:8080 directly: ok")
		c.says(1, "explain shop/web:http --json"+patient, `"fault": "endpoint"`)

		labtest.Check(t, c.B1.Echo.Start(), c.B1.Echo.Silence(), c.A1.Echo.Silence())
		c.comesToSay(0, "explain shop/web --udp --probe --timeout 500ms", "UDP silence proves nothing")
		c.comesToSay(1, "explain shop/web:80 --probe --timeout 500ms", "2 of 2 endpoints asked directly fail")
	})
}

func TestProbeAsksEveryEndpointOfABoundClient(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(strings.Replace(shop, `"3s"`, `"1h"`, 1))
		other := c.A2
		if c.A1.Ask(lab.TCP("172.21.1.2:8080")).Backend == other.Name {
			other = c.B1
		}
		other.Echo.Stop()
		c.says(1, "explain shop/cart --probe --timeout 20s --netns "+c.pid(c.A1), "session affinity binds", "the endpoint "+other.IP.String()+":8080 (refused) fails")
	})
}

// The kernel fails the send itself, whichever way a rule stops the datagram.
func TestProbeTellsHowTheHostStopsItsOwnDatagram(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply("[services.empty]\ncluster_ip = \"172.21.1.3\"\nports = [\"53/udp\"]")
		c.says(1, "explain empty --probe --timeout 20s", "1 refused", "the service fails")
		// nftables mode refuses before the filter table.
		c.shell("iptables -t " + c.inMode("filter", "mangle") + " -I OUTPUT -p udp -j DROP")
		c.comesToSay(1, "explain empty --probe --timeout 300ms", "1 timeout", "the service fails")
	})
}

func TestProbeBlamesNoEndpointForItsNodesFirewall(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(shop + "[services.far]\ncluster_ip = \"172.21.1.8\"\nports = [\"9001/udp\"]\nendpoints = [\"172.20.10.130\"]")
		labtest.Check(t, c.NodeB.LiftICMPLimits(), c.B1.LiftICMPLimits())
		for _, target := range []string{"DROP", "REJECT"} {
			labtest.Shell(t, c.NodeB, "iptables -I FORWARD -d 172.20.10.130 -j "+target)
			c.comesToSay(1, "explain nc-service --probe --json --timeout 300ms", `"fault": "path"`, "nothing shows that the packet got there")
		}
		c.says(1, "explain far --probe --json --timeout 20s", `"fault": "path"`)

		labtest.Shell(t, c.NodeB, "iptables -F FORWARD")
		c.B1.Echo.Stop()
		c.says(1, "explain far --probe --json --timeout 20s", `"fault": "endpoint"`)
	})
}

func TestExplainFollowsTheReply(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(shop)
		c.shell("iptables -I INPUT -i flannel.1 -p tcp --sport 9000 -j DROP")
		c.comesToSay(1, "explain nc-service --probe --timeout 300ms", "the reply is stopped by -t filter -A INPUT -i flannel.1", "1 timeout")
	})
}

func TestProbeAsksTheKernelWhatDropped(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		labtest.NeedTools(t, "nft")
		c.apply(shop)
		c.shell(`nft 'add table inet guard; add chain inet guard out { type filter hook output priority 0; }
			add rule inet guard out ct status dnat tcp dport 9000 drop'`)
		c.comesToSay(1, "explain nc-service --probe --timeout 300ms", "verdict the path fails on this host: the request was dropped by nftables table inet guard, chain out")

		c.shell("nft 'flush chain inet guard out; add rule inet guard out ct status dnat ct state established tcp dport 9000 drop'")
		c.comesToSay(0, "explain nc-service --probe --timeout 300ms", "but then the request was dropped by nftables table inet guard")
	})
}
