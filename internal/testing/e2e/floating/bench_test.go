package floating

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// BenchmarkFailOver measures how long a client with a warm ARP cache cannot
// connect after the holder loses its link. stillproxy forwards in both cases,
// and both announcers have their default timers. Use -benchtime 5x.
func BenchmarkFailOver(b *testing.B) {
	labtest.NeedTools(b, "keepalived")
	for _, announcer := range []string{"stillproxy", "keepalived"} {
		b.Run(announcer, func(b *testing.B) {
			var gaps []float64
			for b.Loop() {
				c := newCluster(b, lab.NFT, 2)
				if announcer == "keepalived" {
					c.startKeepalived()
				} else {
					c.startInTurn()
				}
				gaps = append(gaps, c.gap().Seconds())
				labtest.Check(b, c.Close())
			}
			slices.Sort(gaps)
			b.ReportMetric(gaps[len(gaps)/2], "s-median")
			b.ReportMetric(gaps[len(gaps)-1], "s-worst")
			b.ReportMetric(0, "ns/op")
		})
	}
}

func (c *cluster) gap() time.Duration {
	connects := func(within time.Duration) bool { return c.Outside.Ask(http(both[0]).Within(within)).Err == nil }
	// At any point between two heartbeats.
	time.Sleep(time.Second + rand.N(time.Second))
	if !connects(time.Second) || c.cached(both[0]) != macOf(c.t, c.NodeA) {
		c.t.Fatal("node-a does not hold the address")
	}
	c.port(c.NodeA, "down")
	began := time.Now()
	for !connects(25 * time.Millisecond) {
		if time.Since(began) > lab.Patience {
			c.t.Fatal("the address did not move")
		}
	}
	return time.Since(began)
}

// startKeepalived has keepalived move the address between the nodes.
func (c *cluster) startKeepalived() {
	for i, h := range c.nodes {
		labtest.Check(c.t, h.WriteSettings(lab.Ranges), os.WriteFile(h.Path("keepalived.conf"), fmt.Appendf(nil, `vrrp_instance web {
    interface eth0
    virtual_router_id 51
    priority %d
    virtual_ipaddress {
        %s/24
    }
}
`, 150-50*i, both[0]), 0o644))
		labtest.Start(c.t, h)
		cmd := h.Command("keepalived", "--dont-fork", "--vrrp", "--no-syslog", "--use-file", h.Path("keepalived.conf"),
			"--pid", h.Path("keepalived.pid"), "--vrrp_pid", h.Path("vrrp.pid"))
		labtest.Check(c.t, cmd.Start())
	}
	c.awaitAnswers(both[0], c.NodeA)
}
