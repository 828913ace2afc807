package takeover

import (
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestCloseWaitTimeoutIsOnlyRaised(t *testing.T) {
	t.Parallel()
	const key = "net.netfilter.nf_conntrack_tcp_timeout_close_wait"
	node := shopLab(t, lab.NFT).NodeA
	labtest.Start(t, node)
	expect := func(want string) {
		t.Helper()
		if got, err := node.Sysctl(key); got != want {
			t.Errorf("%s is %q (%v), want %s", key, got, err, want)
		}
	}
	expect("3600")
	// A module that is loaded again starts at 60.
	for set, want := range map[string]string{"60": "3600", "7200": "7200"} {
		labtest.Check(t, node.SetSysctls(key+"="+set))
		labtest.Stillproxy(t, node, "reload")
		expect(want)
	}
}
