package cli

import (
	"context"
	"net/netip"

	"stillproxy/internal/daemon/resolve"
	"stillproxy/internal/dataplane"
	"stillproxy/services"
)

// serve works host names and maintenance into the input's catalog, as the daemon
// does. Names that known lacks are looked up once.
func serve(ctx context.Context, in *dataplane.Input, known map[string][]netip.Addr) *resolve.Stage {
	here := &services.Locality{NodeName: in.Settings.NodeName}
	if len(in.Settings.Maintenance) > 0 {
		// Every command looks at the host again, and reports the error then.
		if host, err := dataplane.Survey(*in); err == nil {
			here = &host.Locality
		}
	}
	stage := new(resolve.Stage)
	in.Catalog = stage.Once(ctx, resolve.Input{
		Catalog: in.Catalog, Answers: resolve.AnswersOf(known), Maintenance: in.Settings.Maintenance, Here: here, ServiceRanges: in.ServiceRanges,
	}, in.Settings.StateDir)
	return stage
}
