// Package labtest joins the lab to the testing package:
//
//	func TestMain(m *testing.M) { labtest.Main(m) }
//
//	func TestPodReachesService(t *testing.T) {
//		labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
//			l := labtest.New(t, lab.Options{Backend: backend})
//			labtest.Check(t, l.NodeA.WriteSource("web.toml", services))
//			labtest.Start(t, l.NodeA)
//			labtest.Expect(t, l.A1, lab.TCP("172.21.1.1:80"), "b1:8080/kept b2:8080/kept")
//		})
//	}
//
// Labs close with their test. A test that fails shows its daemons' logs, and a data race or a
// panic in the binary fails it. Without root or a tool, a test is skipped, unless CI is set.
// The test cache does not notice a change to the binary's sources: use -count=1.
package labtest

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
)

// New builds the cluster for one test.
func New(t testing.TB, opts lab.Options) *lab.Lab {
	t.Helper()
	l, err := lab.New(prepare(t, opts))
	Check(t, err)
	t.Cleanup(func() { finish(t, l.Hosts()...) })
	return l
}

// NewFront builds two nodes in front of a LAN of servers, for one test.
func NewFront(t testing.TB, backend lab.Backend) *lab.Front {
	t.Helper()
	f, err := lab.NewFront(prepare(t, lab.Options{Backend: backend}))
	Check(t, err)
	t.Cleanup(func() { finish(t, f.Hosts()...) })
	return f
}

// NewHost makes a bare host, named "host", for one test.
func NewHost(t testing.TB, backend lab.Backend) *lab.Host {
	t.Helper()
	h, err := lab.NewHost("host", prepare(t, lab.Options{Backend: backend}))
	Check(t, err)
	t.Cleanup(func() { finish(t, h) })
	return h
}

func prepare(t testing.TB, opts lab.Options) lab.Options {
	t.Helper()
	NeedRoot(t)
	_, err := opts.Backend.Program()
	Need(t, err)
	if opts.Binary == nil {
		opts.Binary = binary
	}
	return opts
}

var crash = regexp.MustCompile(`(?m)^(panic|fatal error): `)

func finish(t testing.TB, hosts ...*lab.Host) {
	for _, h := range hosts {
		if reports, err := h.RaceReports(); err != nil || reports != "" {
			t.Errorf("race reports on %s (%v):\n%s", h.Name, err, reports)
		}
		for _, d := range h.Daemons() {
			if crash.MatchString(d.Log()) {
				t.Errorf("a daemon on %s crashed", h.Name)
			}
		}
	}
	for _, h := range hosts {
		if daemons := h.Daemons(); t.Failed() {
			for _, d := range daemons[max(0, len(daemons)-3):] {
				log := d.Log()
				t.Logf("log of daemon %d on %s:\n%s", d.PID(), h.Name, log[max(0, len(log)-16<<10):])
			}
		}
		if err := h.Close(); err != nil {
			t.Error(err)
		}
	}
}

// EachBackend runs a parallel subtest for each back end.
func EachBackend(t *testing.T, test func(t *testing.T, backend lab.Backend)) {
	each(t, lab.Backends, test)
}

// EachVariant is EachBackend for what concerns only iptables mode.
func EachVariant(t *testing.T, test func(t *testing.T, backend lab.Backend)) {
	each(t, lab.Variants, test)
}

func each(t *testing.T, backends []lab.Backend, test func(t *testing.T, backend lab.Backend)) {
	for _, backend := range backends {
		t.Run(string(backend), func(t *testing.T) {
			t.Parallel()
			test(t, backend)
		})
	}
}

// EachBackendInside is EachBackend for code that runs in the test's own process. Each subtest runs
// in a copy of the process that lives wholly inside a bare host, with that host's environment.
// Whatever the test does before this call is done again there.
func EachBackendInside(t *testing.T, test func(t *testing.T, backend lab.Backend)) {
	Inside(t, lab.Backends, test)
}

// Inside is EachBackendInside for some of the back ends.
func Inside(t *testing.T, backends []lab.Backend, test func(t *testing.T, backend lab.Backend)) {
	const insideVariable = "STILLPROXY_TEST_INSIDE"
	each(t, backends, func(t *testing.T, backend lab.Backend) {
		if os.Getenv(insideVariable) == t.Name() {
			test(t, backend)
			return
		}
		self, err := os.Executable()
		Check(t, err)
		h := NewHost(t, backend)
		h.Setenv(insideVariable, t.Name())
		h.Setenv(isolatedVariable, "1")
		pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
		result := h.Command(self, "-test.v", "-test.run", pattern).Result()
		Check(t, result.Err)
		if !strings.Contains(result.Stdout, "--- PASS: "+t.Name()+" ") {
			Need(t, fmt.Errorf("the test did not run inside its host:\n%s", result.Stdout))
		}
	})
}

// UseEnv gives this process a host's environment for the rest of a test that is not parallel.
// Code that is called inside Host.Do then finds the host's back end.
func UseEnv(t testing.TB, h *lab.Host) {
	for _, variable := range h.Env() {
		key, value, _ := strings.Cut(variable, "=")
		t.Setenv(key, value)
	}
}

// Need skips the test for the reason given, if any. When CI is set it fails the test instead.
func Need(t testing.TB, missing error) {
	t.Helper()
	if missing == nil {
		return
	}
	if os.Getenv("CI") != "" {
		t.Fatal(missing)
	}
	t.Skip(missing)
}

// NeedRoot is Need for the privilege to make network namespaces.
func NeedRoot(t testing.TB) {
	t.Helper()
	Need(t, privilege())
}

// NeedTools is Need for programs.
func NeedTools(t testing.TB, names ...string) {
	t.Helper()
	for _, name := range names {
		_, err := lab.LookPath(name)
		Need(t, err)
	}
}
