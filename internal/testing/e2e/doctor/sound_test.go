package doctor

import (
	"strings"
	"testing"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const flannelRules = `-A FORWARD -s 172.20.0.0/16 -j ACCEPT
-A FORWARD -d 172.20.0.0/16 -j ACCEPT
`

const centOSRules = `*filter
-A INPUT -m state --state RELATED,ESTABLISHED -j ACCEPT
-A INPUT -p icmp -j ACCEPT
-A INPUT -i lo -j ACCEPT
-A INPUT -p tcp -m state --state NEW -m tcp --dport 22 -j ACCEPT
-A INPUT -j REJECT --reject-with icmp-host-prohibited
` + flannelRules + `-A FORWARD -j REJECT --reject-with icmp-host-prohibited
COMMIT
`

const dockerRules = `*filter
:FORWARD DROP [0:0]
:DOCKER - [0:0]
:DOCKER-USER - [0:0]
:DOCKER-ISOLATION-STAGE-1 - [0:0]
:DOCKER-ISOLATION-STAGE-2 - [0:0]
-A FORWARD -j DOCKER-USER
-A FORWARD -j DOCKER-ISOLATION-STAGE-1
-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -o docker0 -j DOCKER
` + flannelRules + `-A DOCKER-ISOLATION-STAGE-1 -i docker0 ! -o docker0 -j DOCKER-ISOLATION-STAGE-2
-A DOCKER-ISOLATION-STAGE-2 -o docker0 -j DROP
-A DOCKER-USER -s 198.51.100.0/24 -j DROP
-A DOCKER-USER -d 172.20.10.67/32 -p tcp -m tcp --dport 22 -j DROP
-A DOCKER-USER -m mark --mark 0x1/0x1 -j DROP
-A DOCKER-USER -j RETURN
COMMIT
*nat
:DOCKER - [0:0]
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A DOCKER -i docker0 -j RETURN
-A DOCKER ! -i docker0 -p tcp -m tcp --dport 8000 -j DNAT --to-destination 172.20.10.66:80
COMMIT
`

// clusterRules are what an administrator opens for other nodes.
const clusterRules = `*filter
-I INPUT -p udp --dport 8472 -j ACCEPT
-I INPUT -s 10.62.66.0/24 -p tcp -j ACCEPT
COMMIT
`

func TestSoundHostsHaveNoFinding(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		for h, rules := range map[*lab.Host]string{l.NodeA: dockerRules, l.NodeB: centOSRules, l.Master: centOSRules} {
			labtest.Check(t, h.CopySource(fixtures.Path("shop/snapshot.db")), h.Feed(rules, "iptables-restore"))
			labtest.Check(t, h.Feed(clusterRules, "iptables-restore", "--noflush"), l.WriteFlannelEnv(h))
			daemon := labtest.Start(t, h)
			expectSound(t, h)
			if h == l.NodeA {
				labtest.Check(t, daemon.Stop(), h.Feed("*nat\n-I PREROUTING -m addrtype --dst-type LOCAL -j DOCKER\nCOMMIT\n", "iptables-restore", "--noflush"))
				expectNote(t, expectSound(t, h), "the daemon is not running")
			}
		}
	})
}

func TestHostWithOnlyIPv4TakesDualStackServices(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		h := labtest.New(t, lab.Options{Backend: backend}).NodeA
		labtest.Check(t, h.SetSysctls("net.ipv6.conf.all.disable_ipv6=1"), h.CopySource(fixtures.Path("shop/snapshot.db")))
		labtest.Stillproxy(t, h, "apply")
		expectSound(t, h)
	})
}

func TestDoctorLeavesAnIdleHostUntouched(t *testing.T) {
	labtest.NeedTools(t, "nft")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		h := labtest.NewHost(t, backend)
		const state = "cat /proc/net/ip_tables_names /proc/net/ip6_tables_names /proc/sys/net/ipv4/ip_forward; nft list ruleset; ip route"
		before := labtest.Shell(t, h, state)
		labtest.Check(t, h.WriteSettings(""))
		expectNote(t, expectSound(t, h), "nothing to serve")
		labtest.Check(t, h.WriteSettings(lab.Ranges), h.WriteSource("shop.toml", shop))
		result := h.Stillproxy("doctor")
		if result.Code != 1 || !strings.Contains(result.Stdout, "rules: the kernel's rules differ") || strings.Contains(result.Stdout, "\x1b") {
			t.Errorf("exit status %d:\n%s%s", result.Code, result.Stdout, result.Stderr)
		}
		if after := labtest.Shell(t, h, state); after != before {
			t.Errorf("before:\n%s\nafter:\n%s", before, after)
		}
	})
}
