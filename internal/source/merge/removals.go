package merge

import (
	"net/netip"
	"slices"
	"sort"
	"time"

	"stillproxy/internal/source/files"
	"stillproxy/services"
)

// A service that would lose an address or its last usable endpoint enters one
// queue. It is pending for a moment, as it may be on its way to another file or
// be the first of many. Then it is blocked, or it is removed and still counts
// for a minute.
const (
	// longestDelay is how much longer than files.MoveTime a removal is pending, while others follow it.
	longestDelay = 3 * time.Second
	// guardWindow is how long a removal counts.
	guardWindow = time.Minute
)

type removalState uint8

const (
	served removalState = iota // not in the queue
	pending
	blocked
	removed
)

type removal struct {
	*definition
	state removalState
	at    time.Time // when it was first seen; once removed, when that was
	of    int       // how many services there were before it was removed
}

// settle places the offers as if nothing had to wait, queues what that would
// take away, and places them again around the services that stay.
func (d *Decision) settle() {
	diff := d.differences()
	d.placement = d.place(diff, nil)
	lost := d.lost(diff)
	stay := d.enqueue(lost)
	queued := make(map[*definition]bool, len(lost))
	for _, old := range lost {
		queued[old] = true
	}
	for again := len(stay) > 0; again; {
		// A service that stays may keep out the one that was to take over another's address.
		d.placement = d.place(diff, stay)
		again = false
		for _, old := range d.lost(diff) {
			if name := old.base.Name; stay[name] == served && !queued[old] {
				stay[name], again = pending, true
			}
		}
	}
	d.losses = len(lost)
	d.distribute(stay)
}

// lost returns the active definitions that the placement takes away.
func (d *Decision) lost(diff differences) (lost []*definition) {
	for _, old := range diff.displaced {
		if _, changed := d.changes[old.base.Name]; changed && d.loses(old.service) {
			lost = append(lost, old)
		}
	}
	return lost
}

// loses reports whether an address of a service no longer answers. The name
// does not count, unless it is all that the service has.
func (d *Decision) loses(old *services.Service) bool {
	var now *services.Service
	if next := d.find(old.Name); next != nil && answersLike(next.service, old) {
		now = next.service
	}
	for _, addresses := range [...][]netip.Addr{old.ClusterIPs, old.ExternalIPs, old.LoadBalancerIPs} {
		for _, a := range addresses {
			if now != nil && (slices.Contains(now.ClusterIPs, a) || slices.Contains(now.ExternalIPs, a) || slices.Contains(now.LoadBalancerIPs, a) || d.movesRange(a, old, now)) {
				continue
			}
			probe := &services.Service{ClusterIPs: []netip.Addr{a}}
			for _, p := range old.Ports {
				probe.Ports = append(probe.Ports, services.Port{Protocol: p.Protocol, Port: p.Port, EndPort: p.EndPort})
			}
			if holder, _ := d.claims.Draft().Add(probe); holder == nil || !answersLike(holder, old) {
				return true
			}
		}
	}
	return len(old.MainAddresses()) == 0 && now == nil
}

// movesRange reports whether a cluster IP has moved into a range that service_cidr names.
func (d *Decision) movesRange(from netip.Addr, old, now *services.Service) bool {
	return slices.Contains(old.ClusterIPs, from) && slices.ContainsFunc(d.Settings.ServiceCIDRs, func(r netip.Prefix) bool {
		to, kept := now.ClusterIP(services.FamilyOf(from))
		if !kept {
			// Its family has left service_cidr.
			return len(services.FamilyOf(from).Ranges(d.Settings.ServiceCIDRs)) == 0 && services.InRanges(d.from.Settings.ServiceCIDRs, from)
		}
		return r.Contains(to) && !r.Contains(from)
	})
}

// answersLike reports whether s has a usable endpoint, or old had none either.
func answersLike(s, old *services.Service) bool {
	answers := func(s *services.Service) bool {
		return s.ExternalName != "" || slices.ContainsFunc(s.Endpoints, func(e services.Endpoint) bool { return e.State != services.Down })
	}
	return answers(s) || !answers(old)
}

// enqueue brings the queue up to date, and returns the services that stay.
func (d *Decision) enqueue(lost []*definition) (stay map[services.Name]removalState) {
	now, count, queue := d.in.Now, len(d.from.active), d.from.removals
	counts := func(r removal) bool {
		return r.state == removed && !d.in.Force && (d.from.BlockedOf > 0 || now.Sub(r.at) < guardWindow)
	}
	// Those that are removed come first, the oldest at the front.
	if len(lost) == 0 {
		if first := slices.IndexFunc(queue, counts); first >= 0 {
			d.removals = queue[first:sort.Search(len(queue), func(i int) bool { return queue[i].state != removed })]
		}
		return nil
	}
	seen := make(map[services.Name]time.Time, len(lost))
	for _, old := range lost {
		seen[old.base.Name] = now
	}
	for _, r := range queue {
		if _, again := seen[r.base.Name]; again && r.state != removed {
			seen[r.base.Name] = r.at
		} else if !again && counts(r) && d.loses(r.service) {
			d.removals = append(d.removals, r)
		}
	}
	var latest time.Time
	for _, at := range seen {
		if at.After(latest) {
			latest = at
		}
	}
	blockedFiles := d.guard(lost)
	stay = map[services.Name]removalState{}
	var waiting []removal
	for _, old := range lost {
		r := removal{definition: old, state: blocked, at: seen[old.base.Name]}
		if !blockedFiles[old.file] {
			if r.state = pending; !d.waits(r, latest) {
				d.removals = append(d.removals, removal{old, removed, now, count})
				continue
			}
		}
		waiting, stay[old.base.Name] = append(waiting, r), r.state
	}
	if d.in.Force || d.Settings.MaxRemoval >= 1 {
		d.removals = nil // what was meant counts against no later change
	}
	d.removals = append(d.removals, waiting...)
	return stay
}

// waits reports whether a removal is still pending, and notes when that may end.
// It also is while a file that had changed by then is still being read, though
// a slow export delays a removal from a service file only for a while.
func (d *Decision) waits(r removal, latest time.Time) bool {
	// A new address, or an override, is in no other file.
	if next := d.find(r.base.Name); d.in.Reload || next != nil && (next.base == r.base || answersLike(next.service, r.service)) {
		return false
	}
	lastChance := r.at.Add(files.MoveTime + longestDelay)
	until := files.Earliest(latest.Add(files.MoveTime), lastChance)
	beingRead := !d.in.DirtySince.IsZero() && !d.in.DirtySince.After(r.at.Add(files.MoveTime))
	if beingRead && !until.After(d.in.Now) {
		until = lastChance
	}
	if until.After(d.in.Now) {
		d.Wake = files.Earliest(d.Wake, until)
		return true
	}
	return beingRead && r.exported
}

// distribute tells each file what the placement made of its offer.
func (d *Decision) distribute(stay map[services.Name]removalState) {
	byPath := map[string]*File{}
	for f := range d.drafts() {
		byPath[f.Path], f.waiting, f.kept, f.problems, f.warnings, f.blockedAs = f, nil, nil, nil, nil, ""
	}
	for _, c := range d.candidates {
		if c.placed {
			continue
		}
		f := byPath[c.file]
		f.waiting = append(f.waiting, candidate{definition: c.definition, holder: c.holder, problem: c.problem})
		switch {
		case stay[c.holder.Name] != served: // the holder is on its way out
		case c.exported && c.holder.Origin.File == f.Path:
			f.warnings = append(f.warnings, c.problem)
		default:
			f.problems = append(f.problems, c.problem)
		}
	}
	behind := map[string]bool{}
	for _, old := range d.kept {
		f, state := byPath[old.file], stay[old.base.Name]
		f.kept, behind[f.Path] = append(f.kept, old), behind[f.Path] || state != served
		if state == blocked {
			f.blockedAs = f.version()
		}
	}
	for f := range d.drafts() {
		if f.blockedAs != "" && f.State != Rejected {
			f.State = Blocked
		}
		if !behind[f.Path] {
			if f.Revision = 0; f.Good != nil && !f.gone() {
				f.Revision = f.Good.Revision
			}
		}
	}
}
