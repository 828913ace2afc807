package takeover

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const holdVariable = "STILLPROXY_TEST_HOLD"

// TestHoldAsNobody is the process that holdAsNobody starts.
func TestHoldAsNobody(t *testing.T) {
	name := os.Getenv(holdVariable)
	if name == "" {
		t.Skip("a part of other tests")
	}
	const nobody = 65534
	labtest.Check(t, syscall.Setuid(nobody))
	if strings.HasPrefix(name, "@") {
		listener, err := net.Listen("unix", name)
		labtest.Check(t, err)
		defer listener.Close()
	} else {
		file, err := os.Open(name)
		labtest.Check(t, err)
		defer file.Close()
		labtest.Check(t, unix.Flock(int(file.Fd()), unix.LOCK_SH))
	}
	fmt.Println("held")
	_, _ = os.Stdin.Read(make([]byte, 1)) // until the test closes it
}

// holdAsNobody has an unprivileged process in the host hold an abstract socket or lock a file.
func holdAsNobody(t *testing.T, h *lab.Host, name string) (release func()) {
	self, err := os.Executable()
	input, keep, inputErr := os.Pipe()
	said, output, outputErr := os.Pipe()
	labtest.Check(t, err, inputErr, outputErr)
	cmd := h.Command(self, "-test.run=^TestHoldAsNobody$")
	cmd.Env, cmd.Stdin, cmd.Stdout = append(cmd.Env, holdVariable+"="+name), input, output
	labtest.Check(t, cmd.Start(), input.Close(), output.Close())
	release = sync.OnceFunc(func() { _, _, _ = keep.Close(), cmd.Wait(), said.Close() })
	t.Cleanup(release)
	if line, _ := bufio.NewReader(said).ReadString('\n'); line != "held\n" {
		t.Fatalf("nobody does not hold %s: %s", name, line)
	}
	return release
}

func TestOneWriterWhileAUserHoldsTheSocket(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := shopLab(t, backend)
		node := l.NodeA
		labtest.Check(t, node.WriteSource("extra.toml", extra("172.20.10.131")))
		holdAsNobody(t, node, "@stillproxy")
		daemon := labtest.Start(t, node)
		elsewhere := filepath.Join(t.TempDir(), "stillproxy.toml")
		labtest.Check(t, os.WriteFile(elsewhere, fmt.Appendf(nil, "run_dir = %q\nstate_dir = %q\n", t.TempDir(), t.TempDir()), 0o600))
		for _, command := range []string{"cleanup", "apply", "run"} {
			labtest.Check(t, contains(node.Stillproxy(command, "--config", elsewhere).Stderr, fmt.Sprintf("another stillproxy (process %d)", daemon.PID())))
		}
		labtest.Stillproxy(t, node, "status", "--config", elsewhere)
		labtest.Expect(t, l.A1, extraFlow, "b2:8080/kept")
		// Each namespace has a writer of its own.
		labtest.Stillproxy(t, l.NodeB, "cleanup")

		daemon.Kill()
		labtest.Start(t, node)
	})
}

func TestWritesGoOnWhileAUserLocksTheXtablesFile(t *testing.T) {
	t.Parallel()
	l := shopLab(t, lab.Legacy)
	lock := filepath.Join(readableDir(t), "xtables.lock")
	l.NodeA.Setenv("XTABLES_LOCKFILE", lock)
	labtest.Check(t, os.WriteFile(lock, nil, 0o644), os.Chmod(lock, 0o644), l.NodeA.WriteSource("extra.toml", extra("172.20.10.131")))

	// Root's lock is waited for, and its file stays.
	file, err := os.Open(lock)
	labtest.Check(t, err)
	labtest.Check(t, unix.Flock(int(file.Fd()), unix.LOCK_EX))
	labtest.Check(t, contains(l.NodeA.Stillproxy("apply").Stderr, "xtables lock"), file.Close())

	holdAsNobody(t, l.NodeA, lock)
	labtest.Stillproxy(t, l.NodeA, "apply")
	labtest.Expect(t, l.A1, extraFlow, "b2:8080/kept")
}

func TestWritesGoOnWhileAUserHoldsTheXtablesSocket(t *testing.T) {
	t.Parallel()
	script, err := os.ReadFile("testdata/iptables-1.4.21.sh")
	labtest.Check(t, err)
	l := shopLab(t, lab.Legacy)
	for _, tool := range []string{"iptables", "iptables-save", "iptables-restore"} {
		labtest.Check(t, l.NodeA.ReplaceTool(tool, "BUILD=upstream\n"+string(script)))
	}
	labtest.Check(t, l.NodeA.WriteSource("extra.toml", extra("172.20.10.131")))
	holdAsNobody(t, l.NodeA, "@xtables")
	labtest.Stillproxy(t, l.NodeA, "apply")
	labtest.Expect(t, l.A1, extraFlow, "b2:8080/kept")
}

func readableDir(t *testing.T) string {
	dir := t.TempDir()
	labtest.Check(t, errors.Join(os.Chmod(dir, 0o755), os.Chmod(filepath.Dir(dir), 0o755)))
	return dir
}
