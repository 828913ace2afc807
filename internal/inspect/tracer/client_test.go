package tracer

import (
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/route"
)

func TestAVethsPeerIsFoundWhereNetlinkDoesNotNameIt(t *testing.T) {
	h := labtest.NewHost(t, lab.Legacy)
	labtest.Shell(t, h, "ip link add one index 11 type veth peer name two index 22")
	link, err := h.Netlink.LinkByName("one")
	labtest.Check(t, err)
	link.Attrs().ParentIndex = 0 // as on CentOS 7.1
	labtest.Check(t, h.Do(func() error {
		if got := peerIndex(&route.Link{Details: link}); got != 22 {
			t.Errorf("got %d, want 22", got)
		}
		return nil
	}))
}
