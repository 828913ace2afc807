package route

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func TestSetReachesEachStateFromAnyOther(t *testing.T) {
	labtest.NeedTools(t, "ip")
	host := labtest.NewHost(t, lab.NFT)
	labtest.Shell(t, host, `
		ip link add eth0 up type veth peer name far; ip link set far up; ip address add 10.62.66.223/24 dev eth0
		ip link add docker0 up type bridge; ip address add 172.20.10.65/26 dev docker0
		ip link add br.7 up type bridge; ip address add 172.20.11.1/24 dev br.7
		ip route add 172.23.0.0/16 via 10.62.66.1`)
	first, second, taken := netip.MustParsePrefix("172.21.0.0/16"), netip.MustParsePrefix("172.22.0.0/16"), netip.MustParsePrefix("172.23.0.0/16")
	states := []struct {
		wanted Wanted
		routes string
	}{
		{Wanted{Bridge: AutoBridge, ServiceRanges: nil}, ""},
		{Wanted{Bridge: AutoBridge, ServiceRanges: []netip.Prefix{first}}, "172.21.0.0/16 dev docker0"},
		{Wanted{Bridge: AutoBridge, ServiceRanges: []netip.Prefix{second, first}}, "172.21.0.0/16 dev docker0,172.22.0.0/16 dev docker0"},
		{Wanted{Bridge: "br.7", ServiceRanges: []netip.Prefix{first, taken}}, "172.21.0.0/16 dev br.7"},
		{Wanted{Bridge: "late0", ServiceRanges: []netip.Prefix{second}}, "172.22.0.0/16 dev eth0"},
		{Wanted{Bridge: NoBridge, ServiceRanges: []netip.Prefix{first}}, ""},
	}
	set := func(wanted Wanted) (out Outcome) {
		labtest.Check(t, host.Do(func() error {
			h, err := Inspect(wanted)
			if err == nil {
				out, err = h.Set([]services.Family{services.IPv4})
			}
			return err
		}))
		return out
	}
	r := rand.New(rand.NewPCG(1, 5))
	for range 30 {
		state := states[r.IntN(len(states))]
		if out := set(state.wanted); strings.Contains(fmt.Sprint(out.Conditions), "late0 does not exist") != (state.wanted.Bridge == "late0") {
			t.Errorf("%v: the warnings are %q", state.wanted, out.Conditions)
		}
		if again := set(state.wanted); len(again.Added)+len(again.Removed)+len(again.Switched) > 0 {
			t.Fatalf("%v: a second call did %+v", state.wanted, again)
		}
		shown := labtest.Shell(t, host, fmt.Sprintf("ip route show proto %d | cut -d' ' -f1-3 | paste -sd,", Protocol))
		if strings.TrimSpace(shown) != state.routes {
			t.Fatalf("%v: the kernel has %q, want %q", state.wanted, shown, state.routes)
		}
	}
	labtest.Shell(t, host, "ip route show 172.23.0.0/16 | grep via")
}

func TestPhysicalPortGetsNoHairpin(t *testing.T) {
	labtest.NeedTools(t, "ip")
	host := labtest.NewHost(t, lab.NFT)
	labtest.Shell(t, host, `
		ip link add cni0 up type bridge; ip address add 172.20.10.65/26 dev cni0
		ip link add pod master cni0 type veth peer name far
		ip link add uplink master cni0 type vxlan id 7 dstport 4789`)
	labtest.Check(t, host.Do(func() error {
		h, err := Inspect(Wanted{Bridge: AutoBridge})
		if err == nil {
			_, err = h.Set([]services.Family{services.IPv4})
		}
		return err
	}))
	labtest.Shell(t, host, "ip -d link show pod | grep 'hairpin on'; ip -d link show uplink | grep 'hairpin off'")
}

func TestFlannelEnv(t *testing.T) {
	const clean = "FLANNEL_NETWORK=172.20.0.0/16\nFLANNEL_SUBNET=172.20.10.65/26\nFLANNEL_IPV6_NETWORK=fd00:20::/32\nFLANNEL_MTU=1450\n"
	path := filepath.Join(t.TempDir(), "subnet.env")
	if got, err := ReadFlannel(path); err != nil || got.Networks != nil {
		t.Errorf("a missing file gives %v, %v", got, err)
	}
	for _, text := range []string{
		clean,
		"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n\r\n"),
		"# typed\nexport flannel_network = \"172.20.0.0/16, fd00:20::/32\"\nFLANNEL_MTU='1450'",
	} {
		labtest.Check(t, os.WriteFile(path, []byte(text), 0o644))
		if got, err := ReadFlannel(path); err != nil || fmt.Sprint(got) != "{[172.20.0.0/16 fd00:20::/32] 1450}" {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
	labtest.Check(t, os.WriteFile(path, []byte("FLANNEL_NETWORK=172.20"), 0o644))
	if _, err := ReadFlannel(path); err == nil || !strings.Contains(err.Error(), "not a range") {
		t.Errorf("a bad range gives %v", err)
	}
	labtest.Check(t, os.Remove(path), unix.Mkfifo(path, 0o644))
	if _, err := ReadFlannel(path); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("a FIFO gives %v", err)
	}
}

func TestWatchGoesByWhereARouteLeads(t *testing.T) {
	labtest.NeedTools(t, "ip")
	host := labtest.NewHost(t, lab.NFT)
	labtest.Shell(t, host, `ip link set lo up; ip address add 10.62.66.223/24 dev lo`)
	for route, counts := range map[string]bool{
		"10.1.0.0/16 proto bgp": false, "10.2.0.0/16 proto static": false, "10.3.0.0/16 proto 115": true,
		"default proto bgp": true, "172.20.3.0/24 proto bird": true, "172.21.3.0/24 proto bird": true,
		"10.62.0.0/16 proto ospf": true, "128.0.0.0/1 proto bird": true,
	} {
		ctx, cancel := context.WithCancel(t.Context())
		var h *Host
		// The watcher asks for the host once for each event, after it has judged the one before.
		asked, changed := make(chan bool, 10), make(chan bool, 10)
		labtest.Check(t, host.Do(func() (err error) {
			h, err = Inspect(Wanted{Bridge: AutoBridge, ServiceRanges: []netip.Prefix{netip.MustParsePrefix("172.21.0.0/16")}})
			if err != nil {
				return err
			}
			h.SetPodRanges([]netip.Prefix{netip.MustParsePrefix("172.20.0.0/16")})
			h.readTime = 0
			return Watch(ctx, func() *Host { asked <- true; return h }, func() { changed <- true })
		}))
		labtest.Shell(t, host, "ip route add "+route+" dev lo; ip route replace 10.9.0.0/16 dev lo; ip route del 10.9.0.0/16")
		labtest.Eventually(t, func() error {
			if len(asked) < 3 || counts != (len(changed) > 0) {
				return fmt.Errorf("%s: %d events, %d changes; it should count: %v", route, len(asked), len(changed), counts)
			}
			return nil
		})
		cancel()
	}
}

func TestEachNextHopOfARouteIsRead(t *testing.T) {
	labtest.NeedTools(t, "ip")
	host := labtest.NewHost(t, lab.NFT)
	labtest.Shell(t, host, `ip link add one up type veth peer name two; ip link set two up
		ip address add 10.0.1.2/24 dev one; ip address add 10.0.2.2/24 dev two
		ip route add default nexthop via 10.0.1.1 nexthop via 10.0.2.1
		ip route add default via 10.0.1.9 table 1000; ip -6 route add blackhole default`)
	labtest.Check(t, host.Do(func() error {
		found, err := Gateways()
		const want = "map[10.0.1.1:the default route's gateway on one 10.0.1.2:the default route's source address on one " +
			"10.0.2.1:the default route's gateway on two 10.0.2.2:the default route's source address on two]"
		if got := fmt.Sprint(found); got != want {
			t.Errorf("got %s", got)
		}
		return err
	}))
}
