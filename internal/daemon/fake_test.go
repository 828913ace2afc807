package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/source"
	"stillproxy/internal/source/store"
	"stillproxy/route"
	"stillproxy/services"
)

// machine stands for the files, the host and its kernel.
type machine struct {
	updates chan *source.Result
	latest  atomic.Pointer[source.Result]

	mu      sync.Mutex
	kernel  map[services.Name]*plan.Service // what the changes add up to
	syncs   []string                        // those that changed or verified something
	surveys int
	addrs   []netip.Addr
	failure error
	drifted bool
	reading bool
	modes   []config.ProxyMode
	full    []conditions.Condition
	wait    time.Duration // of the next look at the affinity lists
}

func (m *machine) with(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

func (m *machine) Updates() <-chan *source.Result  { return m.updates }
func (m *machine) Latest() *source.Result          { return m.latest.Load() }
func (m *machine) Stalled() []conditions.Condition { return nil }

func (m *machine) Reload(context.Context, bool) (*source.Result, error) { return m.Latest(), nil }

func (m *machine) EndRollback(context.Context) (*source.Result, error) { return m.Latest(), nil }
func (m *machine) Remembered() *source.Result                          { return nil }

func (m *machine) Rollback(context.Context, []store.Version, func(before, after *source.Result) error) (*source.Result, error) {
	return m.Latest(), nil
}

func (m *machine) Survey(dataplane.Input) (host *dataplane.Host, _ error) {
	m.with(func() {
		m.surveys++
		host = &dataplane.Host{Net: &route.Host{}, Locality: services.Locality{Addresses: m.addrs}}
	})
	return host, nil
}

func (m *machine) Backend(mode config.ProxyMode, family services.Family) backend.Backend {
	if family == services.IPv4 {
		m.with(func() { m.modes = append(m.modes, mode) })
	}
	return m
}

func (*machine) SetRoutes(*dataplane.Host, []services.Family) (route.Outcome, error) {
	return route.Outcome{}, nil
}

func (*machine) DeleteConnections(services.Family, func(services.Flow) bool) (int, error) {
	return 0, nil
}

func (*machine) Close()                                {}
func (*machine) Present(context.Context) (bool, error) { return false, nil }
func (*machine) Conditions() []conditions.Condition    { return nil }
func (*machine) Refused() (uint64, error)              { return 0, nil }

func (m *machine) FullAffinity(*plan.Plan) (full []conditions.Condition) {
	var wait time.Duration
	m.with(func() { full, wait, m.wait = m.full, m.wait, 0 })
	time.Sleep(wait)
	return full
}

func (*machine) Counters(context.Context, []*services.Service) (backend.Counts, error) {
	return nil, nil
}

func (m *machine) Drifted() (drifted bool) {
	m.with(func() { drifted = m.drifted })
	return drifted
}

func (m *machine) Checking() (reading bool) {
	m.with(func() { reading = m.reading })
	return reading
}

func (m *machine) Sync(_ context.Context, change plan.Delta, verify bool) (w backend.Written, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.failure != nil {
		m.syncs = append(m.syncs, "failed")
		return w, m.failure
	}
	var words []string
	if change.From == nil {
		m.kernel, words = map[services.Name]*plan.Service{}, []string{"all"}
		for s := range change.To.Services() {
			m.kernel[s.Name] = s
		}
	} else if change.HostChanged() {
		words = []string{"host"}
	}
	for _, c := range change.Services {
		if words, m.kernel[c.Name] = append(words, c.Name.Name), c.After; c.After == nil {
			delete(m.kernel, c.Name)
		}
	}
	if w.Chains = len(words); verify && m.drifted {
		m.drifted, w.Repaired, words = false, 1, append(words, "repaired")
	} else if verify {
		words = append(words, "verified")
	}
	if words != nil {
		m.syncs = append(m.syncs, strings.Join(words, " "))
	}
	return w, nil
}

// rig is a daemon on a machine, in a synctest bubble.
type rig struct {
	*daemon
	*machine
	t *testing.T
}

func settings(tb testing.TB, text string) *config.Settings {
	tb.Helper()
	s, _, problems := config.Parse(tb.TempDir()+"/stillproxy.toml", []byte("state_dir = 'state'\nflannel_env = 'none'\nhealthz_address = ''\nmetrics_address = ''\n"+text), nil)
	if len(problems) > 0 {
		tb.Fatal(problems)
	}
	return s
}

func service(n int, endpoints ...byte) *services.Service {
	s := &services.Service{
		Name:       services.Name{Namespace: "shop", Name: fmt.Sprint("s", n)},
		ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})},
		Ports:      []services.Port{{Port: 80}},
	}
	for _, e := range endpoints {
		s.Endpoints = append(s.Endpoints, services.Endpoint{Address: netip.AddrFrom4([4]byte{172, 20, 0, e})})
	}
	return s
}

// run gives the test a daemon that has had its first go at two services. prepare may be nil.
func run(t *testing.T, prepare func(*machine, *source.Result), test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		m := &machine{updates: make(chan *source.Result, 1)}
		first := &source.Result{Settings: settings(t, ""), Catalog: services.NewCatalog([]*services.Service{service(1, 1), service(2, 2)}, services.Cluster{})}
		if prepare != nil {
			prepare(m, first)
		}
		m.latest.Store(first)
		ctx, cancel := context.WithCancel(t.Context())
		d := newDaemon(slog.New(slog.DiscardHandler), source.Options{})
		stop := d.start(ctx, m, first, m)
		var loop sync.WaitGroup
		loop.Go(func() { d.loop(ctx) })
		defer func() {
			cancel()
			loop.Wait()
			stop()
		}()
		synctest.Wait()
		test(&rig{d, m, t})
	})
}

// save hands the daemon an edited copy of what the files last said.
func (r *rig) save(edit func(*source.Result)) {
	next := *r.Latest()
	edit(&next)
	r.latest.Store(&next)
	r.updates <- &next
	synctest.Wait()
}

func (r *rig) set(list ...*services.Service) {
	r.save(func(next *source.Result) { next.Catalog = next.Catalog.With(list, nil) })
}

// expect compares the state, and the syncs since the last call.
func (r *rig) expect(state, syncs string) {
	r.t.Helper()
	synctest.Wait()
	r.with(func() {
		r.t.Helper()
		if got := strings.Join(r.syncs, ", "); got != syncs || string(r.report().State) != state {
			r.t.Errorf("%s after %q, want %s after %q", r.report().State, got, state, syncs)
		}
		r.syncs = nil
	})
}

func (d *daemon) report() *control.Report { return &d.shown.Load().report }
