package nftables

import (
	"bytes"
	"fmt"
	"testing"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestServicesMayOutgrowTheSizeOfASet(t *testing.T) {
	inside(t, func(t *testing.T) {
		b := New(services.IPv4, backend.Hooks{})
		defer b.Close()
		var from *plan.Plan
		const full = manyElements * roomToGrow
		for _, step := range []struct{ services, size int }{{manyElements, full}, {full, full}, {full + 1, (full + 1) * roomToGrow}} {
			// Other ports than before, so that each step deletes elements too.
			catalog := manyServices(step.services, func(s *services.Service) {
				s.Endpoints, s.Ports[0].Port = s.Endpoints[:1], uint16(step.services)
			})
			to := plan.New(services.IPv4, catalog, nil, hosts()[0])
			written, err := b.Sync(t.Context(), to.Since(from), false)
			if labtest.Check(t, err); written.Repaired > 0 {
				t.Errorf("%d services: growth counts as a repair: %+v", step.services, written)
			}
			expectWritten(t, fmt.Sprint("with ", step.services, " services"), to)
			set := nft(t, nil, "--terse", "list", "set", "ip", TableName, addressSpace.ordinary())
			if !bytes.Contains(set, fmt.Append(nil, "size ", step.size)) {
				t.Errorf("%d services: want size %d in %s", step.services, step.size, set)
			}
			from = to
		}
	})
}
