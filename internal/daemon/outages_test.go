package daemon

import (
	"fmt"
	"testing"
	"time"

	"stillproxy/internal/source"
	"stillproxy/services"
)

func TestAReloadWarnsOnceOfEachNewOutage(t *testing.T) {
	idleAtStart := func(_ *machine, first *source.Result) {
		first.Catalog = first.Catalog.With([]*services.Service{service(3)}, nil)
	}
	run(t, idleAtStart, func(r *rig) {
		for _, step := range []struct {
			name           string
			change         []*services.Service
			listed, warned string
		}{
			{"what was so at the start is no news", nil, "[s3]", "[]"},
			{"the last endpoint goes", []*services.Service{service(1)}, "[s1 s3]", "[shop/s1]"},
			{"it was told before", nil, "[s1 s3]", "[]"},
			{"it comes back", []*services.Service{service(1, 1)}, "[s3]", "[]"},
			{"it goes again", []*services.Service{service(1)}, "[s1 s3]", "[shop/s1]"},
		} {
			time.Sleep(time.Second)
			r.set(step.change...)
			var listed, warned []string
			for _, u := range r.unavailable() {
				listed = append(listed, u.Service.Name)
			}
			for _, w := range r.freshOutages() {
				warned = append(warned, w.Service)
			}
			if fmt.Sprint(listed) != step.listed || fmt.Sprint(warned) != step.warned || r.report().State != "ok" {
				t.Errorf("%s: %v are listed, %v are warned of, and the state is %s", step.name, listed, warned, r.report().State)
			}
		}
	})
}
