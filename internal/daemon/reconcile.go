package daemon

import (
	"cmp"
	"context"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/dns"
	"stillproxy/services"
)

// syncState is what the last sync left.
type syncState struct {
	tried   bool
	last    time.Time         // of the last one that succeeded
	catalog *services.Catalog // in the kernel since then
	served  *services.Catalog // what the kernel has rules for
	input   dataplane.Input
	host    *dataplane.Host
	outcome dataplane.Outcome

	sourceRevision int64            // of catalog
	settings       *config.Settings // likewise
}

// reconcile brings the kernel, DNS and every report up to the active configuration.
func (d *daemon) reconcile(ctx context.Context, depth dataplane.Depth) {
	began := time.Now()
	var (
		out dataplane.Outcome
		err error
	)
	// With nothing valid to go by, the rules of an earlier run are the best there is.
	if !d.result.Nothing {
		out, err = d.write(ctx, depth)
	}
	if ctx.Err() != nil {
		// The kernel may have the change already, so the next start must not go back behind it.
		d.saveReceipt()
		return
	}
	d.reschedule(began, depth, out, err)
	d.sync.tried = true
	if err == nil {
		d.sync.outcome = out
	}
	d.noteSync(err)
	d.logOutcome(out)
	if err != nil {
		d.metrics.SyncFailed()
	} else if !d.result.Nothing {
		took := time.Since(began)
		d.metrics.Synced(took)
		d.logSync(ctx, out, took)
		d.sync.settings = d.result.Settings
		d.sync.last, d.sync.catalog, d.sync.sourceRevision = time.Now(), d.result.Catalog, d.result.SourceRevision
	}
	if !d.shown.Load().ready {
		// To be ready is to have moved the connections too, unless they are very many.
		briefly, cancel := context.WithTimeout(ctx, pulse)
		defer cancel()
		d.syncer.AwaitMoves(briefly)
	}
	d.publish()
	if err == nil || out.Any() {
		d.saveReceipt()
	}
}

func (d *daemon) write(ctx context.Context, depth dataplane.Depth) (dataplane.Outcome, error) {
	in := dataplane.InputOf(d.result)
	began := time.Now()
	host, err := d.syncer.Host(in)
	if err != nil {
		return dataplane.Outcome{}, err
	}
	if host != d.sync.host {
		d.schedule.hostCost = time.Since(began)
	}
	in.Catalog = d.serve(ctx, in, host)
	d.checker.Set(in.Catalog)
	in.Failing = d.checker.Failing()
	view := dns.View{
		Settings: in.Settings.DNS, Catalog: in.Catalog, Failing: in.Failing,
		ServiceRanges: in.ServiceRanges, PodRanges: host.PodRanges, HostAddresses: host.Locality.Addresses,
	}
	in.DNSPort, in.Floating, in.Elsewhere = d.startDNS(view), d.floating(), d.elsewhere(in.Catalog)
	d.sync.input, d.sync.host = in, host
	d.announcer.HandOver(d.uses(in.Catalog), d.stage.InMaintenance())

	out, err := d.syncer.Sync(ctx, in, depth)
	d.sync.served = d.syncer.Served(in.Catalog)
	switch view.Catalog = d.sync.served; {
	case in.DNSPort != 0:
		// After the rules, so that a new name never leads to a refusal.
		d.dns.Update(view)
	case d.dns != nil && err == nil:
		d.dns.Close()
		d.dns = nil
	}
	return out, err
}

// startDNS returns the port that the rules send queries to, or zero.
func (d *daemon) startDNS(view dns.View) uint16 {
	if len(view.Settings.Addresses) == 0 {
		d.conditions.Set("dns")
		return 0
	}
	if d.dns == nil {
		report := d.conditions.Reporter("dns")
		server, err := dns.Listen(report)
		if err != nil {
			report(dnsOff.New("built-in DNS is off: %v", err))
			return 0
		}
		report()
		d.dns = server
		view.Catalog = cmp.Or(d.sync.served, view.Catalog)
		d.dns.Update(view)
	}
	return d.dns.Port()
}

// handBackDNS gives port 53 to the service that lists it, as nobody will answer
// here any more.
func (d *daemon) handBackDNS() {
	if d.dns == nil {
		return
	}
	defer d.dns.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	in := d.sync.input
	in.DNSPort = 0
	if _, err := d.syncer.Sync(ctx, in, dataplane.Trust); err != nil {
		d.log.Error("port 53 still leads to the stopped DNS server", "error", err)
	}
	d.syncer.AwaitMoves(ctx)
}
