package daemon

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/source"
	"stillproxy/internal/testing/fixtures/churn"
	"stillproxy/services"
)

var errLocked = errors.New("locked")

func TestOnlyWhatChangedReachesTheBackEnd(t *testing.T) {
	run(t, nil, func(r *rig) {
		r.expect("ok", "all verified")
		r.set(service(1, 1), service(2, 3), service(3))
		r.expect("ok", "s2 s3")
		moved := service(1, 1)
		moved.Origin.Line = 7
		r.set(moved)
		r.expect("ok", "")
		if got := r.report(); got.ServiceCount != 3 || got.EndpointCount != 2 || got.Revision != r.Latest().Catalog.Revision() {
			t.Errorf("the report is %+v", got)
		}
	})
}

func TestAFailedWriteIsTriedAgainWithAllThatCameSince(t *testing.T) {
	run(t, nil, func(r *rig) {
		r.with(func() { r.syncs, r.failure = nil, errLocked })
		r.set(service(1, 5))
		time.Sleep(2 * time.Second)
		r.expect("failing", "failed, failed, failed, failed") // at 0, 0.25, 0.75 and 1.75 s
		if problem := r.report().Problems[0].Message; !strings.Contains(problem, "locked") {
			t.Errorf("the problem is %q", problem)
		}
		r.with(func() { r.failure = nil })
		r.set(service(2, 5))
		r.expect("ok", "s1 s2")
	})
}

func TestOnlyALongFailureMakesTheNodeUnhealthy(t *testing.T) {
	run(t, nil, func(r *rig) {
		r.with(func() { r.failure = errLocked })
		r.set(service(1, 5))
		for _, overdue := range []bool{false, true} {
			time.Sleep(40 * time.Second)
			if until := r.shown.Load().healthyUntil; until.IsZero() || time.Now().After(until) != overdue {
				t.Errorf("overdue is not %v", overdue)
			}
		}
	})
}

func TestTheDaemonIsNotReadyBeforeItsFirstWrite(t *testing.T) {
	run(t, func(m *machine, _ *source.Result) { m.failure = errLocked }, func(r *rig) {
		if r.expect("failing", "failed"); r.shown.Load().ready {
			t.Error("it is ready")
		}
		r.with(func() { r.failure = nil })
		time.Sleep(firstRetry)
		if r.expect("ok", "all"); !r.shown.Load().ready {
			t.Error("it is not ready")
		}
	})
}

func TestWithNothingValidTheKernelIsLeftAlone(t *testing.T) {
	broken := func(_ *machine, first *source.Result) {
		first.Nothing, first.Conditions = true, []conditions.Condition{{File: "a.toml", Message: "bad"}}
	}
	run(t, broken, func(r *rig) {
		time.Sleep(time.Minute)
		r.expect("degraded", "")
		r.save(func(next *source.Result) { next.Nothing, next.Conditions = false, nil })
		r.expect("ok", "all")
	})
}

func TestDriftIsRepairedWithinAPulseAndLookedForWithinThePeriod(t *testing.T) {
	run(t, nil, func(r *rig) {
		r.with(func() { r.syncs, r.drifted = nil, true })
		time.Sleep(pulse)
		r.expect("ok", "repaired")
		time.Sleep(20 * time.Second)
		r.expect("ok", "")
		time.Sleep(10 * time.Second)
		r.expect("ok", "verified")
		r.save(func(next *source.Result) { next.Settings = settings(t, "sync_period = '2s'") })
		time.Sleep(2 * time.Second)
		r.expect("ok", "verified")
	})
}

func TestABurstOfLinkEventsCostsOneSurvey(t *testing.T) {
	run(t, nil, func(r *rig) {
		r.with(func() { r.syncs, r.surveys, r.addrs = nil, 0, []netip.Addr{netip.MustParseAddr("172.20.0.2")} })
		for range 20 {
			r.hostChanged.Send()
			time.Sleep(time.Millisecond)
		}
		time.Sleep(hostPause)
		// The endpoint of s2 is now local.
		if r.expect("ok", "host s2"); r.surveys != 1 {
			t.Errorf("%d surveys", r.surveys)
		}
	})
}

func TestAReloadEndsWhenTheRulesHaveBeenReadBack(t *testing.T) {
	run(t, nil, func(r *rig) {
		r.with(func() { r.syncs, r.reading = nil, true })
		done := make(chan error, 1)
		go func() { done <- r.reload(r.t.Context(), false) }()
		time.Sleep(5 * time.Second)
		if r.expect("ok", "verified"); len(done) > 0 {
			t.Fatal("it ended early")
		}
		r.with(func() { r.reading = false })
		r.resync.Send()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
}

func TestAnotherProxyModeGetsEveryService(t *testing.T) {
	run(t, nil, func(r *rig) {
		r.save(func(next *source.Result) {
			other := *next.Settings
			other.ProxyMode, next.Settings = config.NFTables, &other
		})
		if r.expect("ok", "all verified, all"); !reflect.DeepEqual(r.modes, []config.ProxyMode{config.IPTables, config.NFTables}) {
			t.Errorf("the back ends were %v", r.modes)
		}
	})
}

func TestAnyRunOfChangesAndFailuresAddsUpToTheWholePlan(t *testing.T) {
	run(t, nil, func(r *rig) {
		random := rand.New(rand.NewPCG(1, 2))
		world := churn.NewWorld(random, 40)
		for step := range 200 {
			fails := random.IntN(4) == 0
			r.with(func() {
				if r.failure = nil; fails {
					r.failure = errLocked
				}
			})
			var list []*services.Service
			for _, s := range world.Step().Services() {
				// The one fake kernel holds one family, and nothing may be probed.
				ipv4 := *s
				ipv4.ClusterIPs, ipv4.HealthCheck = nil, nil
				if ip, served := s.ClusterIP(services.IPv4); served {
					ipv4.ClusterIPs = []netip.Addr{ip}
				}
				ipv4.HealthCheckNodePort = 0
				ipv4.Endpoints = slices.DeleteFunc(slices.Clone(s.Endpoints), func(e services.Endpoint) bool { return e.Address.Is6() })
				list = append(list, &ipv4)
			}
			r.save(func(next *source.Result) { next.Catalog = services.NewCatalog(list, services.Cluster{}) })
			want := map[services.Name]*plan.Service{}
			for s := range plan.New(services.IPv4, r.Latest().Catalog, nil, plan.Host{MarkBit: r.Latest().Settings.MasqueradeBit}).Services() {
				want[s.Name] = s
			}
			r.with(func() {
				if !fails && !reflect.DeepEqual(r.kernel, want) {
					t.Fatalf("step %d: the kernel differs from a full plan", step)
				}
			})
		}
		time.Sleep(2 * time.Second)
	})
}

func TestOneSlowLookDoesNotHideAFullAffinityList(t *testing.T) {
	run(t, func(m *machine, _ *source.Result) { m.wait = 5 * time.Second }, func(r *rig) {
		go r.watchAffinity(r.t.Context())
		time.Sleep(10 * time.Second)
		r.with(func() { r.full = []conditions.Condition{{Code: backend.AffinityFull, Message: "a set is full"}} })
		// The kernel remembers for a minute that a client found no room.
		time.Sleep(45 * time.Second)
		synctest.Wait()
		if warnings := r.report().Warnings; !strings.Contains(fmt.Sprint(warnings), "a set is full") {
			t.Errorf("the warnings are %v", warnings)
		}
	})
}
