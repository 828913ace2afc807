package tracer

import (
	"fmt"
	"math"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/route"
	"stillproxy/services"
)

// walkOutput sends a TCP packet from 10.0.0.1 to 10.0.0.2:80 through a filter table.
func walkOutput(t *testing.T, rules string) (*Walk, []Packet) {
	t.Helper()
	dump, err := iptables.ParseDump([]byte("*filter\n:OUTPUT ACCEPT [0:0]\n:A - [0:0]\n:B - [0:0]\n" + rules + "\nCOMMIT\n"))
	if err != nil {
		t.Fatal(err)
	}
	source, to := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddrPort("10.0.0.2:80")
	h, set := NewHost(&dataplane.Host{Net: &route.Host{}}), &Ruleset{}
	h.hops[route.Query{To: to.Addr(), From: source, Protocol: unix.IPPROTO_TCP, ToPort: 80}] = route.Hop{Route: route.Route{Device: "eth0", Table: unix.RT_TABLE_MAIN}}
	set.attachIPTables(dump, "iptables", false)
	w := &Walk{Client: &Client{Source: source, Interface: "eth0"}, Target: Target{to, services.TCP}, OneWay: true}
	return w, w.Follow(h, set)
}

func TestMatches(t *testing.T) {
	for matches, want := range map[string]truth{
		"-s 10.0.0.0/8 ! -d 10.0.0.3/32 -o eth+":                     yes,
		"! -o eth0":                                                  no,
		"-s 10.0.0.0/255.0.255.0":                                    unknown,
		"! -p udp":                                                   yes,
		"-p tcp -m multiport ! --dports 22,70:90":                    no,
		"-p tcp -m tcp --sport 53":                                   no,
		"-p tcp -m tcp --sport 1024:65535":                           yes,
		"-p tcp -m tcp --sport 40000":                                unknown,
		"-p tcp -m tcp --tcp-flags FIN,SYN,RST,ACK SYN":              yes,
		"-p tcp -m tcp --tcp-flags FIN,SYN,RST,PSH,ACK,URG NONE":     no,
		"-m state --state RELATED,ESTABLISHED":                       no,
		"-m conntrack --ctstate NEW --ctorigdst 10.0.0.2":            yes,
		"-m iprange --dst-range 10.0.0.1-10.0.0.9":                   yes,
		"-m mark ! --mark 0x1":                                       yes,
		"-m set --match-set bad src":                                 unknown,
		"-m rt --rt-type 0":                                          no,
		"-m socket":                                                  unknown,
		"-p udp -m set --match-set bad src":                          no,
		`-m comment --comment "-j ACCEPT"`:                           yes,
		`-m comment --comment "!" -m iprange --src-range ::1-::2`:    no,
		"-m statistic --mode random --probability 0.00000000000":     no,
		"-m statistic --mode random ! --probability 0.00000000000 ":  yes,
		"-m limit --limit 1/sec -m conntrack --ctstate INVALID,DNAT": no,
	} {
		w, ways := walkOutput(t, "-A OUTPUT "+matches+" -j DROP")
		got := truthOf(ways[0].Outcome == Dropped)
		if len(w.Doubts) > 0 {
			got = unknown
		}
		if got != want || len(ways) != 1 {
			t.Errorf("%s: got %d in %d ways, want %d", matches, got, len(ways), want)
		}
	}
}

func TestTunnelWithNoPortsMeetsRulesOnItsProtocol(t *testing.T) {
	for protocol, want := range map[string]Outcome{"ipencap": Dropped, "4": Dropped, "gre": Delivered, "tcp": Delivered} {
		w, _ := walkOutput(t, "-A OUTPUT -p "+protocol+" -j DROP")
		w.host.hops[route.Query{To: w.To.Addr(), From: w.Client.Source}] = route.Hop{Route: route.Route{Device: "eth0", Table: unix.RT_TABLE_MAIN}}
		if w.Carrier = unix.IPPROTO_IPIP; w.Follow(w.host, w.rules)[0].Outcome != want {
			t.Errorf("-p %s: want %s", protocol, want)
		}
	}
}

func TestJumpsAndTargets(t *testing.T) {
	for rules, want := range map[string]Outcome{
		"-A OUTPUT -j A\n-A OUTPUT -j DROP":                            Dropped,
		"-A OUTPUT -g A\n-A OUTPUT -j DROP":                            Delivered,
		"-A OUTPUT -j A\n-A OUTPUT -j DROP\n-A A -g B\n-A A -j ACCEPT": Dropped,
		"-A OUTPUT -j RETURN\n-A OUTPUT -j DROP":                       Delivered,
		"-A OUTPUT -j NFQUEUE --queue-num 1":                           Unknown,
		"-A OUTPUT -j REJECT --reject-with icmp-host-prohibited":       Unreachable,
		"-A OUTPUT -j REJECT --reject-with icmp-port-unreachable":      Refused,
	} {
		if _, ways := walkOutput(t, rules); ways[0].Outcome != want {
			t.Errorf("%q: got %s, want %s", rules, ways[0].Outcome, want)
		}
	}
}

// Each rule here would double the ways, were they not joined again.
func TestManyForksStayCheap(t *testing.T) {
	w, _ := walkOutput(t, strings.Repeat("-A OUTPUT -m set --match-set a src -j A\n", 200)+"-A A -m limit --limit 1/sec -j ACCEPT")
	if len(w.Doubts) > 0 {
		t.Errorf("%d rules are in doubt, though none can decide", len(w.Doubts))
	}

	const half = "-A OUTPUT -m statistic --mode nth --every 2 --packet 0 "
	_, ways := walkOutput(t, strings.Repeat(half+"-j A\n", 200)+half+"-j DROP")
	if len(ways) != 2 || math.Abs(ways[0].Share-0.5) > 1e-9 {
		t.Errorf("got %d ways, the first with a share of %g", len(ways), ways[0].Share)
	}

	var marks strings.Builder
	for bit := range 32 {
		fmt.Fprintf(&marks, "-A OUTPUT -m limit --limit 1/sec -j MARK --set-xmark %#x/%#[1]x\n", 1<<bit)
	}
	if w, _ = walkOutput(t, marks.String()+"-A OUTPUT -m limit --limit 1/sec -j DROP"); len(w.Doubts) == 0 {
		t.Error("past the bound of the search, nothing is in doubt")
	}
}

// A long block list ahead of a large service must not cost their product.
func TestFuturesAreNotCopiedForEachRule(t *testing.T) {
	const rules, endpoints = 2000, 100
	var picks strings.Builder
	for i := range endpoints {
		fmt.Fprintf(&picks, "-A POSTROUTING -m statistic --mode random --probability 0.5 -j SNAT --to-source 10.1.0.%d\n", i)
	}
	w, _ := walkOutput(t, strings.Repeat("-A OUTPUT -m set --match-set a src -j DROP\n", rules)+"COMMIT\n*nat\n:POSTROUTING ACCEPT [0:0]\n"+picks.String())
	kept, counted := 0, map[uintptr]bool{}
	for _, f := range w.futures {
		if at := reflect.ValueOf(f).Pointer(); !counted[at] {
			kept, counted[at] = kept+len(f), true
		}
	}
	if kept > rules*endpoints/10 || len(w.Doubts) != rules {
		t.Errorf("%d endings are kept, and %d rules are in doubt", kept, len(w.Doubts))
	}
}
