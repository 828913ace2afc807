package lab_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func to(network string, address netip.Addr, port uint16) lab.Flow {
	return lab.Flow{Network: network, To: netip.AddrPortFrom(address, port)}
}

func TestEveryNodeAndPodReachesEveryPod(t *testing.T) {
	t.Parallel()
	l := labtest.New(t, lab.Options{Backend: lab.NFT})
	late, err := l.AddPod(l.NodeB, "b3", 132)
	labtest.Check(t, err)
	_, err = l.AddMaster("master-2", 253)
	labtest.Check(t, err)
	pods := []*lab.Host{l.A1, l.A2, l.B1, l.B2, late}
	for _, client := range append(l.Nodes(), pods...) {
		for _, pod := range pods {
			for _, f := range []lab.Flow{to("udp", pod.IP, 8053), to("udp", pod.IP6, 8053), to("tcp", pod.IP, 8053), to("tcp", pod.IP6, 8053)} {
				labtest.Expect(t, client, f, pod.Name+":8053/kept")
			}
		}
	}
}

func TestOverlayMasqueradeLetsPodsReachTheLAN(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true})
		_, err := l.AddHost("db", 50)
		labtest.Check(t, err)
		labtest.Expect(t, l.A1, lab.TCP("10.62.66.254:9443"), "master:9443/rewritten")
		labtest.Expect(t, l.B1, lab.UDP("10.62.66.50:9000"), "db:9000/rewritten")
		if seen := l.Outside.Ask(lab.TCP("10.62.66.254:8080").From(lab.OutsideIP2)).Seen; seen != lab.OutsideIP2 {
			t.Errorf("the master saw %s, want %s", seen, lab.OutsideIP2)
		}
	})
}

func TestEchoStopsFallsSilentAndComesBack(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, h.Echo.Serve(7000))
	expect := func(want string) {
		t.Helper()
		for _, f := range []lab.Flow{lab.TCP("127.0.0.2:7000"), lab.UDP("127.0.0.2:7000"), lab.UDP("[::1]:7000")} {
			if want == "timeout" {
				f = f.Within(200 * time.Millisecond)
			}
			labtest.Expect(t, h, f, want)
		}
	}
	held := labtest.Hold(t, h, lab.TCP("127.0.0.1:7000"))
	labtest.Check(t, held.StartTraffic(time.Millisecond).Stop().Err())

	labtest.Check(t, h.Echo.Silence())
	expect("timeout")
	if _, err := h.Hold(lab.TCP("127.0.0.1:7000").Within(200 * time.Millisecond)); err == nil {
		t.Error("a silent server shook hands")
	}
	labtest.Check(t, h.Echo.Start())
	expect("host")

	h.Echo.Stop()
	expect("refused")
	if got := held.Ask(); got.Outcome != lab.Broken {
		t.Errorf("a connection to a stopped server: got %s", got)
	}
	if h.StartTraffic(lab.TCP("127.0.0.1:7000"), time.Millisecond).Stop().Err() == nil {
		t.Error("traffic to a stopped server counted no failure")
	}
	labtest.Check(t, h.Echo.Start())
	expect("host")
}

func TestToolsFollowTheBackend(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		h := labtest.NewHost(t, backend)
		version := labtest.Shell(t, h, "iptables --version")
		if strings.Contains(version, "nf_tables") != (backend != lab.Legacy) {
			t.Errorf("got %s", version)
		}
		labtest.Check(t, h.ReplaceTool("iptables", `uname -n; exec "$REAL" "$@"`))
		if got := labtest.Shell(t, h, "iptables --version"); got != "host\n"+version {
			t.Errorf("replaced: got %q", got)
		}
		labtest.Check(t, h.RestoreTool("iptables"))
		if got := labtest.Shell(t, h, "iptables --version"); got != version {
			t.Errorf("restored: got %q", got)
		}
	})
}

func TestInsideRunsTheWholeProcessInAHost(t *testing.T) {
	t.Parallel()
	labtest.EachBackendInside(t, func(t *testing.T, _ lab.Backend) {
		if name, err := os.Hostname(); name != "host" {
			t.Errorf("got host name %q, %v", name, err)
		}
	})
}

func TestCloseLeavesNoProcessOrFile(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	pid, err := h.PID()
	labtest.Check(t, err)
	process := fmt.Sprintf("/proc/%d", pid)
	its, err := os.Readlink(process + "/ns/net")
	labtest.Check(t, err)
	if ours, _ := os.Readlink("/proc/self/ns/net"); its == ours {
		t.Error("the host's process shares the test's namespace")
	}
	labtest.Check(t, h.Close())
	for _, path := range []string{process, h.Path()} {
		labtest.Eventually(t, func() error {
			if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
				return fmt.Errorf("%s is left (%v)", path, err)
			}
			return nil
		})
	}
	if h.Run("true") == nil {
		t.Error("a closed host ran a command")
	}
}

// Until it has started its program, a child holds a copy of every socket of this process.
func TestAClosedPortIsFreeWhileChildrenStart(t *testing.T) {
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, h.LiftICMPLimits(), h.Echo.Serve(8080))
	ctx, stop := context.WithCancel(t.Context())
	var starters sync.WaitGroup
	defer starters.Wait()
	defer stop()
	for range 4 {
		other := labtest.NewHost(t, lab.NFT)
		starters.Go(func() {
			for ctx.Err() == nil && other.Run("true") == nil {
			}
		})
	}
	flows := []lab.Flow{lab.TCP("127.0.0.1:8080"), lab.TCP("[::1]:8080"), lab.UDP("127.0.0.1:8080"), lab.UDP("[::1]:8080")}
	expect := func(want lab.Outcome) {
		for _, f := range flows {
			if got := h.Ask(f.FromPort(30080)); got.Outcome != want {
				t.Fatalf("%s: got %s, want %s", f, got, want)
			}
		}
	}
	for range 30 {
		expect(lab.Answered)
		h.Echo.Stop()
		expect(lab.Refused)
		labtest.Check(t, h.Echo.Start())
	}
}
