package cli

import (
	"context"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/resolve"
	"stillproxy/services"
)

// serve works host names and maintenance into the input's catalog, as the daemon
// does. known may hold answers and earlier endpoints. Other names are looked up once.
func serve(ctx context.Context, in *dataplane.Input, known resolve.Input, remembered resolve.Memory) *resolve.Stage {
	known.Catalog, known.Maintenance, known.ServiceRanges = in.Catalog, in.Settings.Maintenance, in.ServiceRanges
	known.Here = &services.Locality{NodeName: in.Settings.NodeName}
	if len(in.Settings.Maintenance) > 0 {
		// Every command looks at the host again, and reports the error then.
		if host, err := dataplane.Survey(*in); err == nil {
			known.Here = &host.Locality
		}
	}
	stage := new(resolve.Stage)
	in.Catalog = stage.Once(ctx, known, remembered)
	return stage
}
