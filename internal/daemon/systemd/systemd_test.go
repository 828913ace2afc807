package systemd

import (
	"errors"
	"log"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/coreos/go-systemd/v22/journal"
)

// notices takes the place of systemd's socket, and returns a reader of the next notice.
func notices(t *testing.T) func() string {
	path := filepath.Join(t.TempDir(), "notify")
	socket, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { socket.Close() })
	t.Setenv("NOTIFY_SOCKET", path)
	return func() string {
		buffer := make([]byte, 1<<16)
		_ = socket.SetReadDeadline(time.Now().Add(time.Minute))
		n, _, err := socket.ReadFrom(buffer)
		if err != nil {
			t.Fatal(err)
		}
		return string(buffer[:n])
	}
}

func TestNotices(t *testing.T) {
	next := notices(t)
	for want, send := range map[string]func(){
		"READY=1\nSTATUS=3 services": func() { Ready("3 services") },
		"RELOADING=1":                Reloading,
		"STOPPING=1":                 Stopping,
		"WATCHDOG=1":                 FeedWatchdog,
		`STATUS="a.toml\nREADY=1"`:   func() { Status("a.toml\nREADY=1") },
		`STATUS="caf\xe9.toml"`:      func() { Status("caf\xe9.toml") },
	} {
		send()
		if got := next(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestLongStatusDoesNotCostReadiness(t *testing.T) {
	next := notices(t)
	Ready(strings.Repeat("𝄞", 5000))
	if got := next(); len(got) >= 4096 || !utf8.ValidString(got) || !strings.HasPrefix(got, "READY=1\nSTATUS=𝄞") {
		t.Errorf("systemd would drop this notice of %d bytes: %.40q", len(got), got)
	}
}

func TestWatchdogInterval(t *testing.T) {
	self := strconv.Itoa(os.Getpid())
	for _, c := range []struct {
		microseconds, pid string
		want              time.Duration
	}{{"", "", 0}, {"soon", self, 0}, {"30000000", self, 30 * time.Second}, {"30000000", self + "0", 0}} {
		t.Setenv("WATCHDOG_USEC", c.microseconds)
		t.Setenv("WATCHDOG_PID", c.pid)
		if got := WatchdogInterval(); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestTextIsOneLineForEachEntry(t *testing.T) {
	var out strings.Builder
	logger := slog.New(handler{text: log.New(&out, "", 0)})
	logger.Debug("hidden")
	logger.With("node", "a").Info("synced", "took", time.Second, slog.Group("rules", "added", 2))
	logger.Warn("a.toml\nERROR forged", "file", "my file", "error", errors.New("\x1b[2J"), "service", "")
	want := []string{
		"INFO synced node=a took=1s rules.added=2\n",
		`WARN "a.toml\nERROR forged" file="my file" error="\x1b[2J" service=""` + "\n",
		"",
	}
	lines := strings.SplitAfter(out.String(), "\n")
	if len(lines) != len(want) {
		t.Fatalf("got %q", lines)
	}
	for i := range want {
		if !strings.HasSuffix(lines[i], want[i]) {
			t.Errorf("got %q, want it to end in %q", lines[i], want[i])
		}
	}
}

func TestJournalEntryHasPriorityAndFields(t *testing.T) {
	sent := 0
	send := func(message string, p journal.Priority, fields map[string]string) error {
		sent++
		want := map[string]string{
			"SYSLOG_IDENTIFIER": "stillproxy", "STILLPROXY_FILE": "a\nPRIORITY=0", "STILLPROXY_PRIORITY": "0", "STILLPROXY_A_B": "1",
			"STILLPROXY_SERVICE": "shop/web",
		}
		if message != `rejected file="a\nPRIORITY=0" priority=0 a-b=1` || p != journal.PriErr || !maps.Equal(fields, want) {
			t.Errorf("got %q, priority %d, %q", message, p, fields)
		}
		return errors.New("the journal is down")
	}
	var stderr strings.Builder
	slog.New(handler{journal: send, text: log.New(&stderr, "", 0)}).Error("rejected", "file", "a\nPRIORITY=0", "priority", 0, "a-b", 1,
		Field("service", "shop/web"), Field("line", ""))
	if sent != 1 || !strings.Contains(stderr.String(), "ERROR rejected") {
		t.Errorf("sent %d entries, and standard error has %q", sent, stderr.String())
	}
}
