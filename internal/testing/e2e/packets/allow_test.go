package packets

import (
	"fmt"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// longList returns an allow_from with a host among many ranges.
func longList(v4, v6 string) string {
	text := fmt.Sprintf("allow_from = ['%s/32', '%s/128'", v4, v6)
	for i := range 50 {
		text += fmt.Sprintf(", '198.51.100.%d/32', '2001:db8:%[1]d::/48'", 2*i)
	}
	return text + "]\n"
}

func TestServicesShareALongAllowList(t *testing.T) {
	eachIPTablesCluster(t, func(t *testing.T, c cluster) {
		onlyA1, onlyA2 := longList(c.A1.IP.String(), c.A1.IP6.String()), longList(c.A2.IP.String(), c.A2.IP6.String())
		expectCopies := func(want int) {
			t.Helper()
			if got := strings.Count(c.shell(c.NodeA, "iptables-save -t nat"), "198.51.100.98/32"); got != want {
				t.Errorf("the kernel holds a range %d times, want %d", got, want)
			}
			labtest.Stillproxy(t, c.NodeA, "diff")
		}
		c.serve(c.NodeA, plain(1, "$b1")+onlyA1+plain(2, "$b1")+onlyA1+plain(3, "$b1")+onlyA1)
		expectCopies(1)

		// One service goes, and one gets a list of its own.
		c.change(c.NodeA, plain(2, "$b1")+onlyA1+plain(3, "$b1")+onlyA2)
		expectCopies(2)
		c.expect(
			path{c.A1, "$2:8080", "b1"}, path{c.A2, "$2:8080", "timeout"}, path{c.NodeA, "$2:8080", "b1"},
			path{c.A2, "$3:8080", "b1"}, path{c.A1, "$3:8080", "timeout"})
		explanation := c.NodeA.Stillproxy("explain", "172.21.1.2:8080", "--from", c.A2.IP.String()).Stdout
		c.expectText("explain", explanation, "is not in the service's allow_from")

		c.change(c.NodeA, plain(2, "$b1"))
		expectCopies(0)
	})
}
