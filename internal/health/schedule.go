package health

import (
	"container/heap"
	"errors"
	"syscall"
	"time"
)

const (
	// batchGap is the time between batches. Waking up costs about as much as
	// a probe does, so probes that are due close together start together.
	batchGap = 50 * time.Millisecond
	// maxUrgent is how many added endpoints of one change are probed at once,
	// instead of being spread over the interval.
	maxUrgent = 64
	maxProbes = 8192
)

// probeLimit leaves half of the file descriptors to the rest of the daemon.
func probeLimit() int {
	files := syscall.Rlimit{Cur: 1024}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // fails only on a bad argument
	return int(min(files.Cur/2, maxProbes))
}

// target is one address under one check.
type target struct {
	plan
	standing
	rosters map[*roster]bool
	// passed means that an HTTP probe has been good. Unlike the standing, it is
	// not taken over from an earlier check.
	passed bool

	due   time.Time
	index int // in the agenda, or one of the values below

	wanted, queued    bool // a probe is due; it waits in a lane
	running           int
	started, recorded uint64 // serial numbers of probes
	silent            bool   // the latest probe timed out
	ports             []*sourcePort
}

const (
	unscheduled = -1
	arriving    = -2
)

// overlap is how many of a target's probes may be under way. With a timeout
// above the interval, one at a time would put off the result.
func (p pace) overlap() int { return min(int((p.timeout-1)/p.interval)+1, p.fall) }

// A probe of a silent endpoint holds its socket for the whole timeout. Such
// probes wait in lanes of their own, which can never take up all the room.
type lane uint8

const (
	answering lane = iota
	suspect        // silent, and not yet found dead
	dead           // silent, and found dead
	laneCount
)

func (l lane) share(limit int) int { return max(1, limit>>l) }

func (t *target) lane() lane {
	switch {
	case !t.silent:
		return answering
	case t.State != Down:
		return suspect
	}
	return dead
}

// schedule decides when probes start. The checker's lock guards it.
type schedule struct {
	epoch  time.Time
	limit  int // of probes under way
	agenda agenda
	alarm  *time.Timer
	queues [laneCount][]*target
	busy   [laneCount]int
}

// place gives new targets their first turn: the urgent ones now, the others
// evenly over their interval, in batches that all targets share.
func (c *Checker) place(urgent, others []*target, now time.Time) {
	for _, t := range urgent {
		t.due = now
		heap.Push(&c.agenda, t)
	}
	for i, t := range others {
		offset := t.interval / time.Duration(len(others)) * time.Duration(i)
		t.due = c.epoch.Add((now.Sub(c.epoch) + offset).Truncate(min(batchGap, t.interval)))
		heap.Push(&c.agenda, t)
	}
	c.setAlarm()
}

func (c *Checker) unschedule(t *target) {
	heap.Remove(&c.agenda, t.index)
	t.index = unscheduled
}

func (c *Checker) setAlarm() {
	if len(c.agenda) > 0 {
		c.alarm.Reset(time.Until(c.agenda[0].due))
	}
}

// tick starts the probes that are due.
func (c *Checker) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return
	}
	now := time.Now()
	for len(c.agenda) > 0 && !c.agenda[0].due.After(now) {
		t := c.agenda[0]
		// Turns that were missed, as in a paused machine, are not made up.
		t.due = t.due.Add(now.Sub(t.due).Truncate(t.interval) + t.interval)
		heap.Fix(&c.agenda, 0)
		t.wanted = true
		c.enqueue(t)
	}
	c.dispatch()
	c.setAlarm()
}

func (c *Checker) enqueue(t *target) {
	if t.wanted && !t.queued && t.running < t.overlap() {
		t.queued = true
		c.queues[t.lane()] = append(c.queues[t.lane()], t)
	}
}

// dispatch starts queued probes while there is room.
func (c *Checker) dispatch() {
	for l := range laneCount {
		for len(c.queues[l]) > 0 && c.busy[l] < l.share(c.limit) && c.busy[answering]+c.busy[suspect]+c.busy[dead] < c.limit {
			t := c.queues[l][0]
			c.queues[l][0], c.queues[l] = nil, c.queues[l][1:]
			t.wanted, t.queued = false, false
			if t.index != unscheduled {
				c.start(t, l)
			}
		}
	}
}

func (c *Checker) start(t *target, l lane) {
	c.busy[l]++
	t.running++
	t.started++
	serial, port := t.started, t.takePort()
	c.working.Go(func() {
		err := c.probe(c.ctx, t.plan, port)
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.ctx.Err() != nil {
			return
		}
		c.busy[l]--
		t.running--
		t.ports = append(t.ports, port)
		c.recordResult(t, serial, err)
		c.enqueue(t)
		c.dispatch()
	})
}

func (t *target) takePort() *sourcePort {
	if len(t.ports) == 0 {
		return new(sourcePort)
	}
	last := len(t.ports) - 1
	port := t.ports[last]
	t.ports = t.ports[:last]
	return port
}

func (c *Checker) recordResult(t *target, serial uint64, err error) {
	if errors.Is(err, errShortage) {
		t.LastError = err.Error()
		return
	}
	c.probes++
	if err != nil {
		c.failures++
	}
	if serial < t.recorded || t.index == unscheduled {
		return // a later probe has overtaken it, or nobody asks any more
	}
	t.recorded, t.silent = serial, errors.Is(err, errSilent)
	firstPass := err == nil && !t.passed && t.kind.IsHTTP()
	t.passed = t.passed || firstPass
	if t.record(err, t.pace, time.Now()) || firstPass {
		c.changed(t)
	}
}

// agenda is a heap of targets by their next turn.
type agenda []*target

func (a agenda) Len() int           { return len(a) }
func (a agenda) Less(i, j int) bool { return a[i].due.Before(a[j].due) }

func (a agenda) Swap(i, j int) {
	a[i], a[j] = a[j], a[i]
	a[i].index, a[j].index = i, j
}

func (a *agenda) Push(x any) {
	t := x.(*target)
	t.index = len(*a)
	*a = append(*a, t)
}

func (a *agenda) Pop() any {
	last := len(*a) - 1
	t := (*a)[last]
	(*a)[last], *a = nil, (*a)[:last]
	return t
}
