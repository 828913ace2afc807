package takeover

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// awaitPhases waits until the daemon has sent exactly these notices, status and watchdog aside.
func awaitPhases(t *testing.T, daemon *lab.Daemon, want ...string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		got := slices.DeleteFunc(daemon.Notifications(), func(line string) bool {
			return strings.HasPrefix(line, "STATUS=") || line == "WATCHDOG=1"
		})
		if !slices.Equal(got, want) {
			return fmt.Errorf("got notices %q, want %q", got, want)
		}
		return nil
	})
}

func awaitStatus(t *testing.T, daemon *lab.Daemon, pieces ...string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		last := ""
		for _, line := range daemon.Notifications() {
			if strings.HasPrefix(line, "STATUS=") {
				last = line
			}
		}
		return contains(last, pieces...)
	})
}

const ready, reloading = "READY=1", "RELOADING=1"

func TestReadyOnlyOnceTheRulesAreIn(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node := l.NodeA
		cause, unblock, err := node.BlockWrites()
		labtest.Check(t, err, node.WriteSource("extra.toml", extra("172.20.10.130")))
		daemon, err := node.LaunchDaemon()
		labtest.Check(t, err)
		awaitStatus(t, daemon, cause)
		if result := node.Stillproxy("reload"); result.Code != 1 {
			t.Errorf("a reload that put no rule in gave status %d", result.Code)
		}
		awaitPhases(t, daemon)
		labtest.Check(t, answers(l.Outside, healthz+"/healthz", 503), unblock(), daemon.WaitReady())
		labtest.Expect(t, l.A1, extraFlow, "b1")
	})
}

func TestEachAskedForReloadIsAnnounced(t *testing.T) {
	t.Parallel()
	l := labtest.New(t, lab.Options{Backend: lab.NFT})
	node := l.NodeA
	labtest.Check(t, node.WriteSettings(lab.Ranges+"watch = false"), node.WriteSource("extra.toml", extra("172.20.10.130")))
	daemon := labtest.Start(t, node)
	status, err := node.Status()
	labtest.Check(t, err)
	awaitStatus(t, daemon, "1 service", status.Revision)

	labtest.Check(t, node.WriteSource("extra.toml", extra("172.20.10.131")), daemon.Signal(syscall.SIGHUP))
	awaitPhases(t, daemon, ready, reloading, ready)
	labtest.Expect(t, l.A1, extraFlow, "b2")

	labtest.Check(t, node.WriteSource("extra.toml", extra("172.20.10.67")))
	labtest.Stillproxy(t, node, "reload")
	labtest.Expect(t, l.A1, extraFlow, "a2")
	awaitPhases(t, daemon, ready, reloading, ready, reloading, ready)

	labtest.Check(t, node.WriteSource("extra.toml", extra("172.20.10")))
	if result := node.Stillproxy("reload"); result.Code != 1 || !strings.Contains(result.Stderr, "extra.toml:4") {
		t.Errorf("a bad reload gave status %d and %q", result.Code, result.Stderr)
	}
	awaitStatus(t, daemon, "1 service", "extra.toml:4")
	labtest.Expect(t, l.A1, extraFlow, "a2")

	labtest.Check(t, daemon.Signal(syscall.SIGTERM), daemon.Wait())
	// The last notice may be lost as the socket closes with the daemon.
	if got := strings.Count(strings.Join(daemon.Notifications(), " "), reloading); got != 3 {
		t.Errorf("got %d reloads, want 3", got)
	}
}

func TestWatchdogIsFedWhileIdleAndDuringALongSync(t *testing.T) {
	t.Parallel()
	host := labtest.NewHost(t, lab.NFT)
	host.Setenv("WATCHDOG_USEC", "400000")
	daemon := labtest.Start(t, host)
	awaitFeeds := func() {
		t.Helper()
		feeds := func() int { return strings.Count(strings.Join(daemon.Notifications(), " "), "WATCHDOG=1") }
		enough := feeds() + 5
		labtest.Eventually(t, func() error {
			if feeds() < enough {
				return fmt.Errorf("fed %d times, want %d", feeds(), enough)
			}
			return nil
		})
	}
	awaitFeeds()

	gate := host.Path("gate")
	labtest.Check(t,
		host.ReplaceTool("iptables-restore", fmt.Sprintf(
			`case $* in *--noflush*) mkdir '%[1]s' && while [ ! -e '%[1]s/open' ]; do sleep 0.05; done; esac; exec "$REAL" "$@"`, gate)),
		host.WriteSource("extra.toml", extra("172.20.10.130")))
	labtest.Eventually(t, func() error { _, err := os.Stat(gate); return err })
	awaitFeeds()
	labtest.Check(t, os.WriteFile(gate+"/open", nil, 0o644))
	awaitStatus(t, daemon, "1 service")
	labtest.Check(t, answers(host, metrics+"/metrics", 200, "\nstillproxy_sync_failures_total 0\n"))
}
