package route

import (
	"net/netip"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestWhatADeadLinkLoses(t *testing.T) {
	labtest.NeedTools(t, "ip")
	host := labtest.NewHost(t, lab.NFT)
	labtest.Shell(t, host, `ip link add eth0 up type veth peer name far; ip link set far up; ip address add 10.62.66.223/24 dev eth0
		ip link add vx0 type vxlan id 7 dstport 4789; ip address add 172.20.10.64/32 dev vx0`)
	pod := netip.MustParseAddr("172.20.11.2")
	for _, step := range []struct{ name, script, want string }{
		{"no route at all", "", "the overlay vx0 is down"},
		{"the default gateway knows no pods", "ip route add default via 10.62.66.1; ip link set vx0 up", "the overlay vx0 has no routes"},
		{"direct routing", "ip route add 172.20.11.0/24 via 10.62.66.224", ""},
		{"a black hole", "ip route replace blackhole 172.20.11.0/24", "the overlay vx0 has no routes"},
		{"a route into the overlay", "ip route replace 172.20.11.0/24 via 172.20.11.0 dev vx0 onlink", ""},
	} {
		labtest.Shell(t, host, step.script)
		got := ""
		labtest.Check(t, host.Do(func() error {
			h, err := Inspect(Wanted{Bridge: AutoBridge})
			if err != nil {
				return err
			}
			h.SetPodRanges([]netip.Prefix{netip.MustParsePrefix("172.20.0.0/16")})
			for _, dead := range h.DeadLinks() {
				if services.InRanges(dead.Behind, pod) && h.Lost(h.LookUp(Query{To: pod})) {
					got = dead.String()
				}
			}
			return nil
		}))
		if got != step.want {
			t.Errorf("%s: got %q, want %q", step.name, got, step.want)
		}
	}
}
