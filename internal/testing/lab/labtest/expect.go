package labtest

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
)

// Check ends the test on any error.
func Check(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// Eventually waits until check returns nil, and otherwise ends the test with its last error.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	Check(t, lab.Await(check))
}

// Shell runs a script that must succeed inside a host, and returns its output.
func Shell(t testing.TB, h *lab.Host, script string) string {
	t.Helper()
	output, err := h.Shell(script)
	Check(t, err)
	return output
}

// Stillproxy runs a command that must succeed, and returns its standard output.
func Stillproxy(t testing.TB, h *lab.Host, args ...string) string {
	t.Helper()
	result := h.Stillproxy(args...)
	Check(t, result.Err)
	return result.Stdout
}

// Start starts the daemon on a host, and waits until it is ready.
func Start(t testing.TB, h *lab.Host, flags ...string) *lab.Daemon {
	t.Helper()
	d, err := h.StartDaemon(flags...)
	Check(t, err)
	return d
}

// Hold opens a flow that stays open until the test ends.
func Hold(t testing.TB, h *lab.Host, f lab.Flow) *lab.Conn {
	t.Helper()
	conn, err := h.Hold(f)
	Check(t, err)
	t.Cleanup(conn.Close)
	return conn
}

// Expect checks what new flows from a host meet; see Meets.
func Expect(t testing.TB, h *lab.Host, f lab.Flow, want string) {
	t.Helper()
	if err := Meets(h, f, want); err != nil {
		t.Error(err)
	}
}

// Await waits until new flows from a host meet what is wanted; see Meets.
func Await(t testing.TB, h *lab.Host, f lab.Flow, want string) {
	t.Helper()
	if f.Timeout == 0 {
		f = f.Within(time.Second) // A flow that is lost before the change must not hold up the next try.
	}
	Eventually(t, func() error { return Meets(h, f, want) })
}

// Meets samples new flows, and returns an error unless they meet exactly what is wanted, in sorted
// order: answers ("a1:8080/rewritten b1:8080/kept"), only backends ("a1 b1"), or an outcome
// ("refused"). It makes enough flows to miss one of evenly used backends less than once in 10⁸.
func Meets(h *lab.Host, f lab.Flow, want string) error {
	flows := 20 * len(strings.Fields(want))
	if want == string(lab.Refused) || want == string(lab.Unreachable) {
		flows = 2 // The kernel sends a client six ICMP errors in a burst, then one a second.
	}
	if want == string(lab.Timeout) && f.Timeout == 0 {
		f = f.Within(1500 * time.Millisecond) // long enough for a second SYN
	}
	sample := h.Sample(f, flows)
	got := sample.Backends()
	if strings.Contains(want, ":") {
		got = sample.String()
	}
	if got != want {
		return fmt.Errorf("%s to %s: got %q, want %q", h.Name, f, got, want)
	}
	return nil
}
