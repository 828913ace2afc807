package health

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/services"
)

var errReplica = fmt.Errorf("%w 503", errStatus)

// longEnough lets every endpoint get its status.
const longEnough = 6 * time.Second

func database(path string, ips ...string) *services.Service {
	s := service("web", ips...)
	s.HealthCheck.Type, s.HealthCheck.Path = services.ProbeHTTP, path
	return s
}

// uses lets time pass, and checks which endpoints then get new connections.
func (r *rig) uses(d time.Duration, s *services.Service, want ...string) {
	r.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	var got []string
	for _, target := range s.Targets(s.Ports[0], services.IPv4, r.Failing()[s.Name], nil) {
		got = append(got, target.Address.Addr().String())
	}
	if strings.Join(got, " ") != strings.Join(want, " ") {
		r.t.Fatalf("in use: %v, want %v", got, want)
	}
}

// losePrimary leaves a dead primary, and a replica that answers.
func (r *rig) losePrimary() *services.Service {
	r.t.Helper()
	db := database("/primary", one, two)
	r.fault(errReplica, two, three)
	r.set(db)
	r.uses(longEnough, db, one)
	r.fault(errRefused, one)
	r.uses(longEnough, db)
	return db
}

func TestWhenAllFail(t *testing.T) {
	for name, c := range map[string]struct {
		fallback services.Fallback
		passed   bool
		fault    error
		want     []string
	}{
		"a bad status after a pass refuses": {"", true, errReplica, nil},
		"a check that never passed uses":    {"", false, errReplica, []string{one, two}},
		"silence uses":                      {"", true, errSilent, []string{one, two}},
		"use beats a bad status":            {services.FallbackUse, true, errReplica, []string{one, two}},
		"refuse needs no evidence":          {services.FallbackRefuse, false, errRefused, nil},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				db := database("/primary", one, two)
				db.HealthCheck.WhenAllFail = c.fallback
				r.fault(c.fault, two)
				if !c.passed {
					r.fault(errRefused, one)
				}
				r.set(db)
				time.Sleep(longEnough)
				r.fault(errRefused, one)
				r.uses(longEnough, db, c.want...)
				r.fault(nil, two)
				r.uses(longEnough, db, two)
			})
		})
	}
}

func TestRefusalOutlastsEditsAndRestarts(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.losePrimary()
		// The one endpoint that ever passed goes, and a replica comes.
		db := database("/primary", two, three)
		db.HealthCheck.Interval /= 2
		r.set(db)
		r.uses(0, db)
		r.uses(longEnough, db)

		next := newRig(t)
		next.fault(errReplica, two, three, "10.0.0.4")
		if err := next.Restore(r.Export()); err != nil {
			t.Fatal(err)
		}
		db = database("/primary", two, three, "10.0.0.4")
		next.set(db)
		next.uses(0, db)
		next.uses(longEnough, db)
	})
}

func TestMistypedPathHasNotPassed(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		db, typo := database("/primary", one, two), database("/primry", one, two)
		r.set(db)
		r.uses(longEnough, db, one, two)
		r.fault(errReplica, one, two)
		r.set(typo)
		r.uses(longEnough, typo, one, two)
		r.set(db)
		r.uses(longEnough, db)
	})
}

func TestRefusalEndsOnlyWhenNobodyAnswersForAWhile(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		db := r.losePrimary()
		r.fault(errRefused, two)
		r.uses(1500*time.Millisecond, db)
		r.uses(longEnough, db, one, two)
		r.fault(errReplica, two)
		r.uses(1500*time.Millisecond, db)
	})
}

func TestFirstPassIsSavedAtOnce(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		db := database("/primary", one)
		r.set(db)
		r.uses(longEnough, db, one)
		r.locked(func() {
			if r.changes != 1 {
				t.Errorf("%d changes were reported, want 1", r.changes)
			}
		})
	})
}
