package daemon

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/announce"
	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/history"
	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/traffic"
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
	d.announcer = announce.Start(d.started.RunDir, announce.Hooks{
		Changed: d.announcerChanged.Send, Moved: moved, Save: save, LastAnswer: d.traffic.LastAnswer,
	})
	d.announced = d.announcer.View()
	d.traffic.Subscribe(func(e traffic.Event) { d.announcer.Suspect(e.Dialled.Addr()) })
}

// tellAnnouncer passes on what the last sync left, and the conditions.
func (d *daemon) tellAnnouncer() {
	problems, _ := conditions.Split(d.conditions.All())
	failing := stateOf(problems) == control.Failing
	// A node that cannot write may still have the rules of an earlier run.
	catalog := cmp.Or(d.sync.input.Catalog, d.result.Catalog)
	if !failing {
		catalog = d.sync.served
	}
	settings := d.result.Settings
	in := announce.Input{
		Settings: settings.Announce, Node: settings.NodeName, Uses: d.uses(catalog),
		Failing: failing, Maintenance: d.stage.InMaintenance(),
		Host: d.sync.host, Rules: d.syncer.Serving(),
	}
	if d.sync.host != nil && len(in.Uses) > 0 {
		in.Gateways = announce.Gateways(d.sync.host.Net)
	}
	if d.result.Nothing {
		// The kernel may serve more than the catalog has, which is better than no node doing so.
		for _, addr := range d.floating() {
			if _, used := in.Uses[addr]; !used {
				in.Uses[addr] = announce.Use{Stale: true}
			}
		}
	}
	d.announcer.Update(in)
}

// uses says what this node can do for each floating address of a catalog.
func (d *daemon) uses(catalog *services.Catalog) map[netip.Addr]announce.Use {
	uses := d.users.Uses(d.result.Settings.Announce, catalog, d.sync.input.Failing, d.sync.host)
	for _, c := range d.conditions.All() {
		if c.Code.Effect() != conditions.LosesTraffic || c.Service != "" {
			continue
		}
		shut := slices.Sorted(strings.SplitSeq(c.Shut, ", "))
		for at := range strings.SplitSeq(c.At, ", ") {
			addr, _ := netip.ParseAddr(at)
			use, floats := uses[addr]
			switch {
			case !floats, c.Code == doctor.PathSilent: // Probes show whether a peer's path is any better.
				continue
			case c.Code == doctor.ConnectionsDropped:
				use.Dropping = true
			default:
				_, isShut := slices.BinarySearch(shut, at)
				use.Blocked, use.Shut = true, use.Shut || isShut
			}
			uses[addr] = use
		}
	}
	return uses
}

// followAnnouncer shows the announcer's news, once the rules agree with it.
func (d *daemon) followAnnouncer(ctx context.Context) {
	d.announced = d.announcer.View()
	d.conditions.Set("announce", d.announced.Conditions...)
	if in := d.sync.input; slices.Equal(d.floating(), in.Floating) && slices.Equal(d.elsewhere(in.Catalog), in.Elsewhere) {
		d.publish()
	} else {
		d.reconcile(ctx, dataplane.Trust)
	}
}

// elsewhere returns the floating source addresses that this node does not hold. It
// leaves out the other floating addresses, as their moves change no rule.
func (d *daemon) elsewhere(catalog *services.Catalog) []netip.Addr {
	if catalog.Size().Sourced == 0 {
		return nil
	}
	var pools []netip.Addr
	for _, s := range catalog.Services() {
		pools = append(pools, s.SourceAddress.Pool...)
	}
	slices.SortFunc(pools, netip.Addr.Compare)
	return slices.DeleteFunc(d.floating(), func(addr netip.Addr) bool {
		return services.InSorted(d.announced.Held, addr) || !services.InSorted(pools, addr)
	})
}

// floating leaves out what an earlier run announced under other settings.
func (d *daemon) floating() []netip.Addr {
	return slices.DeleteFunc(slices.Clone(d.announced.Floating), func(addr netip.Addr) bool {
		return !d.result.Settings.Announce.Covers(addr)
	})
}
