package files

import "time"

const (
	// loneDelay lets the few events of one save arrive together.
	loneDelay = time.Millisecond
	// Within burstWindow of a change, the next waits for burstQuiet of silence,
	// but for no longer than burstLimit.
	burstWindow = 100 * time.Millisecond
	burstQuiet  = 18 * time.Millisecond
	burstLimit  = 250 * time.Millisecond
	// After streamScans scans with no pause of streamQuiet between them, the
	// changes are a stream, and only such a pause ends it.
	streamScans = 3
	streamQuiet = 50 * time.Millisecond
)

// pace says when file events lead to a scan: at once for a lone change, and
// seldom during a burst.
type pace struct {
	first, last time.Time // of the events that await a scan
	busyUntil   time.Time
	streak      int
}

// event reports whether it is the first since the last scan. Later ones can only put that off.
func (p *pace) event(now time.Time) bool {
	pause := now.Sub(p.last)
	p.last = now
	if !p.first.IsZero() {
		return false
	}
	p.streak++
	if pause >= streamQuiet {
		p.streak = 0
	}
	p.first = now
	return true
}

// due returns the zero time when no event waits.
func (p *pace) due() time.Time {
	switch {
	case p.first.IsZero():
		return time.Time{}
	case p.first.After(p.busyUntil):
		return p.first.Add(loneDelay)
	case p.streak >= streamScans:
		return Earliest(p.last.Add(streamQuiet), p.first.Add(burstLimit))
	}
	return Earliest(p.last.Add(burstQuiet), p.first.Add(burstLimit))
}

// take is for a scan that starts. It returns when the first waiting event came.
func (p *pace) take() time.Time {
	first := p.first
	p.first = time.Time{}
	return first
}

func (p *pace) changed(now time.Time) { p.busyUntil = now.Add(burstWindow) }

// NextScan returns when the events so far ask for a scan, or the zero time.
func (s *Scanner) NextScan() time.Time { return s.pace.due() }

// Changed tells that a scan has changed the services, so that a burst may be under way.
func (s *Scanner) Changed() { s.pace.changed(time.Now()) }
