package front

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// Replies to a floating source address go to its holder, so the other node must not use it.
func TestOnlyItsHolderUsesAFloatingSourceAddress(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		services := strings.Replace(webService, "port = 80,", "port = 80, node_port = 30080,", 1)
		s := newSite(t, backend, announceVIPs, services+`source_address = ["10.70.0.113", "fd00:70::113"]`)
		s.start(vips...)
		seenAs := func(client *lab.Host, to, want string) {
			t.Helper()
			labtest.Eventually(t, func() error {
				if answer := client.Ask(lab.TCP(to).Within(time.Second)); answer.Seen != netip.MustParseAddr(want) {
					return fmt.Errorf("%s to %s is seen as %s, not %s: %v", client.Name, to, answer.Seen, want, answer.Err)
				}
				return nil
			})
		}
		seenAs(s.Outside, "10.62.66.100:80", "10.70.0.113")
		seenAs(s.Outside, "[fd00:62::223]:30080", "fd00:70::113")
		seenAs(s.Outside, "10.62.66.224:30080", "10.70.0.224")
		seenAs(s.NodeB, "10.62.66.100:80", "10.70.0.224")
		labtest.Stillproxy(t, s.NodeB, "diff")
		s.kill(s.NodeA)
		seenAs(s.Outside, "10.62.66.224:30080", "10.70.0.113")
	})
}
