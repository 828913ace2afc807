package backend

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// maxLeft bounds the targets that are told apart after they have left a service.
const maxLeft = 32

// Counts holds connections by service and target. The zero target sums up those
// that are no longer told apart.
type Counts map[services.Name]map[netip.AddrPort]uint64

// Add counts n more connections.
func (c Counts) Add(name services.Name, target netip.AddrPort, n uint64) {
	if c[name] == nil {
		c[name] = map[netip.AddrPort]uint64{}
	}
	c[name][target] += n
}

// totals keeps the counts that the kernel loses when a rule or an element is replaced.
type totals struct {
	turn    chan struct{} // a lock, held during a write
	written *plan.Plan
	carried map[services.Name]*carried
}

// carried is what one service's counters had counted when they were reset. It never changes.
type carried struct {
	counts map[netip.AddrPort]uint64
	left   []netip.AddrPort // targets that the service no longer has, oldest first
}

func newTotals() *totals {
	return &totals{turn: make(chan struct{}, 1), carried: map[services.Name]*carried{}}
}

// during runs the write of a change, and keeps the counts that it has reset.
func (t *totals) during(change plan.Delta, write func() (Counts, error)) error {
	t.turn <- struct{}{}
	defer func() { <-t.turn }()
	reset, err := write()
	for _, c := range change.Services {
		if c.After == nil {
			delete(t.carried, c.Name)
		} else if reset[c.Name] != nil {
			t.carried[c.Name] = t.carried[c.Name].plus(reset[c.Name], c.After)
		}
	}
	if err == nil {
		t.written = change.To
	}
	return err
}

// plus takes over the map of counts. c may be nil.
func (c *carried) plus(counts map[netip.AddrPort]uint64, now *plan.Service) *carried {
	var left []netip.AddrPort
	if c != nil {
		for target, n := range c.counts {
			counts[target] += n
		}
		left = slices.Clone(c.left)
	}
	listed := map[netip.AddrPort]bool{{}: true}
	for _, port := range now.Ports {
		for _, t := range port.Targets() {
			listed[t.Address] = true
		}
	}
	left = slices.DeleteFunc(left, func(target netip.AddrPort) bool { return listed[target] })
	for _, target := range left {
		listed[target] = true
	}
	for target := range counts {
		if !listed[target] {
			left = append(left, target)
		}
	}
	for ; len(left) > maxLeft; left = left[1:] {
		counts[netip.AddrPort{}] += counts[left[0]]
		delete(counts, left[0])
	}
	return &carried{counts, left}
}

// snapshot waits for a write to end.
func (t *totals) snapshot(ctx context.Context) (*plan.Plan, map[services.Name]*carried, error) {
	select {
	case t.turn <- struct{}{}:
		defer func() { <-t.turn }()
		if t.written == nil {
			return nil, nil, errors.New("the rules are not written")
		}
		return t.written, maps.Clone(t.carried), nil
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}
}

// Counters implements Reporter. It holds up no write.
func (e *Engine) Counters(ctx context.Context, list []*services.Service) (Counts, error) {
	p, before, err := e.totals.snapshot(ctx)
	if err != nil {
		return nil, err
	}
	var planned []*plan.Service
	for _, s := range list {
		if s := p.Service(p.Catalog.Find(s.Name)); s != nil {
			planned = append(planned, s)
		}
	}
	if len(planned) == 0 {
		return nil, nil
	}
	counts, err := e.Count(ctx, planned)
	if err != nil {
		return nil, err
	}
	_, after, err := e.totals.snapshot(ctx)
	for _, s := range planned {
		if old := before[s.Name]; old != nil {
			for target, n := range old.counts {
				counts.Add(s.Name, target, n)
			}
		}
		// A write may have reset a counter before it was read, or after. Neither
		// figure counts a connection twice, so the larger is the better one.
		if now := after[s.Name]; now != nil {
			for target, n := range now.counts {
				if sum := counts[s.Name][target]; target.IsValid() && n > sum {
					counts.Add(s.Name, target, n-sum)
				}
			}
		}
	}
	return counts, err
}
