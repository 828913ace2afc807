package health

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/services"
)

// rig is a checker whose probes meet made-up endpoints, on synctest's clock.
type rig struct {
	*Checker
	t *testing.T

	mu            sync.Mutex
	faults        map[string]error // by IP address
	asked         map[string][]time.Time
	open, busiest int
	changes       int
	flows         []services.Flow
	answered      time.Time
}

var errRefused = errors.New("connection refused")

func withRig(t *testing.T, test func(t *testing.T, r *rig)) {
	synctest.Test(t, func(t *testing.T) { test(t, newRig(t)) })
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, faults: map[string]error{}, asked: map[string][]time.Time{}}
	r.Checker = New(&Clients{LastAnswer: r.lastAnswer, EachFlow: r.eachFlow}, func() { r.locked(func() { r.changes++ }) })
	r.probe = r.answer
	t.Cleanup(r.Close)
	return r
}

func (r *rig) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *rig) answer(ctx context.Context, p plan, _ *sourcePort) (err error) {
	r.locked(func() {
		ip := p.address.Addr().String()
		err, r.asked[ip] = r.faults[ip], append(r.asked[ip], time.Now())
		r.open++
		r.busiest = max(r.busiest, r.open)
	})
	defer r.locked(func() { r.open-- })
	if errors.Is(err, errSilent) {
		select {
		case <-time.After(p.timeout):
		case <-ctx.Done():
		}
	}
	return err
}

func (r *rig) fault(err error, ips ...string) {
	r.locked(func() {
		for _, ip := range ips {
			r.faults[ip] = err
		}
	})
}

func (r *rig) set(list ...*services.Service) {
	r.Set(services.NewCatalog(list, services.Cluster{}))
}

func (r *rig) out(name string) string {
	var ips []string
	for address := range r.Failing()[services.Name{Namespace: "default", Name: name}] {
		if address.IsValid() {
			ips = append(ips, address.Addr().String())
		}
	}
	slices.Sort(ips)
	return strings.Join(ips, " ")
}

// after lets time pass, and checks which endpoints of service "web" are then out.
func (r *rig) after(d time.Duration, want string) {
	r.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	if got := r.out("web"); got != want {
		r.t.Fatalf("failing: %q, want %q", got, want)
	}
}

func service(name string, ips ...string) *services.Service {
	check := services.DefaultHealthCheck(services.ProbeTCP)
	s := &services.Service{Name: services.Name{Namespace: "default", Name: name}, Ports: []services.Port{{Port: 80}}, HealthCheck: &check}
	for _, ip := range ips {
		s.Endpoints = append(s.Endpoints, services.Endpoint{Address: netip.MustParseAddr(ip)})
	}
	return s
}

func manyIPs(n int) []string {
	ips := make([]string, n)
	for i := range ips {
		ips[i] = fmt.Sprintf("10.1.%d.%d", i/250, i%250+1)
	}
	return ips
}

const (
	one, two, three = "10.0.0.1", "10.0.0.2", "10.0.0.3"
	moment          = 20 * time.Millisecond
)

func TestFallAndRiseCountResultsInARow(t *testing.T) {
	for results, want := range map[string]State{
		"": Unknown, "+": Up, "--": Unknown, "--+": Up, "---": Down,
		"+--+--": Up, "+---": Down, "---+": Down, "---+-+": Down, "---++": Up,
	} {
		var s standing
		for _, result := range results {
			s.record(map[rune]error{'-': errRefused}[result], pace{fall: 3, rise: 2}, time.Now())
		}
		if s.State != want {
			t.Errorf("after %q: %s, want %s", results, s.State, want)
		}
	}
}

func TestDeadEndpointIsOutInTimeAndComesBack(t *testing.T) {
	for _, timeout := range []time.Duration{300 * time.Millisecond, time.Second, 2500 * time.Millisecond, 10 * time.Second} {
		for _, fault := range []error{errRefused, errSilent} {
			withRig(t, func(t *testing.T, r *rig) {
				web := service("web", one, two)
				web.HealthCheck.Timeout = timeout
				r.set(web)
				r.after(5*time.Second+time.Millisecond, "") // just after a probe: the worst moment
				r.fault(fault, one)
				r.after(2*time.Second, "")
				r.after(time.Second+timeout+moment, one)
				status, _ := r.Status(web, &web.Endpoints[0])
				if status.State != Down || status.LastError != fault.Error() || time.Since(status.Since) > timeout+2*moment {
					t.Errorf("status: %+v", status)
				}
				if totals := r.Totals(); totals.Up != 1 || totals.Down != 1 || totals.Failures < 3 || totals.Probes <= totals.Failures {
					t.Errorf("totals: %+v", totals)
				}
				r.fault(nil, one)
				r.after(2*time.Second+timeout, "")
				r.after(time.Minute, "")
				r.locked(func() {
					if r.changes != 2 {
						t.Errorf("%d calls of onChange, want 2", r.changes)
					}
				})
			})
		}
	}
}

func TestProbesAreSharedAndSpread(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		ips := manyIPs(1000)
		named := service("api", ips...)
		named.HealthCheck.Port = 80
		r.set(service("web", ips...), named)
		r.after(10*time.Second-time.Millisecond, "")
		r.Close()
		batches := map[time.Time]int{}
		for _, ip := range ips {
			if len(r.asked[ip]) != 10 {
				t.Fatalf("%s was probed %d times in 10 intervals", ip, len(r.asked[ip]))
			}
			batches[r.asked[ip][5]]++
		}
		if largest := slices.Max(slices.Collect(maps.Values(batches))); largest > 50 {
			t.Errorf("%d of 1000 probes start together", largest)
		}
	})
}

func TestSilentEndpointsDoNotDelayOthers(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.slots = newSlots(40)
		silent := manyIPs(400)
		r.fault(errSilent, silent...)
		r.set(service("web", one, two), service("gone", silent...))
		// First while the silent ones are suspects, then when they are dead.
		for _, wait := range []time.Duration{12 * time.Second, 2 * time.Minute} {
			r.after(wait, "")
			r.fault(errRefused, one)
			r.after(3*time.Second+moment, one)
			r.fault(nil, one)
			r.after(2*time.Second+moment, "")
		}
		r.fault(errSilent, two)
		r.after(4*time.Second+moment, two)
		r.Close()
		if down := r.Totals().Down; down != 401 || r.busiest > 40 {
			t.Errorf("%d down, with up to %d probes at once", down, r.busiest)
		}
	})
}

func TestShortageIsNoVerdict(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.fault(errRefused, two)
		r.set(service("web", one, two))
		r.after(5*time.Second, two)
		r.fault(errShortage, one, two)
		r.after(time.Minute, two)
	})
}

func TestAddedEndpointWaitsWhileAnotherIsUp(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.set(service("web", one))
		r.after(time.Second, "")
		r.fault(errSilent, two)
		web := service("web", one, two, three)
		web.HealthCheck.Fall = 100
		r.set(web)
		if status, _ := r.Status(web, &web.Endpoints[1]); status.State != Waiting {
			t.Errorf("the added endpoint is %s", status.State)
		}
		r.after(moment, two)
		r.set(service("web", one, two, three))
		r.after(0, two)
		r.set(service("web", two))
		r.after(0, "")
	})
}

func TestDeathOfAWaitingEndpointIsAnnounced(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.fault(errRefused, two)
		r.set(service("web", one))
		r.after(time.Second, "")
		r.set(service("web", one, two))
		r.after(time.Minute, two)
		r.Close()
		if r.changes != 1 {
			t.Errorf("%d calls of onChange, want 1", r.changes)
		}
	})
}

func TestUnknownEndpointCountsAsUp(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		unchecked := service("web", one, two)
		unchecked.HealthCheck = nil
		r.fault(errSilent, two)
		r.set(service("api", one), unchecked)
		r.after(time.Second, "")
		r.set(service("api", one), service("web", one, two), service("new", one, two))
		r.after(time.Second, "")
		if out := r.out("new"); out != "" {
			t.Errorf("a new service has %s out", out)
		}
	})
}

func TestEndpointMarkedDownIsNotProbed(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web := service("web", one, two)
		web.Endpoints[1].State = services.Down
		r.set(web)
		r.after(5*time.Second, "")
		if _, probed := r.Status(web, &web.Endpoints[1]); probed || r.Totals().Up != 1 {
			t.Errorf("totals: %+v", r.Totals())
		}
		r.fault(errSilent, two)
		r.set(service("web", one, two))
		r.after(0, two)
	})
}

func TestReloadDoesNotBringBackTheDead(t *testing.T) {
	for name, edit := range map[string]func(*rig, *services.Service){
		"nothing":          func(*rig, *services.Service) {},
		"interval":         func(_ *rig, s *services.Service) { s.HealthCheck.Interval = time.Minute },
		"type":             func(_ *rig, s *services.Service) { s.HealthCheck.Type = services.ProbeHTTP },
		"port":             func(_ *rig, s *services.Service) { s.HealthCheck.Port = 81 },
		"gone for a while": func(r *rig, _ *services.Service) { r.set(); r.after(time.Minute, "") },
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(_ *testing.T, r *rig) {
				r.fault(errRefused, two)
				r.set(service("web", one, two))
				r.after(5*time.Second, two)
				web := service("web", one, two)
				edit(r, web)
				r.set(web)
				r.after(0, two)
				r.fault(nil, two)
				r.after(2*web.HealthCheck.Interval+moment, "")
			})
		})
	}
}

func TestRemovedServiceIsLeftAlone(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.fault(errSilent, two)
		r.set(service("web", one, two))
		r.after(5*time.Second, two)
		handedOn := r.Failing()
		r.set()
		r.after(time.Second, "")
		before := r.Totals()
		r.after(memorySpan, "")
		r.set()
		if after := r.Totals(); after != before || after.Up+after.Down != 0 || len(handedOn) != 1 {
			t.Errorf("totals went from %+v to %+v; the old map is %v", before, after, handedOn)
		}
		if saved := string(r.Export()); saved != "" {
			t.Errorf("still remembered: %s", saved)
		}
	})
}

func TestRestartKeepsStatuses(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.fault(errRefused, two)
		r.fault(errShortage, three)
		r.set(service("web", one, two))
		r.after(5*time.Second, two)
		web := service("web", one, two, three)
		r.set(web)
		saved := r.Export()
		r.fault(errSilent, two)
		r.after(time.Minute, two+" "+three)
		if now := r.Export(); !bytes.Equal(now, saved) {
			t.Errorf("with no new status, the export went from %s to %s", saved, now)
		}

		next := newRig(t)
		next.fault(errShortage, one, two, three)
		if err := next.Restore(saved); err != nil {
			t.Fatal(err)
		}
		next.set() // the sources may be unreadable at first
		next.set(web)
		next.after(0, two+" "+three)
		was, _ := r.Status(web, &web.Endpoints[1])
		if is, _ := next.Status(web, &web.Endpoints[1]); is.State != Down || !is.Since.Equal(was.Since) {
			t.Errorf("the status was %+v and is %+v", was, is)
		}
		if err := newRig(t).Restore(saved[:len(saved)/2]); err == nil {
			t.Error("half an export was accepted")
		}
	})
}

func TestRestoreReadsTheFirstFormat(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		err := r.Restore([]byte(`{"verdicts":[
			{"type":"tcp","address":"10.0.0.2:80","state":"down","since":"2026-01-02T03:04:05Z","error":"connection refused"},
			{"type":"grpc","address":"10.0.0.1:80","state":"down","since":"2026-01-02T03:04:05Z"}]}`))
		if err != nil {
			t.Fatal(err)
		}
		r.set(service("web", one, two))
		r.after(0, two)
	})
}

func TestASlowProbeDoesNotOverruleALaterOne(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web := service("web", one)
		web.HealthCheck.Timeout, web.HealthCheck.Fall = 5*time.Second, 2
		r.set(web)
		r.after(1500*time.Millisecond, "")
		r.fault(errSilent, one) // for one probe, which ends at 7 s
		r.after(time.Second, "")
		r.fault(nil, one)
		r.after(10*time.Second, "")
		if status, _ := r.Status(web, &web.Endpoints[0]); status.LastError != "" {
			t.Errorf("status: %+v", status)
		}
	})
}
