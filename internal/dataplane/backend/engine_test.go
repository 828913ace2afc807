package backend

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"testing"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// fakeKernel holds one object for each service, whose text is the service's targets.
type fakeKernel struct {
	Driver
	plan    *plan.Plan
	objects Objects
	read    Objects
	changed Scope
	// gate holds up the end of a read, and readErr fails it.
	gate    chan struct{}
	readErr error
	reads   int
	// fails makes a write fail after some of its objects.
	fails   func() bool
	counts  Counts
	counted func() // runs after the counters were read
}

func objectsOf(list ...*plan.Service) Objects {
	objects := Objects{}
	for _, s := range list {
		if s != nil {
			objects[Key{Name: s.Name.Name}] = Object{Text: fmt.Sprint(s.Ports[0].Cluster), Owner: s.Name}
		}
	}
	return objects
}

func (k *fakeKernel) whole() Objects {
	objects := Objects{}
	for s := range k.plan.Services() {
		maps.Copy(objects, objectsOf(s))
	}
	return objects
}

func (k *fakeKernel) Open(context.Context, *plan.Plan) error { return nil }

func (k *fakeKernel) Compile(d plan.Delta) Update {
	k.plan = d.To
	u := emptyUpdate()
	for _, c := range d.Services {
		maps.Copy(u.Before, objectsOf(c.Before))
		maps.Copy(u.After, objectsOf(c.After))
	}
	return u
}

func (k *fakeKernel) Commit(_ context.Context, u Update) (w Written, reset Counts, _ error) {
	reset = Counts{}
	for key := range u.Keys() {
		if k.fails != nil && k.fails() {
			return w, reset, errors.New("the write failed")
		}
		owner := k.objects[key].Owner
		reset[owner] = k.counts[owner]
		delete(k.counts, owner)
		delete(k.objects, key)
		if u.After.Has(key) {
			k.objects[key] = u.After[key]
		}
		w.Chains++
	}
	return w, reset, nil
}

func (k *fakeKernel) Changed(bool) Scope {
	defer func() { k.changed = Unchanged }()
	return k.changed
}

func (k *fakeKernel) Read(Scope) func(context.Context) error {
	k.reads++
	k.read = maps.Clone(k.objects)
	gate, err := k.gate, k.readErr
	return func(context.Context) error {
		if gate != nil {
			<-gate
		}
		return err
	}
}

func (k *fakeKernel) Compare() (Update, error) { return Update{k.read, k.whole()}, nil }

func (k *fakeKernel) Count(context.Context, []*plan.Service) (Counts, error) {
	counts := Counts{}
	for name, targets := range k.counts {
		counts[name] = maps.Clone(targets)
	}
	if k.counted != nil {
		k.counted()
	}
	return counts, nil
}

type rig struct {
	*Engine
	t       *testing.T
	kernel  *fakeKernel
	written *plan.Plan
}

func newRig(t *testing.T, endpoints ...int) *rig {
	k := &fakeKernel{objects: Objects{{Name: "leftover"}: {}}, counts: Counts{}}
	r := &rig{Engine: NewEngine(k, Hooks{}), t: t, kernel: k}
	if w, err := r.sync(true, endpoints...); err != nil || w.Repaired > 0 || r.Checking() {
		t.Fatalf("the first sync did %+v, %v", w, err)
	}
	r.expectPlan()
	return r
}

func name(i int) services.Name { return services.Name{Namespace: "shop", Name: fmt.Sprint("s", i)} }

func target(n int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 1, byte(n >> 8), byte(n)}), 80)
}

// sync gives each service one endpoint. Zero leaves the service out.
func (r *rig) sync(verify bool, endpoints ...int) (Written, error) {
	var list []*services.Service
	for i, n := range endpoints {
		if n != 0 {
			list = append(list, &services.Service{
				Name: name(i), ClusterIPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 0, 0, byte(i)})},
				Ports: []services.Port{{Port: 80}}, Endpoints: []services.Endpoint{{Address: target(n).Addr()}},
			})
		}
	}
	to := plan.New(services.IPv4, services.NewCatalog(list, services.Cluster{}), nil, plan.Host{})
	w, err := r.Sync(r.t.Context(), to.Since(r.written), verify)
	if err == nil {
		r.written = to
	}
	return w, err
}

func (r *rig) expectPlan() {
	r.t.Helper()
	if want := r.kernel.whole(); !maps.Equal(r.kernel.objects, want) {
		r.t.Fatalf("the kernel has %v, want %v", r.kernel.objects, want)
	}
}

func (r *rig) damage(i int) {
	r.kernel.objects[Key{Name: name(i).Name}] = Object{Text: "edited by hand"}
	r.kernel.changed = Anything
}

func TestChangeWritesOnlyItsOwnObjectsAndReadsNothing(t *testing.T) {
	r := newRig(t, 1, 2, 3)
	if w, err := r.sync(true, 1, 9, 0); err != nil || w.Chains != 2 || r.kernel.reads != 1 {
		t.Errorf("it did %+v with %d reads, %v", w, r.kernel.reads, err)
	}
	r.expectPlan()
}

func TestWriteDuringACheckNeitherWaitsNorCountsAsDrift(t *testing.T) {
	r := newRig(t, 1, 2, 3)
	r.damage(0)
	r.kernel.gate = make(chan struct{})
	_, _ = r.sync(true, 1, 2, 3)
	if w, _ := r.sync(false, 1, 8, 9, 4); w.Chains != 3 || !r.Checking() {
		t.Fatalf("during the check it did %+v", w)
	}
	close(r.kernel.gate)
	<-r.check.done
	// The second service goes back to what the check has read.
	if w, err := r.sync(false, 1, 2, 9, 4); err != nil || w.Repaired != 1 || w.Chains != 2 {
		t.Errorf("after the check it did %+v, %v", w, err)
	}
	r.expectPlan()
}

func TestChangesGoOnWhileTheRulesCannotBeRead(t *testing.T) {
	r := newRig(t, 1, 2)
	r.damage(0)
	r.kernel.readErr = errors.New("no iptables-save")
	_, _ = r.sync(true, 1, 2)
	<-r.check.done
	if w, err := r.sync(false, 1, 3); err != nil || w.Chains != 1 || len(r.Conditions()) != 1 {
		t.Fatalf("it did %+v, %v, with the conditions %v", w, err, r.Conditions())
	}
	r.kernel.readErr = nil
	_, _ = r.sync(true, 1, 3)
	<-r.check.done
	if w, _ := r.sync(false, 1, 3); w.Repaired != 1 || len(r.Conditions()) != 0 {
		t.Errorf("once they can be read it did %+v, with the conditions %v", w, r.Conditions())
	}
}

func TestWritesThatFailHalfWayAreMadeUpForWithoutARead(t *testing.T) {
	random, r := rand.New(rand.NewPCG(1, 1)), newRig(t, 1, 2, 3)
	r.kernel.readErr = errors.New("no iptables-save")
	r.kernel.fails = func() bool { return random.IntN(4) == 0 }
	for range 500 {
		if _, err := r.sync(false, random.IntN(3), random.IntN(3), random.IntN(3)); err == nil {
			r.expectPlan()
		}
	}
}

func TestDriverThatWaitsForReadsRepairsWithinTheSync(t *testing.T) {
	r := newRig(t, 1, 2)
	r.WaitsForReads = true
	r.damage(0)
	r.kernel.changed = Unchanged // Only the failure tells of it.
	r.kernel.fails = func() bool { return r.kernel.reads == 1 }
	if w, err := r.sync(false, 1, 3); err != nil || w.Repaired != 1 || r.Checking() {
		t.Errorf("it did %+v, %v", w, err)
	}
	r.expectPlan()
}

func (r *rig) countsOfFirst() map[netip.AddrPort]uint64 {
	r.t.Helper()
	counts, err := r.Counters(r.t.Context(), []*services.Service{{Name: name(0)}})
	if err != nil {
		r.t.Fatal(err)
	}
	return counts[name(0)]
}

func TestTotalsStayBoundedAndLoseNothingInSum(t *testing.T) {
	r := newRig(t, 1)
	for n := 1; n <= 1000; n++ {
		r.kernel.counts.Add(name(0), target(n), 2)
		_, _ = r.sync(false, n+1)
	}
	r.kernel.counts.Add(name(0), target(1001), 5)
	counts := r.countsOfFirst()
	if counts[target(1001)] != 5 || counts[target(1000)] != 2 || counts[netip.AddrPort{}] != 2*(1000-maxLeft) || len(counts) != maxLeft+2 {
		t.Errorf("got %v", counts)
	}
	_, _ = r.sync(false, 0)
	_, _ = r.sync(false, 1)
	if counts := r.countsOfFirst(); len(counts) > 0 {
		t.Errorf("a service that was removed comes back with %v", counts)
	}
}

func TestCountThatMeetsAWriteTakesEachConnectionOnce(t *testing.T) {
	r := newRig(t, 1)
	r.kernel.counts.Add(name(0), target(1), 7)
	r.kernel.counted = func() {
		r.kernel.counts.Add(name(0), target(1), 1)
		_, _ = r.sync(false, 2)
	}
	if got := r.countsOfFirst()[target(1)]; got != 8 {
		t.Errorf("got %d of 8 connections", got)
	}
}
