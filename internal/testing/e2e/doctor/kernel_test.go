package doctor

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// A fault is a script that breaks node-a. OTHER stands for the other back end's iptables.
type fault struct {
	name, script, check, cause string
	// from, if set, names a host whose flow fails until the fix.
	from string
	flow lab.Flow
}

// fixEach uses one lab, as every fix leaves it sound.
func fixEach(t *testing.T, faults []fault) { fixEachOn(t, labtest.EachBackend, faults) }

func fixEachOn(t *testing.T, each func(*testing.T, func(*testing.T, lab.Backend)), faults []fault) {
	t.Parallel()
	labtest.NeedTools(t, "nft", "bridge", "sysctl")
	each(t, func(t *testing.T, backend lab.Backend) {
		l := served(t, backend)
		other := map[lab.Backend]string{lab.Legacy: "iptables-nft", lab.NFT: "iptables-legacy", lab.Native: "iptables-legacy"}[backend]
		for _, f := range faults {
			passed := t.Run(f.name, func(t *testing.T) {
				labtest.Shell(t, l.NodeA, strings.ReplaceAll(f.script, "OTHER", other))
				if f.from != "" {
					expectBroken(t, l.Host(f.from), f.flow)
				}
				expectFix(t, l.NodeA, f.check, f.cause)
				if f.from != "" {
					expectAnswer(t, l.Host(f.from), f.flow)
				}
			})
			if !passed {
				return
			}
		}
	})
}

func TestFixesOfLinksAndRoutes(t *testing.T) {
	fixEach(t, []fault{
		{"forwarding", "sysctl -w net.ipv4.ip_forward=0", "forwarding", "ip_forward is 0", "a1", web},
		{"forwarding on the bridge", "sysctl -w net.ipv4.conf.docker0.forwarding=0", "forwarding", "off on docker0", "a1", web},
		{"bridge netfilter", "ip link set docker0 type bridge nf_call_iptables 0", "bridge-netfilter", "nf_call_iptables is off", "a1", near},
		{"hairpin", "bridge link set dev veth-a2 hairpin off", "hairpin", "veth-a2", "a2", near},
		{"hairpin on every port", "for p in a1 a2; do bridge link set dev veth-$p hairpin off; done", "hairpin", "veth-a1, veth-a2", "a2", near},
		{name: "MTU", script: "ip link set docker0 mtu 1500", check: "mtu", cause: "MTU 1500, above the 1450 of flannel.1"},
		{name: "route deleted", script: "ip route del 172.21.0.0/16", check: "service-route", cause: "172.21.0.0/16 dev docker0 is missing"},
		{"narrower route", "ip route add unreachable 172.21.1.0/24", "service-route", "172.21.1.0/24 wins", "node-a", web},
		{name: "same route elsewhere", script: "ip route replace 172.21.0.0/16 via 10.62.66.1", check: "service-route", cause: "leads to eth0, not docker0"},
		{"routing rule", "ip rule add to 172.21.1.1 prohibit pref 100", "service-route", "a routing rule wins", "node-a", web},
	})
}

func TestFixesOfRules(t *testing.T) {
	fixEach(t, []fault{
		{"reject of all", "iptables -I FORWARD -j REJECT", "firewall", "iptables filter FORWARD stops", "a1", web},
		{"drop in a chain", "iptables -N DOCKER-USER; iptables -I FORWARD 2 -j DOCKER-USER; iptables -A DOCKER-USER -d 172.20.10.128/26 -p tcp -m multiport --dports 22,8000:8100 -j DROP",
			"firewall", "DOCKER-USER stops traffic from pods on docker0 to default/web", "a1", web},
		{"drop on the way out", "iptables -I OUTPUT -p tcp --dport 8080 -j REJECT", "firewall", "OUTPUT stops traffic from this host", "node-a", web},
		{"drop before conntrack", "iptables -t raw -A PREROUTING -p tcp --dport 30080 -j DROP", "firewall", "raw PREROUTING stops traffic from outside", "outside", lab.TCP("10.62.66.223:30080")},
	})
}

func TestFixesOfIPTablesMode(t *testing.T) {
	fixEachOn(t, labtest.EachVariant, []fault{
		{"flushed", "iptables -t nat -F", "rules", "differ from the files", "a1", web},
		{"edited", "iptables -t nat -F $(iptables-save | sed -n 's/.*172.21.1.1.* -g //p')", "rules", "default/web", "a1", web},
		{"translation ahead", `iptables -t nat -I PREROUTING -d 172.21.1.1 -m comment --comment 'it'"'"'s -j $(old) "x"' -j DNAT --to-destination 172.20.10.99`,
			"firewall", "nat PREROUTING takes", "a1", web},
		{name: "our rules in the other back end", script: "iptables-save -t nat | OTHER-restore", check: "other-backend", cause: "an old set of stillproxy's rules"},
	})
}

func TestFixesOfNFTablesMode(t *testing.T) {
	const oldRules = "-t nat -N STILL-SERVICES; PROGRAM -t nat -A STILL-SERVICES -j RETURN; PROGRAM -t nat -A OUTPUT -j STILL-SERVICES"
	fixEachOn(t, func(t *testing.T, test func(*testing.T, lab.Backend)) { test(t, lab.Native) }, []fault{
		{"flushed", "nft flush ruleset", "rules", "differ from the files", "a1", web},
		{"dormant", "nft 'add table ip stillproxy { flags dormant; }'", "rules", "differ from the files", "a1", web},
		{"element deleted", "nft delete element ip stillproxy address-slot-0 '{ 172.21.1.1 . tcp . 80 }'", "rules", "default/web", "a1", web},
		{"rule added", "nft insert rule ip stillproxy services meta length 60 drop", "rules", "shared rules", "a1", web},
		{name: "rules of iptables mode", script: strings.ReplaceAll("PROGRAM "+oldRules, "PROGRAM", "iptables"), check: "rules", cause: "shared rules"},
		{name: "the same in the other back end", script: strings.ReplaceAll("PROGRAM "+oldRules, "PROGRAM", "OTHER"), check: "other-backend", cause: "an old set of stillproxy's rules"},
	})
}

func TestFixesOfOtherFirewalls(t *testing.T) {
	fixEach(t, []fault{
		{"policy in the other back end", "OTHER -P FORWARD DROP", "other-backend", "its policy is to drop", "a1", web},
		{name: "kube-proxy in the other back end", check: "other-backend", cause: "kube-proxy's rules are hooked",
			script: "OTHER -t nat -N KUBE-SERVICES; OTHER -t nat -A OUTPUT -m comment --comment 'kubernetes service portals' -j KUBE-SERVICES"},
		{"nftables policy", `nft 'add table inet guard; add chain inet guard forward { type filter hook forward priority 10; policy drop; }
			add rule inet guard forward ct state vmap { established : accept, invalid : drop }'`, "nftables", "inet guard forward stops", "a1", web},
		{"nftables rule", `nft 'add table ip site; add chain ip site out { type filter hook output priority 0; }; add chain ip site deny
			add rule ip site out ip daddr { 172.20.10.128/26, 10.9.0.1-10.9.0.5 } jump deny; add rule ip site deny tcp dport != 22 counter reject'`,
			"nftables", "ip site deny stops traffic from this host to default/web", "node-a", web},
		{name: "kube-proxy's nftables mode", check: "nftables", cause: "kube-proxy's nftables table",
			script: "nft 'add table ip kube-proxy; add chain ip kube-proxy filter-input { type filter hook input priority -110; }'"},
	})
}

func TestFirewalldIsToldWhatToLetIn(t *testing.T) {
	labtest.NeedTools(t, "nft")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := served(t, backend)
		labtest.Check(t, l.NodeA.Feed(`table inet firewalld {
			chain filter_FORWARD_ZONES { goto filter_FWD_public; }
			chain filter_FWD_public { reject with icmpx admin-prohibited; }
			chain filter_INPUT {
				type filter hook input priority filter + 10; policy accept;
				ct state { established, related } accept
				iifname "lo" accept
				udp dport 8472 accept
				reject with icmpx admin-prohibited
			}
			chain filter_FORWARD {
				type filter hook forward priority filter + 10; policy accept;
				ct state established,related accept
				ct status dnat accept
				iifname "lo" accept
				jump filter_FORWARD_ZONES
				reject with icmpx admin-prohibited
			}
		}`, "nft", "-f", "-"))
		standIn(t, l.NodeA, "firewall-cmd", `case "$*" in
			"--permanent --zone=trusted --add-source="*) nft insert rule inet firewalld filter_FORWARD_ZONES ip saddr "${3#*=}" accept ;;
			"--permanent --add-port="*/tcp) port=${2#*=}; nft insert rule inet firewalld filter_INPUT tcp dport "${port%/tcp}" accept ;;
			*) [ "$*" = --reload ] ;;
			esac`)
		neighbour := lab.TCP("172.20.10.67:8080")
		expectAnswer(t, l.A1, web)
		expectBroken(t, l.A1, neighbour)
		expectFix(t, l.NodeA, "nftables", "stops traffic between pods on docker0")
		expectAnswer(t, l.A1, neighbour)

		extra(t, l.NodeA, "ports = 8080\nload_balancer_ips = \"192.0.2.1\"\nexternal_traffic_policy = \"Local\"\nhealth_check_node_port = 32000")
		labtest.Check(t, l.NodeA.Echo.Serve(32000))
		probe := lab.TCP("10.62.66.223:32000")
		expectBroken(t, l.Outside, probe)
		expectFix(t, l.NodeA, "nftables", "stops health checks of default/extra on port 32000")
		expectAnswer(t, l.Outside, probe)
	})
}

func TestKubeProxysTableIsOneFinding(t *testing.T) {
	labtest.NeedTools(t, "nft")
	withLab(t, func(t *testing.T, _ *lab.Lab, h *lab.Host) {
		labtest.Check(t, h.WriteSettings(lab.Ranges))
		labtest.Stillproxy(t, h, "apply")
		labtest.Shell(t, h, `for f in ip ip6; do nft "add table $f kube-proxy; add chain $f kube-proxy nat-output { type nat hook output priority -100; }"; done`)
		if f := expectFinding(t, h, "nftables", "(ip kube-proxy, ip6 kube-proxy)"); len(f) != 1 || !strings.Contains(f[0].Fix, "cleanup --kube-proxy") {
			t.Errorf("the findings are %+v", f)
		}
	})
}

func TestKubeProxyLeftoversAreRemoved(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		rules, err := os.ReadFile(fixtures.Path("shop/kube-proxy.node-a.rules"))
		// The counters of nfacct would have to be made first.
		rules = regexp.MustCompile(`-m nfacct --nfacct-name +\S+ `).ReplaceAll(rules, nil)
		labtest.Check(t, err, l.NodeA.Feed(string(rules), "iptables-restore"), l.NodeA.WriteSettings(""))
		expectNote(t, expectSound(t, l.NodeA), "leave that until stillproxy has the services")

		labtest.Check(t, l.NodeA.WriteSettings(ranges4), l.NodeA.WriteSource("shop.toml", shop))
		labtest.Start(t, l.NodeA)
		expectFix(t, l.NodeA, "kube-proxy", "still hooked in")
		expectAnswer(t, l.A1, web)
	})
}
