package daemon

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"stillproxy/internal/announce"
	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/history"
	"stillproxy/services"
)

func (d *daemon) startAnnouncer() {
	save := func(data []byte) {
		d.receiptWriter.PutFile(d.started.RunDir, announce.File, func() []byte { return data })
	}
	moved := func(m announce.Move) {
		d.metrics.Moves.Inc()
		from, to := cmp.Or(m.From, "nobody"), cmp.Or(m.To, "nobody")
		// The announcer must not wait while a large change is recorded.
		go d.history.Add(history.Moved, m.Reason, services.Difference{Key: "floating address " + m.Address.String(), Old: from, New: to})
		d.log.Info("floating address moved", "address", m.Address, "from", from, "to", to, "reason", m.Reason)
	}
	d.announcer = announce.Start(d.started.RunDir, announce.Hooks{Changed: d.announcerChanged.Send, Moved: moved, Save: save})
	d.announced = d.announcer.View()
}

// tellAnnouncer passes on what the last sync left.
func (d *daemon) tellAnnouncer() {
	problems, _ := conditions.Split(d.conditions.All())
	failing := stateOf(problems) == control.Failing
	// A node that cannot write may still have the rules of an earlier run.
	catalog, here := cmp.Or(d.sync.input.Catalog, d.result.Catalog), &services.Locality{}
	if !failing {
		catalog = d.sync.served
	}
	if d.sync.host != nil {
		here = &d.sync.host.Locality
	}
	settings := d.result.Settings
	uses := announce.Uses(settings.Announce.Addresses, catalog, d.sync.input.Failing, here)
	if d.result.Nothing {
		// The kernel may serve more than the catalog has, which is better than no node doing so.
		for _, addr := range d.floating() {
			if !uses[addr] {
				uses[addr] = false
			}
		}
	}
	d.announcer.Update(announce.Input{
		Settings: settings.Announce, Node: settings.NodeName, Uses: uses,
		Failing: failing, Maintenance: d.stage.InMaintenance(),
	})
}

// followAnnouncer shows the announcer's news, once the rules agree with it.
func (d *daemon) followAnnouncer(ctx context.Context) {
	d.announced = d.announcer.View()
	d.conditions.Set("announce", d.announced.Conditions...)
	if slices.Equal(d.floating(), d.sync.input.Floating) {
		d.publish()
	} else {
		d.reconcile(ctx, dataplane.Trust)
	}
}

// floating leaves out what an earlier run announced under other settings.
func (d *daemon) floating() []netip.Addr {
	return slices.DeleteFunc(slices.Clone(d.announced.Floating), func(addr netip.Addr) bool {
		return !services.InRanges(d.result.Settings.Announce.Addresses, addr)
	})
}
