package health

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"stillproxy/services"
)

func redis(ips ...string) *services.Service {
	s := service("web", ips...)
	s.HealthCheck.Send, s.HealthCheck.Expect, s.HealthCheck.CloseConnections = "AUTH hunter2", "role:master", true
	return s
}

func TestReplicaIsNeverUsedBeforeItsFirstProbe(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		db := redis(one, two)
		r.fault(errReply, one, three)
		r.set(db)
		r.uses(0, db, two)
		db = redis(one, two, three)
		r.set(db)
		r.uses(0, db, two)

		// The roles change while the daemon is stopped.
		next := newRig(t)
		next.fault(errReply, two, three)
		if err := next.Restore(r.Export()); err != nil {
			t.Fatal(err)
		}
		next.set(db)
		next.uses(0, db)
		next.uses(longEnough, db, one)
		next.fault(errReply, one)
		next.uses(longEnough, db)
	})
}

// Rules without it, even for a moment, would move its UDP and sticky clients for good.
func TestRestartKeepsTheSlowerOfTwoGoodEndpoints(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.probe = func(ctx context.Context, p plan, port *sourcePort) error {
			if p.address.Addr().String() == two {
				time.Sleep(50 * time.Millisecond)
			}
			return r.answer(ctx, p, port)
		}
		db := redis(one, two)
		r.set(db)
		r.uses(0, db, one, two)
	})
}

func TestSlowFirstReplyClosesNothing(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		db := redis(one, two)
		r.fault(errSilent, one)
		r.fault(errReply, two)
		r.set(db)
		r.uses(0, db)
		if failing := r.Failing()[db.Name]; db.Closes(&db.Endpoints[0], failing) || !db.Closes(&db.Endpoints[1], failing) {
			t.Errorf("only the replica must lose its connections: %v", failing)
		}
	})
}

func TestMistypedExpectStopsNoService(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		db := redis(one, two)
		r.fault(errReply, one, two)
		r.set(db)
		r.uses(0, db, one, two)
	})
}

func TestSorryServerIsNeverProbed(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		web := service("web", one, two)
		web.Endpoints[1].Backup, web.Endpoints[1].HealthCheck = true, services.Off
		r.fault(errRefused, two)
		r.set(web)
		r.uses(time.Second, web, one)
		r.fault(errRefused, one)
		r.uses(longEnough, web, two)
		r.locked(func() {
			if r.asked[two] != nil {
				t.Error("it was probed")
			}
		})
	})
}

func TestPasswordIsNeitherSavedNorShown(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		db, rotated := redis(one), redis(one)
		rotated.HealthCheck.Send += "3"
		r.set(db)
		if saved := r.Export(); saved == nil || bytes.Contains(saved, []byte("hunter2")) {
			t.Errorf("saved: %s", saved)
		}
		shown := fmt.Sprint(services.Change{Before: db, After: rotated}.Differences(),
			services.Change{Before: &services.Service{}, After: db}.Differences())
		if strings.Contains(shown, "hunter2") || !strings.Contains(shown, "health_check.send (changed)") {
			t.Errorf("shown: %s", shown)
		}
	})
}
