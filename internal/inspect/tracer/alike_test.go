package tracer

import (
	"net/netip"
	"testing"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/route"
)

func TestManyAddressesTakeFewLookUpsAndTheKernelAgrees(t *testing.T) {
	labtest.NeedTools(t, "ip")
	host := labtest.NewHost(t, lab.NFT)
	labtest.Shell(t, host, `ip link add eth0 up type veth peer name far; ip link set far up; ip address add 10.1.20.7/24 dev eth0
		ip route add 10.1.0.0/19 via 10.1.20.1; ip route add 10.1.9.64/26 via 10.1.20.2; ip route add blackhole 10.1.10.5
		ip route add 10.1.12.0/22 via 10.1.20.3 table 7; ip rule add to 10.1.13.128/25 lookup 7
		sysctl -w net.ipv4.ip_forward=1; ip rule add from 10.1.30.64/27 prohibit`)
	labtest.Check(t, host.Do(func() error {
		net, err := route.Inspect(route.Wanted{Bridge: route.AutoBridge})
		if err != nil {
			return err
		}
		h := NewHost(&dataplane.Host{Net: net})
		for addr := netip.MustParseAddr("10.1.0.0"); addr.As4()[2] < 34; addr = addr.Next() {
			got, want := h.Hop(addr), h.LookUp(route.Query{To: addr})
			if got.Link != want.Link || got.Via != want.Via || got.Kind != want.Kind {
				t.Errorf("%s: got %+v, want %+v", addr, got, want)
				break
			}
			reply := route.Query{To: netip.MustParseAddr("10.1.20.9"), From: addr, In: "eth0"}
			if got, want := h.lookUp(reply), h.LookUp(reply); got != want {
				t.Errorf("from %s: got %+v, want %+v", addr, got, want)
				break
			}
		}
		if len(h.hops) > askedExactly+100 {
			t.Errorf("%d look-ups", len(h.hops))
		}
		return nil
	}))
}

// Only forwarded packets meet table 7, so the host's own look-ups show no difference.
func TestOtherTablesAndPodRangesTellAddressesApart(t *testing.T) {
	labtest.NeedTools(t, "ip")
	host := labtest.NewHost(t, lab.NFT)
	labtest.Shell(t, host, `ip link add eth0 up type veth peer name far; ip link set far up; ip address add 10.2.0.7/24 dev eth0
		ip route add 10.1.0.0/16 via 10.2.0.1; ip route add blackhole 10.1.9.0/24 table 7; ip rule add iif eth0 lookup 7
		ip route add blackhole 10.1.4.0/24 table 8`)
	labtest.Check(t, host.Do(func() error {
		net, err := route.Inspect(route.Wanted{Bridge: route.AutoBridge})
		if err != nil {
			return err
		}
		net.SetPodRanges([]netip.Prefix{netip.MustParsePrefix("10.1.2.0/24")})
		classOf := new(Ruleset).Classes(NewHost(&dataplane.Host{Net: net}))
		first := classOf(netip.MustParseAddrPort("10.1.0.1:80"))
		for other, alike := range map[string]bool{"10.1.8.255:80": true, "10.1.9.0:80": false, "10.1.2.1:80": false} {
			if got := classOf(netip.MustParseAddrPort(other)) == first; got != alike {
				t.Errorf("%s is alike: %t", other, got)
			}
		}
		return nil
	}))
}
