package daemon

import (
	"context"
	"errors"
	"net/netip"
	"reflect"
	"time"

	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/resolve"
	"stillproxy/services"
)

const (
	// startWait is how long a start waits for a new host name.
	startWait = 2 * time.Second
	// refreshWait is how long a reload waits for news of the names that were looked up before.
	refreshWait = time.Second
)

// serve returns the catalog with host names and maintenance worked in.
func (d *daemon) serve(ctx context.Context, in dataplane.Input, host *dataplane.Host) (served *services.Catalog) {
	before := d.memory
	input := resolve.Input{
		Catalog: in.Catalog, Memory: before, Previous: d.remembered,
		Maintenance: in.Settings.Maintenance, Here: &host.Locality, ServiceRanges: in.ServiceRanges,
	}
	await(ctx, startWait, func() bool {
		input.Answers = d.names.Answers()
		served = d.stage.Update(input)
		d.names.Set(d.stage.Hosts()...)
		return !d.sync.tried && d.stage.Pending()
	})
	now := d.stage.Memory()
	d.memory, d.remembered = now, nil
	if !d.sync.tried || !reflect.DeepEqual(before, now) {
		stateDir := d.started.StateDir
		d.writer.Put(stateDir, "the addresses of host names", func() error { return now.Save(stateDir) })
	}
	return served
}

// await returns false if pending is still true after the limit.
func await(ctx context.Context, limit time.Duration, pending func() bool) bool {
	for end := time.Now().Add(limit); pending(); time.Sleep(10 * time.Millisecond) {
		if ctx.Err() != nil || time.Now().After(end) {
			return false
		}
	}
	return true
}

// awaitLookups returns when the kernel has the result of every new host name's first lookup.
func (d *daemon) awaitLookups(ctx context.Context) error {
	pending := func() bool {
		shown := d.shown.Load()
		return shown.lookingUp && shown.report.State != control.Failing
	}
	if !await(ctx, 3*resolve.LookupLimit, pending) {
		return errors.New(`the files were read, but host names are still being looked up: see "stillproxy status"`)
	}
	d.syncer.AwaitMoves(ctx)
	return nil
}

// noteHostNames passes on what went wrong with host names and maintenance.
func (d *daemon) noteHostNames() {
	var peers []services.Locality
	for _, p := range d.announced.Peers {
		peers = append(peers, services.Locality{NodeName: p.Name, Addresses: []netip.Addr{p.Address}})
	}
	d.conditions.Set("resolve", d.stage.Conditions(d.sync.input.Failing, peers...)...)
}
