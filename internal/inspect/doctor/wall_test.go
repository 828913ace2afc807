package doctor

import (
	"net/netip"
	"testing"

	"stillproxy/internal/dataplane/iptables"
)

func TestOnlyCertainStopsAreReported(t *testing.T) {
	p := &packet{
		source: netip.MustParseAddr("172.20.0.2"), in: "cni0", out: "flannel.1", mark: 0x4000,
		dialled: netip.MustParseAddrPort("172.21.0.1:80"), target: netip.MustParseAddrPort("172.20.1.2:8080"),
	}
	for rules, stopped := range map[string]bool{
		"-A FORWARD -j DROP": true,
		"-A FORWARD -i cni+ ! -o cni0 -m state --state NEW -j REJECT":                                    true,
		"-A FORWARD -p tcp -m tcp ! --dport 80 -j DROP":                                                  true,
		"-A FORWARD -m comment --comment \"-j ACCEPT\" -j DROP":                                          true,
		"-A FORWARD -m limit --limit 1/sec -j LOG\n-A FORWARD -j DROP":                                   true,
		"-A FORWARD -j X\n-A FORWARD -j DROP\n-A X -j RETURN\n-A X -j ACCEPT":                            true,
		"-A FORWARD -m mark --mark 0x1 -j X\n-A FORWARD -j DROP\n-A X -j LOG":                            true,
		"-A FORWARD -j STILL-FORWARD\n-A FORWARD -j DROP":                                                false,
		"-A FORWARD -d 172.21.0.1/32 -j DROP":                                                            false,
		"-A FORWARD -p udp -j DROP":                                                                      false,
		"-A FORWARD -p tcp -m tcp --sport 1 -j DROP":                                                     false,
		"-A FORWARD -m conntrack ! --ctstate NEW -j DROP":                                                false,
		"-A FORWARD -m set ! --match-set good src -j DROP":                                               false,
		"-A FORWARD -p tcp -m tcp ! --tcp-flags FIN,SYN,RST,ACK SYN -m conntrack --ctstate NEW -j DROP":  false,
		"-A FORWARD -m set --match-set good src -j ACCEPT\n-A FORWARD -j DROP":                           false,
		"-A FORWARD -j X\n-A X -m mark --mark 0x1/0x1 -j RETURN\n-A X -j DROP":                           false,
		"-A FORWARD -m physdev --physdev-is-bridged -j X\n-A X -j DROP":                                  false,
		"-A FORWARD -g X\n-A FORWARD -j DROP\n-A X -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT": false,
	} {
		dump, err := iptables.ParseDump([]byte("*filter\n:FORWARD ACCEPT [0:0]\n:X - [0:0]\n" + rules + "\nCOMMIT\n"))
		if err != nil {
			t.Fatal(err)
		}
		if result, _ := new(walker).walk(iptablesWalls(dump, true)[0], "FORWARD", view{p, true}); (result == block) != stopped {
			t.Errorf("stopped should be %t by:\n%s", stopped, rules)
		}
	}
}

func TestRuleThatMayLeaveAChainHidesNoLaterAccept(t *testing.T) {
	const unsure = "-m set --match-set some dst "
	p := &packet{dialled: netip.MustParseAddrPort("172.21.0.1:80"), target: netip.MustParseAddrPort("172.20.1.2:8080")}
	for _, c := range []struct {
		table, rules string
		want         action
	}{
		{"filter", "-A OUTPUT " + unsure + "-j RETURN\n-A OUTPUT -j ACCEPT", accept},
		{"filter", "-A OUTPUT -j X\n-A OUTPUT -j DROP\n-A X " + unsure + "-j RETURN\n-A X -j ACCEPT", accept},
		{"filter", "-A OUTPUT -j X\n-A OUTPUT -j DROP\n-A X " + unsure + "-g Y\n-A X -j ACCEPT\n-A Y -j DROP", accept},
		{"filter", "-A OUTPUT -j X\n-A OUTPUT -j DROP\n-A X " + unsure + "-g Y\n-A X -j ACCEPT", accept},
		{"filter", "-A OUTPUT -j X\n-A OUTPUT -j DROP\n-A X " + unsure + "-j RETURN\n-A X -j REJECT", block},
		{"filter", "-A OUTPUT " + unsure + "-g Y\n-A OUTPUT -j X\n-A X -j DROP", leave},
		{"nat", "-A OUTPUT -j X\n-A OUTPUT -j STILL-SERVICES\n-A X " + unsure + "-j RETURN\n-A X -p tcp -j REDIRECT --to-ports 3128", accept},
	} {
		dump, err := iptables.ParseDump([]byte("*" + c.table + "\n:OUTPUT ACCEPT [0:0]\n:X - [0:0]\n:Y - [0:0]\n" + c.rules + "\nCOMMIT\n"))
		if err != nil {
			t.Fatal(err)
		}
		wall := iptablesWalls(dump, true)[0]
		if got, _ := new(walker).walk(wall, "OUTPUT", view{p, wall.translated}); got != c.want {
			t.Errorf("action %d, want %d, from:\n%s", got, c.want, c.rules)
		}
	}
}
