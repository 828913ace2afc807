package daemon

import (
	"context"
	"errors"
	"slices"
	"time"

	"stillproxy/internal/dns"
	"stillproxy/internal/proxy"
	"stillproxy/internal/sources"
	"stillproxy/services"
)

// syncState is what the last sync left.
type syncState struct {
	tried    bool
	err      error
	last     time.Time         // of the last one that succeeded
	catalog  *services.Catalog // in the kernel since then
	served   *sources.Result   // the last that the kernel took whole
	input    proxy.Input
	site     *proxy.Site
	outcome  proxy.Outcome
	dnsFault error
}

// reconcile brings the kernel, DNS and every report up to what is in force.
func (d *daemon) reconcile(ctx context.Context, depth proxy.Depth) {
	began := time.Now()
	var (
		out proxy.Outcome
		err error
	)
	// With nothing valid to go by, the rules of an earlier run are the best there is.
	if !d.result.Nothing {
		result, refusal := d.servable()
		if out, err = d.write(ctx, result, depth); err == nil {
			d.sync.served = result
		}
		err = errors.Join(refusal, err)
	}
	if ctx.Err() != nil {
		return
	}
	d.reschedule(began, depth, out, err)
	d.sync.tried, d.sync.err = true, err
	if err == nil {
		d.sync.outcome = out
	}
	d.logOutcome(out)
	if err != nil {
		d.metrics.SyncFailed()
	} else if !d.result.Nothing {
		took := time.Since(began)
		d.metrics.Synced(took)
		d.logSync(out, took)
		d.sync.last, d.sync.catalog = time.Now(), d.result.Catalog
	}
	d.publish()
}

// servable returns what is in force or, while its new service range is refused,
// what was served before: those rules still need repairs and health verdicts.
func (d *daemon) servable() (result *sources.Result, refusal error) {
	served := d.sync.served
	if served == nil || slices.Equal(served.ServiceCIDRs, d.result.ServiceCIDRs) {
		return d.result, nil
	}
	site, err := proxy.Survey(proxy.InputOf(d.result))
	if err == nil {
		err = site.Net.CheckRanges()
	}
	if err != nil {
		return served, err
	}
	return d.result, nil
}

func (d *daemon) write(ctx context.Context, result *sources.Result, depth proxy.Depth) (proxy.Outcome, error) {
	in := proxy.InputOf(result)
	d.checker.Set(in.Catalog)
	in.Failing = d.checker.Failing()

	began := time.Now()
	site, err := d.syncer.Site(in)
	if err != nil {
		return proxy.Outcome{}, err
	}
	if site != d.sync.site {
		d.schedule.hostCost = time.Since(began)
	}
	view := dns.View{
		Settings: in.Settings.DNS, Catalog: in.Catalog, Failing: in.Failing,
		ServiceRanges: in.ServiceRanges, PodRanges: site.PodRanges, HostAddresses: site.Locality.Addresses,
	}
	in.DNSPort = d.startDNS(view)
	d.sync.input, d.sync.site = in, site

	out, err := d.syncer.Sync(ctx, in, depth)
	switch {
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
	d.sync.dnsFault = nil
	if len(view.Settings.Addresses) == 0 {
		return 0
	}
	if d.dns == nil {
		server, err := dns.Listen()
		if err != nil {
			d.sync.dnsFault = err
			return 0
		}
		d.dns = server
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
	if _, err := d.syncer.Sync(ctx, in, proxy.Trust); err != nil {
		d.log.Error("port 53 still leads to the stopped DNS server", "error", err)
	}
}
