package daemon

import (
	"context"
	"maps"
	"net/netip"
	"time"

	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/traffic"
	"stillproxy/route"
	"stillproxy/services"
)

// watchReplies finds endpoints whose replies to a source_address go past this node. A real connection
// that is not answered raises the doubt, and probes decide. They go on until the way back is repaired.
func (d *daemon) watchReplies(ctx context.Context) {
	const period = 2 * time.Second
	failures := make(chan traffic.Event, 256)
	d.traffic.Subscribe(func(e traffic.Event) {
		if e.Kind == traffic.Unanswered {
			select {
			case failures <- e:
			default:
			}
		}
	})
	doubts := map[doctor.Return]traffic.Event{}
	for ; ctx.Err() == nil; time.Sleep(period) {
		for range len(failures) {
			e := <-failures
			r := doctor.Return{Endpoint: e.Endpoint.Addr()}
			if e.Source != e.Client.Addr() {
				r.Source = e.Source
			}
			doubts[r] = e
		}
		shown := d.shown.Load()
		if len(doubts) == 0 || shown.host == nil {
			continue
		}
		found, lost := doctor.LostReplies(ctx, shown.host, shown.input, shown.report.Announced, func(r doctor.Return) []netip.Addr {
			return witnesses(doubts[r], d.traffic.LastAnswerToOthers(r.Endpoint))
		})
		maps.DeleteFunc(doubts, func(r doctor.Return, _ traffic.Event) bool { return !lost[r] })
		d.conditions.Set("replies", found...)
	}
}

// witnesses returns the source addresses from which to try a failed connection again. answered
// is when its endpoint last answered a client's own address through this node.
func witnesses(failed traffic.Event, answered time.Time) []netip.Addr {
	nobody := route.FarAway[services.FamilyOf(failed.Source)]
	switch {
	case !failed.Source.IsValid():
		return nil
	case failed.Source != failed.Client.Addr():
		return []netip.Addr{failed.Source}
	case time.Since(answered) < 5*time.Second || answered.After(failed.Time):
		return nil // Others are served, so the server's firewall keeps this client out.
	case time.Since(failed.Time) > time.Minute:
		return []netip.Addr{nobody} // A client that has given up must not get answers for ever.
	case answered.IsZero():
		return []netip.Addr{failed.Source}
	}
	return []netip.Addr{nobody, failed.Source}
}
