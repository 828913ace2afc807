package route

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

// Each case has one node and one uplink. With two, a failure would be a broadcast storm.
func TestNoHairpinOnAPortToTheLAN(t *testing.T) {
	labtest.NeedTools(t, "ip", "bridge")
	const toSwitch = "ip link add sw up type bridge; ip link set far up master sw"
	for _, c := range []struct {
		name, port, node, far, then string
		hairpin                     bool
	}{
		{name: "an LXC guest's card", port: "eth0", node: "ip link add eth0 type veth peer name far netns PID"},
		{name: "a veth into a switch", port: "veth1", node: "ip link add veth1 type veth peer name far netns PID", far: toSwitch},
		{name: "a veth within the host", port: "veth1", node: "ip link add veth1 type veth peer name far;" + toSwitch},
		{
			name: "a veth straight to the gateway", port: "veth1", node: "ip link add veth1 type veth peer name far netns PID",
			far: "ip link set far up address 02:00:00:00:00:01",
			then: `ip route add default via 10.0.0.1; ip neighbour add 10.0.0.1 lladdr 02:00:00:00:00:01 dev br0
				bridge fdb replace 02:00:00:00:00:01 dev veth1 master static`,
		},
		{
			name: "an uplink that an earlier release changed", port: "eth0", node: "ip link add eth0 type veth peer name far netns PID",
			then: "bridge link set dev eth0 hairpin on",
		},
		{name: "a stacked link", port: "vx0", node: "ip link add vx0 type vxlan id 7 dstport 4789"},
		{name: "a VPN's tap", port: "tap0", node: "ip tuntap add tap0 mode tap"},
		{name: "a hypervisor's tap", port: "tap0", node: "ip tuntap add tap0 mode tap vnet_hdr", hairpin: true},
		{name: "libvirt's tap", port: "vnet0", node: "ip tuntap add vnet0 mode tap", hairpin: true},
		{name: "a container's port of any name", port: "p1", node: "ip link add p1 type veth peer name far netns PID", hairpin: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			node, far, pod := labtest.NewHost(t, lab.NFT), labtest.NewHost(t, lab.NFT), labtest.NewHost(t, lab.NFT)
			pid, err := far.PID()
			labtest.Check(t, err, node.AddBridge("br0", netip.MustParsePrefix("10.0.0.2/24")), node.Plug(pod, "br0", 1500))
			labtest.Shell(t, node, strings.ReplaceAll(c.node, "PID", fmt.Sprint(pid))+"\nip link set "+c.port+" up master br0")
			labtest.Shell(t, far, c.far)
			labtest.Shell(t, node, c.then)
			labtest.Check(t, node.Do(func() error {
				h, err := Inspect(Wanted{Bridge: "br0"})
				if err == nil {
					_, err = h.Set([]services.Family{services.IPv4})
				}
				return err
			}))
			for port, want := range map[string]bool{c.port: c.hairpin, fmt.Sprintf("veth-%.10s", pod.Name): true} {
				if shown := labtest.Shell(t, node, "bridge -d link show dev "+port); strings.Contains(shown, "hairpin on") != want {
					t.Errorf("hairpin mode should be %v: %s", want, shown)
				}
			}
		})
	}
}
