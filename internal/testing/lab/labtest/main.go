package labtest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	binaryVariable   = "STILLPROXY_TEST_BINARY"
	isolatedVariable = "STILLPROXY_TEST_ISOLATED"
)

// buildDir holds the binary. Main sets it before any test runs.
var buildDir string

// Main is the TestMain of a package that uses the lab. It runs the tests in a network namespace
// that has only loopback, so that no mistake in them can touch the machine's firewall or routes.
func Main(m interface{ Run() int }) {
	err := isolate()
	if err == nil {
		buildDir, err = os.MkdirTemp("", "labtest-")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "labtest:", err)
		os.Exit(1)
	}
	code := m.Run()
	os.RemoveAll(buildDir)
	os.Exit(code)
}

// isolate starts the process over inside a new namespace, since only then are all threads in it.
func isolate() error {
	if os.Getenv(isolatedVariable) != "" {
		return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
	}
	if privilege() != nil {
		return nil // Each test that needs the lab says so.
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if os.Getenv(binaryVariable) == "" {
		// The last chance to fetch what the binary needs. Its build reports anything missing.
		_ = exec.Command("go", "mod", "download").Run()
	}
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return err
	}
	return syscall.Exec(self, os.Args, append(os.Environ(), isolatedVariable+"=1"))
}

// privilege says why network namespaces cannot be made, if so.
var privilege = sync.OnceValue(func() error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread and its namespace end here.
		result <- unix.Unshare(unix.CLONE_NEWNET)
	}()
	if err := <-result; err != nil {
		return fmt.Errorf("network namespaces need root: %w", err)
	}
	return nil
})

// Binary returns the path of stillproxy: $STILLPROXY_TEST_BINARY, or else a build made once for
// this process, with the race detector if the test has it.
func Binary(t testing.TB) string {
	t.Helper()
	path, err := binary()
	Check(t, err)
	return path
}

var binary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv(binaryVariable); path != "" {
		return path, nil
	}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return build("stillproxy", "CGO_ENABLED=1", "-race")
	}
	return staticBinary()
})

// StaticBinary returns the path of stillproxy built as it is shipped, with CGO_ENABLED=0.
func StaticBinary(t testing.TB) string {
	t.Helper()
	path, err := staticBinary()
	Check(t, err)
	return path
}

var staticBinary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("STILLPROXY_TEST_STATIC_BINARY"); path != "" {
		return path, nil
	}
	return build("stillproxy-static", "CGO_ENABLED=0", "-trimpath")
})

func build(name, cgo string, flags ...string) (string, error) {
	if buildDir == "" {
		return "", errors.New("this package's TestMain must call labtest.Main")
	}
	path := filepath.Join(buildDir, name, "stillproxy")
	cmd := exec.Command("go", slices.Concat([]string{"build", "-o", path}, flags, []string{"."})...)
	cmd.Dir, cmd.Env = Root(), append(os.Environ(), cgo)
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building stillproxy: %w\n%s", err, output)
	}
	return path, nil
}

// Root returns the path of a file in the source tree, or of the tree itself.
func Root(elem ...string) string {
	_, self, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(self), "..", "..", "..", "..", filepath.Join(elem...))
}
