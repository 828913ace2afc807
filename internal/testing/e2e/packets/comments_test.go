package packets

import "testing"

func TestAFinalRejectIsPassedWhateverItsComment(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		// A YAML block leaves such a line break in what a playbook writes.
		c.shell(c.NodeA, `for tool in iptables ip6tables; do $tool -w -A FORWARD -m comment --comment 'the "rest"
' -j REJECT; done`)
		c.serve(c.NodeA, web("$b1"))
		c.expect(path{c.A1, "$1:80", "b1"}, path{c.A1, "172.20.10.130:8080", "refused"})
	})
}
