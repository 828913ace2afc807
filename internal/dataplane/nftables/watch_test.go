package nftables

import (
	"testing"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestAKernelThatRefusesTheSamplingRulesTakesTheRest(t *testing.T) {
	inside(t, func(t *testing.T) {
		p := plan.New(services.IPv4, services.NewCatalog(nil, services.Cluster{}), nil, hosts()[0])
		d := &driver{reader: reader{family: p.Family}, plan: p}
		labtest.Check(t, d.Open(t.Context(), p))
		defer d.Close()
		// A missing set gives the same error as a missing module.
		whole, _ := wholeTable(p)
		delete(whole, setKey("watch-reset-0"))
		_, _, err := d.Commit(t.Context(), backend.Update{After: whole})
		labtest.Check(t, err)
		if d.Unwatched() == nil {
			t.Error("no reason is kept for the warning")
		}
		u, err := d.Compare()
		labtest.Check(t, err)
		u.Trim()
		for k := range u.Keys() {
			t.Errorf("a check would write %q", k.Name)
		}
	})
}
