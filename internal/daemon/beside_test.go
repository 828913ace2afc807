package daemon

import (
	"testing"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/source"
	"stillproxy/services"
)

func TestAFindingShowsOnlyOnceItHasLasted(t *testing.T) {
	for name, c := range map[string]struct {
		age                        time.Duration
		prompted, newCatalog, want bool
	}{
		"just found":                   {},
		"nothing has changed since":    {age: time.Hour, want: true},
		"the host has changed since":   {age: time.Hour, prompted: true},
		"a rollout has moved on since": {age: time.Hour, newCatalog: true},
	} {
		x, shown := &examiner{}, &snapshot{}
		at := time.Now().Add(time.Minute - c.age)
		x.routes = look{at: at, trueUntil: at, found: []conditions.Condition{{Code: "path"}}}
		x.prompted.Store(c.prompted)
		if c.newCatalog {
			shown.input.Catalog = &services.Catalog{}
		}
		if got := len(x.lasted(shown)) > 0; got != c.want {
			t.Errorf("%s: shown is %v", name, got)
		}
	}
}

func TestRulesAreReadOnlyAfterAChangeAndWithinTheBudget(t *testing.T) {
	for name, c := range map[string]struct {
		credit         time.Duration
		prompted, want bool
	}{
		"an idle node":     {credit: fullCredit},
		"another's change": {credit: time.Millisecond, prompted: true, want: true},
		"a busy neighbour": {credit: -time.Millisecond, prompted: true},
	} {
		x := &examiner{credit: c.credit}
		x.prompted.Store(c.prompted)
		if _, got := x.due(&snapshot{result: &source.Result{Settings: &config.Settings{SyncPeriod: time.Second}}}); got != c.want {
			t.Errorf("%s: reading the rules is %v", name, got)
		}
	}
}
