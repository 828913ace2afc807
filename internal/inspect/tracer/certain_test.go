package tracer

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/route"
	"stillproxy/services"
)

const (
	chains    = ":X - [0:0]\n:Y - [0:0]\n"
	translate = "-A STILL-ADDRESSES -p tcp -j DNAT --to-destination 172.20.1.2:8080\n"
	unsure    = "-m set --match-set some dst "
)

// isStopped sends a packet to a service: from a pod if it has a link, else from the host.
func isStopped(t *testing.T, link, nat, filter string) bool {
	t.Helper()
	dump, err := iptables.ParseDump([]byte("*nat\n:PREROUTING ACCEPT\n:OUTPUT ACCEPT\n:STILL-ADDRESSES -\n" + chains + nat +
		"\n-A PREROUTING -j STILL-ADDRESSES\n-A OUTPUT -j STILL-ADDRESSES\n" + translate + "COMMIT\n" +
		"*filter\n:FORWARD ACCEPT\n:OUTPUT ACCEPT\n:STILL-FORWARD -\n" + chains + filter + "\n-A STILL-FORWARD -j ACCEPT\nCOMMIT\n"))
	if err != nil {
		t.Fatal(err)
	}
	source, endpoint := netip.MustParseAddr("172.20.0.2"), netip.MustParseAddr("172.20.1.2")
	h, set := NewHost(&dataplane.Host{Net: &route.Host{}}), &Ruleset{}
	h.hops[route.Query{To: endpoint}] = route.Hop{Route: route.Route{Device: "flannel.1"}}
	for _, port := range []uint16{8080, 3128} {
		h.hops[route.Query{To: endpoint, From: source, In: link, Protocol: unix.IPPROTO_TCP, ToPort: port}] = route.Hop{Route: route.Route{Device: "flannel.1", Table: unix.RT_TABLE_MAIN}}
	}
	h.SetPodRanges([]netip.Prefix{netip.MustParsePrefix("172.20.0.0/16")})
	h.isOff = func(string) bool { return false }
	set.attachIPTables(dump, "iptables", false)
	w := &Walk{Client: &Client{Source: source, Link: link}, Target: Target{netip.MustParseAddrPort("172.21.0.1:80"), services.TCP}, OneWay: true}
	p := w.Follow(h, set)[0]
	return (p.EndedBy != nil || p.TakenBy() != nil) && p.Certain()
}

func TestOnlyCertainStopsAreReported(t *testing.T) {
	for rules, stopped := range map[string]bool{
		"-A FORWARD -j DROP": true,
		"-A FORWARD -i cni+ ! -o cni0 -m state --state NEW -j REJECT":                                    true,
		"-A FORWARD -p tcp -m tcp ! --dport 80 -j DROP":                                                  true,
		"-A FORWARD -m comment --comment \"-j ACCEPT\" -j DROP":                                          true,
		"-A FORWARD -m limit --limit 1/sec -j LOG\n-A FORWARD -j DROP":                                   true,
		"-A FORWARD -j X\n-A FORWARD -j DROP\n-A X -j RETURN\n-A X -j ACCEPT":                            true,
		"-A FORWARD -m mark --mark 0x1 -j X\n-A FORWARD -j DROP\n-A X -j LOG":                            true,
		"-A FORWARD -j X\n-A X -m mark --mark 0x1/0x1 -j RETURN\n-A X -j DROP":                           true,
		"-A FORWARD -j STILL-FORWARD\n-A FORWARD -j DROP":                                                false,
		"-A FORWARD -d 172.21.0.1/32 -j DROP":                                                            false,
		"-A FORWARD -p udp -j DROP":                                                                      false,
		"-A FORWARD -p tcp -m tcp --sport 1 -j DROP":                                                     false,
		"-A FORWARD -m conntrack ! --ctstate NEW -j DROP":                                                false,
		"-A FORWARD -m set ! --match-set good src -j DROP":                                               false,
		"-A FORWARD -p tcp -m tcp ! --tcp-flags FIN,SYN,RST,ACK SYN -m conntrack --ctstate NEW -j DROP":  false,
		"-A FORWARD -m set --match-set good src -j ACCEPT\n-A FORWARD -j DROP":                           false,
		"-A FORWARD -j X\n-A X -m set --match-set good src -j RETURN\n-A X -j DROP":                      false,
		"-A FORWARD -m physdev --physdev-is-bridged -j X\n-A X -j DROP":                                  false,
		"-A FORWARD -g X\n-A FORWARD -j DROP\n-A X -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT": false,
	} {
		if isStopped(t, "cni0", "", rules) != stopped {
			t.Errorf("stopped should be %t by:\n%s", stopped, rules)
		}
	}
}

func TestRuleThatMayLeaveAChainHidesNoLaterAccept(t *testing.T) {
	for _, c := range []struct {
		nat, filter string
		stopped     bool
	}{
		{"", "-A OUTPUT " + unsure + "-j RETURN\n-A OUTPUT -j ACCEPT", false},
		{"", "-A OUTPUT -j X\n-A OUTPUT -j DROP\n-A X " + unsure + "-j RETURN\n-A X -j ACCEPT", false},
		{"", "-A OUTPUT -j X\n-A OUTPUT -j DROP\n-A X " + unsure + "-g Y\n-A X -j ACCEPT\n-A Y -j DROP", false},
		{"", "-A OUTPUT -j X\n-A OUTPUT -j DROP\n-A X " + unsure + "-g Y\n-A X -j ACCEPT", false},
		{"", "-A OUTPUT -j X\n-A OUTPUT -j DROP\n-A X " + unsure + "-j RETURN\n-A X -j REJECT", true},
		{"", "-A OUTPUT " + unsure + "-g Y\n-A OUTPUT -j X\n-A X -j DROP", false},
		{"-A OUTPUT -j X\n-A X " + unsure + "-j RETURN\n-A X -p tcp -j DNAT --to-destination 172.20.1.2:3128", "", false},
		{"-A OUTPUT -j X\n-A X -p tcp -j DNAT --to-destination 172.20.1.2:3128", "", true},
	} {
		if isStopped(t, "", c.nat, c.filter) != c.stopped {
			t.Errorf("stopped should be %t by:\n%s%s", c.stopped, c.nat, c.filter)
		}
	}
}

func TestOfManyEndpointsEachClassIsFollowedButNotAllOfIt(t *testing.T) {
	const count = 1000
	var rules strings.Builder
	for i := range count {
		fmt.Fprintf(&rules, "-A OUTPUT -p tcp -m statistic --mode random --probability %f -j DNAT --to-destination 172.20.1.2:%d\n",
			1/float64(count-i), 1+i)
	}
	dump, err := iptables.ParseDump([]byte("*nat\n:OUTPUT ACCEPT\n" + rules.String() + "COMMIT\n"))
	if err != nil {
		t.Fatal(err)
	}
	h, set := NewHost(&dataplane.Host{Net: &route.Host{}}), &Ruleset{}
	set.attachIPTables(dump, "iptables", false)
	w := &Walk{
		Client: &Client{Source: netip.MustParseAddr("172.20.0.2")}, Target: Target{netip.MustParseAddrPort("172.21.0.1:80"), services.TCP},
		ClassOf: func(endpoint netip.AddrPort) any { return endpoint.Port() == count },
	}
	ways := w.Follow(h, set)
	if last := ways[len(ways)-1]; len(ways) != followedAlike+1 || last.To.Port() != count {
		t.Errorf("%d ways, the last to %s", len(ways), last.To)
	}
}
