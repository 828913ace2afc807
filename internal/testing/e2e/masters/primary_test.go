package masters

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"stillproxy/internal/control"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestReplicasGetNoWritesWithoutAPrimary(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		const check = `type = "http", port = 7080, path = "/primary", ` + quickly
		var primary atomic.Pointer[lab.Host]
		primary.Store(l.B1)
		for _, pod := range []*lab.Host{l.A2, l.B1, l.B2} {
			serveHTTP(t, pod, 7080, false, func(w http.ResponseWriter, _ *http.Request) {
				if primary.Load() != pod {
					w.WriteHeader(http.StatusServiceUnavailable)
				}
			})
		}
		labtest.Check(t, l.NodeA.WriteSource("web.toml", web(b1+","+b2, check)))
		daemon := labtest.Start(t, l.NodeA)
		awaitVerdicts(t, l.NodeA, "web", "up down")
		labtest.Await(t, l.A1, webTCP, "b1")

		primary.Store(nil)
		labtest.Await(t, l.A1, webTCP, "refused")
		labtest.Eventually(t, func() error {
			if list := report(t, l.NodeA).Unavailable; len(list) != 1 || list[0].Reason != control.AllFailing {
				return fmt.Errorf("unavailable: %+v", list)
			}
			return nil
		})
		labtest.Stillproxy(t, l.NodeA, "diff")
		expectIn(t, labtest.Stillproxy(t, l.NodeA, "status"), "new connections are refused")
		explained := l.NodeA.Stillproxy("explain", "172.21.1.1:80").Stdout
		expectIn(t, explained, "refused", "fails its health check")

		// The only endpoint that ever passed is replaced while the daemon is down.
		labtest.Check(t, daemon.Stop(), l.NodeA.WriteSource("web.toml", web(a2+","+b2, check)))
		labtest.Start(t, l.NodeA)
		labtest.Expect(t, l.A1, webTCP, "refused")
		awaitVerdicts(t, l.NodeA, "web", "down down")
		labtest.Expect(t, l.A1, webTCP, "refused")

		reload(t, l.NodeA, web(a2+","+b2, check+`, when_all_fail = "Use"`))
		labtest.Expect(t, l.A1, webTCP, "a2 b2")
		reload(t, l.NodeA, web(a2+","+b2, tcpCheck+`, port = 7000, when_all_fail = "refuse"`))
		labtest.Await(t, l.A1, webTCP, "refused")
		expectIn(t, labtest.Stillproxy(t, l.NodeA, "history", "web"), "when_all_fail")

		reload(t, l.NodeA, web(a2+","+b2, check))
		primary.Store(l.B2)
		labtest.Await(t, l.A1, webTCP, "b2")
	})
}
