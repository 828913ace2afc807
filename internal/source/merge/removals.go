package merge

import (
	"maps"
	"net/netip"
	"slices"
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
// take away, and places them again without blocked changes and around the services that stay.
func (d *Decision) settle() {
	d.place(nil)
	lost := d.lost()
	judged := setOf(lost)
	d.losses = len(lost)
	stay := d.enqueue(d.guarded(lost))
	if d.BlockedOf > 0 {
		d.makeOffers()
	}
	for again := len(stay) > 0; again; {
		// A service that stays may keep out the one that was to take over another's address.
		d.place(stay)
		again = false
		for _, old := range d.lost() {
			if stay[old.Name] == served && !judged[old] {
				stay[old.Name], again = pending, true
			}
		}
	}
	d.distribute(stay)
	d.Removing = slices.Contains(slices.Collect(maps.Values(stay)), pending)
}

// lost returns the active definitions that the placement takes away.
func (d *Decision) lost() []*definition {
	return slices.DeleteFunc(slices.Clone(d.displaced), func(old *definition) bool {
		_, changed := d.changes[old.Name]
		return !changed || !d.loses(old.Service)
	})
}

// loses reports whether an address of a service answers at none of its ports any
// more. Its node ports count as one address. The name does not count, unless it is all that it has.
func (d *Decision) loses(old *services.Service) bool {
	next := d.find(old.Name)
	stays := next != nil && answersLike(next.Service, old)
	if !old.Proxied() || stays && hasFrontendsOf(next.Service, old) {
		return !stays
	}
	unanswered := func(at []netip.Addr, ports []services.Port) bool {
		holder, _ := d.claims.Draft().Add(&services.Service{ClusterIPs: at, Ports: ports})
		return holder == nil || !answersLike(holder, old)
	}
	var ports []services.Port
	for _, p := range old.Ports {
		ports = append(ports, services.Port{Protocol: p.Protocol, Port: p.Port, EndPort: p.EndPort})
	}
	moved := false // services that are made again get other node ports too
	for i, a := range slices.Concat(old.ClusterIPs, old.ExternalIPs, old.LoadBalancerIPs) {
		if stays && i < len(old.ClusterIPs) && d.movesRange(a, next.Service) {
			moved = true
		} else if unanswered([]netip.Addr{a}, ports) {
			return true
		}
	}
	return !moved && slices.ContainsFunc(old.Ports, func(p services.Port) bool { return p.NodePort != 0 }) && unanswered(nil, old.Ports)
}

// hasFrontendsOf reports whether s starts with the addresses and ports of old.
func hasFrontendsOf(s, old *services.Service) bool {
	starts := func(list, with []netip.Addr) bool { return slices.Equal(list[:min(len(list), len(with))], with) }
	return starts(s.ClusterIPs, old.ClusterIPs) &&
		starts(s.ExternalIPs, old.ExternalIPs) &&
		starts(s.LoadBalancerIPs, old.LoadBalancerIPs) &&
		slices.EqualFunc(s.Ports[:min(len(s.Ports), len(old.Ports))], old.Ports, func(a, b services.Port) bool {
			a.Name, a.TargetPort = b.Name, b.TargetPort
			return a == b
		})
}

// covers reports whether s answers wherever old did.
func covers(s, old *services.Service) bool { return answersLike(s, old) && hasFrontendsOf(s, old) }

// movesRange reports whether a cluster IP has moved into a range that service_cidr names.
func (d *Decision) movesRange(from netip.Addr, now *services.Service) bool {
	return slices.ContainsFunc(d.Settings.ServiceCIDRs, func(r netip.Prefix) bool {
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
	return s.ExternalName != "" || usable(s) || old.ExternalName == "" && !usable(old)
}

// usable reports whether some endpoint is not down, and fits a port and a family of the service.
func usable(s *services.Service) bool {
	return slices.ContainsFunc(s.Endpoints, func(e services.Endpoint) bool {
		fitsFamily := len(s.ClusterIPs) == 0 || e.Host != "" || s.ProxiedIn(services.FamilyOf(e.Address))
		fitsPort := func(p services.Port) bool {
			_, serves := e.Serves(p)
			return serves
		}
		return e.State != services.Down && fitsFamily && (!s.Proxied() || slices.ContainsFunc(s.Ports, fitsPort))
	})
}

// enqueue brings the queue up to date, and returns the services that stay.
func (d *Decision) enqueue(lost []*definition) (stay map[services.Name]removalState) {
	now, count, queue := d.in.Now, len(d.from.active), d.from.removals
	counts := func(r removal) bool {
		return r.state == removed && !d.in.Force && (d.from.BlockedOf > 0 || now.Sub(r.at) < guardWindow)
	}
	if len(lost) == 0 {
		d.removals = slices.DeleteFunc(slices.Clone(queue), func(r removal) bool { return !counts(r) })
		return nil
	}
	seen := make(map[services.Name]time.Time, len(lost))
	for _, old := range lost {
		seen[old.Name] = now
	}
	// A block that ends starts the wait again: the other files may be on their way back.
	for _, r := range queue {
		if _, again := seen[r.Name]; again && r.state == pending {
			seen[r.Name] = r.at
		} else if !again && counts(r) && d.loses(r.Service) {
			d.removals = append(d.removals, r)
		}
	}
	latest := slices.MaxFunc(slices.Collect(maps.Values(seen)), time.Time.Compare)
	blockedFiles := d.guard(lost)
	stay = map[services.Name]removalState{}
	var waiting []removal
	for _, old := range lost {
		r := removal{definition: old, state: blocked, at: seen[old.Name]}
		if !blockedFiles[old.file] {
			r.state = pending
			if !d.waits(r, latest) {
				d.removals = append(d.removals, removal{old, removed, now, count})
				continue
			}
		}
		waiting, stay[old.Name] = append(waiting, r), r.state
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
	if next := d.find(r.Name); d.in.Reload || next != nil && (next.base == r.base || answersLike(next.Service, r.Service)) {
		return false
	}
	lastChance := r.at.Add(files.MoveTime + longestDelay)
	until := files.Earliest(latest.Add(files.MoveTime), lastChance)
	beingRead := !d.in.DirtySince.IsZero() && !d.in.DirtySince.After(r.at.Add(files.MoveTime))
	if beingRead && !until.After(d.in.Now) {
		until = lastChance
	}
	if until.After(d.in.Now) {
		d.wakeAt(until)
		return true
	}
	return beingRead && r.exported
}

// distribute tells each file what the placement made of its offer.
func (d *Decision) distribute(stay map[services.Name]removalState) {
	waiting, kept := map[string][]candidate{}, map[string][]*definition{}
	for _, c := range d.losers {
		waiting[c.file] = append(waiting[c.file], c)
		if c.exported && c.holder.Origin.File == c.file {
			c.problem.Code = services.ExportConflict
		}
		// A holder that is on its way out is no problem.
		if stay[c.holder.Name] == served {
			d.note(c.file, c.problem)
		}
	}
	for _, old := range d.kept {
		kept[old.file] = append(kept[old.file], old)
	}
	for _, f := range d.Files {
		f.waiting, f.kept = waiting[f.Path], kept[f.Path]
		f.noteRemovals(stay)
	}
}

// noteRemovals moves the file's settled version and revision on, as far as its removals have been made.
func (f *File) noteRemovals(stay map[services.Name]removalState) {
	behind := served
	for _, old := range f.kept {
		behind = max(behind, stay[old.Name])
	}
	if behind != pending {
		f.settled = f.Version
	}
	if behind == served {
		f.Revision = 0
		if f.Good != nil && !f.gone() {
			f.Revision = f.Good.Revision
		}
	}
}
