package daemon

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/daemon/resolve"
	"stillproxy/internal/dataplane"
	"stillproxy/services"
)

// lookupWait is how long a start or a reload waits for a new host name.
const lookupWait = 2 * time.Second

// serve returns the catalog with host names and maintenance worked in.
func (d *daemon) serve(ctx context.Context, in dataplane.Input, host *dataplane.Host) (served *services.Catalog) {
	before := d.answers
	awaitLookups(ctx, func() bool {
		d.answers = d.names.Answers()
		served = d.stage.Update(resolve.Input{
			Catalog: in.Catalog, Answers: d.answers, Maintenance: in.Settings.Maintenance, Here: &host.Locality, ServiceRanges: in.ServiceRanges,
		})
		d.names.Set(d.stage.Hosts())
		// The rules of an earlier run may have the addresses that this one still lacks.
		return !d.sync.tried && d.stage.Pending()
	})
	for host, answer := range d.answers {
		if was := before[host].Addresses; before != nil && !slices.Equal(was, answer.Addresses) {
			d.log.Info("host name has new addresses", "name", host, "from", fmt.Sprint(was), "to", fmt.Sprint(answer.Addresses))
		}
	}
	return served
}

func awaitLookups(ctx context.Context, pending func() bool) {
	for end := time.Now().Add(lookupWait); pending() && ctx.Err() == nil && time.Now().Before(end); {
		time.Sleep(10 * time.Millisecond)
	}
}

// reportServed adds what went wrong with host names and maintenance.
func (d *daemon) reportServed(s *snapshot) {
	var peers []services.Locality
	for _, p := range d.announced.Peers {
		peers = append(peers, services.Locality{NodeName: p.Name, Addresses: []netip.Addr{p.Address}})
	}
	problems, warnings := d.stage.Faults(s.failing, peers)
	s.report.Problems, s.report.Warnings = append(s.report.Problems, problems...), append(s.report.Warnings, warnings...)
	s.answers, s.lookingUp, s.maintenance = d.answers, d.stage.Pending(), d.stage.Maintenance()
}
