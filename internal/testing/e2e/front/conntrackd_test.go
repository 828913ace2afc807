package front

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// startConntrackd runs the example's configuration, with its files in the node's directory.
func (s *site) startConntrackd(h *lab.Host) {
	example := func(name string) string {
		text, err := os.ReadFile(labtest.Root("examples", "conntrackd", name))
		labtest.Check(s.t, err)
		return string(text)
	}
	changes := []string{"/var/lock", h.Path(), "/var/run", h.Path(), "Syslog yes", "Syslog no"}
	if h == s.NodeB {
		changes = append(changes, "10.70.0.223", "10.70.0.224", "10.70.0.224", "10.70.0.223")
	}
	conf := h.Path("conntrackd.conf")
	labtest.Check(s.t,
		os.WriteFile(conf, []byte(strings.NewReplacer(changes...).Replace(example("conntrackd.conf"))), 0o600),
		h.Feed(example("sysctl.conf"), "sysctl", "-p", "-"),
		h.Command("conntrackd", "-C", conf).Start(),
	)
	labtest.Eventually(s.t, func() error { return h.Run("conntrackd", "-C", conf, "-s") })
}

// awaitCopies waits until a node knows n open connections that are translated and have our mark.
func (s *site) awaitCopies(h *lab.Host, n int) {
	s.t.Helper()
	labtest.Eventually(s.t, func() error {
		list, err := h.Shell("for f in ipv4 ipv6; do conntrack -L -f $f -p tcp --state ESTABLISHED --dst-nat --mark 0x4000/0x4000; done")
		if got := strings.Count(list, "ASSURED"); err != nil || got != n {
			return errors.Join(err, fmt.Errorf("%s knows %d connections, want %d:\n%s", h.Name, got, n, list))
		}
		return nil
	})
}

// download has the servers send while move runs, and then much more. The clients only read.
func (s *site) download(when string, all []survivor, move func()) {
	s.t.Helper()
	moved := make(chan struct{})
	for _, c := range all {
		labtest.Check(s.t, c.server.SetDeadline(time.Time{}))
		go func() {
			// The reader sees any failure.
			for tick := time.Tick(50 * time.Millisecond); ; {
				select {
				case <-tick:
					_, _ = c.server.Write([]byte("."))
				case <-moved:
					_, _ = c.server.Write(slices.Concat([]byte("!"), survivorBulk))
					return
				}
			}
		}()
	}
	func() {
		defer close(moved)
		move()
	}()
	s.eachSurvivor(when, all, func(c survivor) error {
		for next := []byte("."); next[0] == '.'; {
			if _, err := io.ReadFull(c.client, next); err != nil {
				return err
			}
		}
		return expectBytes(c.client, survivorBulk)
	})
}

func TestConntrackdCarriesDownloadsWithRandomBalance(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "conntrackd", "conntrack", "sysctl")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		// conntrackd sees no difference between the back ends, so each tries one source.
		source := survivorSources["client"]
		if backend == lab.NFT {
			source = survivorSources["list"]
		}
		s := newSite(t, backend, source.settings, survivorService+"source_address = "+source.value)
		addrs := slices.Concat(vips, source.addrs)
		s.dropForwarded()
		s.start(addrs...)
		s.startConntrackd(s.NodeA)
		all := s.openSurvivors()
		// It has to ask for what it has missed.
		s.startConntrackd(s.NodeB)
		s.awaitCopies(s.NodeB, len(all))

		s.download("after a hand-over", all, func() { s.handOver(s.NodeA, s.NodeB, source.settings, addrs) })
		s.download("after the move back", all, func() { s.handOver(s.NodeB, s.NodeA, source.settings, addrs) })
		s.download("after a fail-over", all, func() {
			s.kill(s.NodeA)
			s.awaitHolder(s.NodeB, addrs...)
		})
	})
}
