package tracer

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/route"
	"stillproxy/services"
)

// Each rule is compiled by the real nft, and judged for a connection from the host to itself.
// Where the verdict is certain, a real connection must agree.
func TestRulesOfAnotherProgramsTable(t *testing.T) {
	labtest.NeedTools(t, "nft")
	h := labtest.NewHost(t, lab.NFT)
	labtest.Shell(t, h, "ip address add 10.1.2.3/24 dev lo")
	labtest.Check(t, h.Echo.Serve(8080))
	to := netip.MustParseAddrPort("10.1.2.3:8080")
	for rule, want := range map[string]truth{
		"ip daddr 10.1.2.3 tcp dport 8080 STOP":                            yes,
		"ip saddr 10.1.2.3 ip daddr 10.1.2.3 STOP":                         yes,
		"ip saddr 10.1.2.3 ip daddr 10.1.2.4 STOP":                         no,
		"ip daddr 10.1.0.0/16 STOP":                                        yes,
		"ip daddr 10.1.2.0/30 STOP":                                        yes,
		"ip daddr 10.1.2.4/30 STOP":                                        no,
		"ip daddr != 10.1.2.0-10.1.2.2 STOP":                               yes,
		"ip daddr & 255.0.255.0 == 10.0.2.0 STOP":                          unknown,
		"ip6 daddr ::/1 STOP":                                              no,
		"ip daddr { 10.1.2.0/30, 192.168.0.0/16 } STOP":                    yes,
		"ip daddr { 10.1.1.0-10.1.2.2, 10.1.2.4/30 } STOP":                 no,
		"ip daddr { 9.0.0.0/8, 10.1.0.0-255.255.255.255 } STOP":            yes,
		"tcp dport != { 22, 8080 } tcp dport < 30000 STOP":                 no,
		"tcp dport { 22, 8000-8080 } STOP":                                 yes,
		"tcp dport > 8080 tcp dport < 9000 STOP":                           no,
		"tcp dport >= 8080 tcp dport <= 8080 STOP":                         yes,
		"tcp sport 1024-65535 STOP":                                        yes,
		"tcp sport 40000 STOP":                                             unknown,
		"udp dport 8080 STOP":                                              no,
		"ip protocol { tcp, udp } STOP":                                    yes,
		`oifname "l*" oif "lo" STOP`:                                       yes,
		`oifname { "eth0", "l" } STOP`:                                     no,
		"ct state new ct direction original STOP":                          yes,
		"ct state { invalid, untracked } STOP":                             no,
		"ct status dnat STOP":                                              no,
		"ct state vmap { new : jump stop, established : accept }":          yes,
		"tcp dport vmap { 22 : jump stop, 8080 : accept, * : jump stop } ": no,
		"fib daddr type local STOP":                                        yes,
		"meta mark set 5; add rule inet t out meta mark & 4 == 4 STOP":     yes,
		"ip daddr @listed STOP":                                            unknown,
		"ip daddr . tcp dport { 10.1.2.3 . 1, 10.1.2.3 . 2 } STOP":         unknown,
		"limit rate 1/second STOP":                                         unknown,
	} {
		labtest.Shell(t, h, `nft 'flush ruleset; add table inet t; add set inet t listed { type ipv4_addr; }
			add chain inet t stop; add rule inet t stop tcp dport 8080 reject with tcp reset
			add chain inet t out { type filter hook output priority 0; }
			add rule inet t out `+strings.ReplaceAll(rule, "STOP", "jump stop")+"'")
		got := unknown
		labtest.Check(t, h.Do(func() error {
			net, err := route.Inspect(route.Wanted{})
			socket, openErr := netfilter.Open()
			labtest.Check(t, err, openErr)
			defer socket.Close()
			host := NewHost(&dataplane.Host{Net: net})
			set := &Ruleset{Tables: ListTables(services.IPv4), socket: func() (netfilter.Socket, error) { return socket, nil }}
			err = set.ReadNative("inet t")
			w := &Walk{Client: host.Client(netip.Addr{}, to.Addr()), Target: Target{to, services.TCP}}
			if ways := w.Follow(host, set); w.Doubts == nil {
				got = truthOf(ways[0].EndedBy != nil)
			}
			return err
		}))
		if got != want {
			t.Errorf("%s: got %d, want %d", rule, got, want)
		}
		if failed := h.Ask(lab.TCP(fmt.Sprint(to))).Err != nil; want != unknown && failed != (want == yes) {
			t.Errorf("%s: a real connection fails: %t", rule, failed)
		}
	}
}
