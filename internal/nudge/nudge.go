// Package nudge wakes a goroutine that has work to look for.
package nudge

// Chan holds at most one wake-up, so that any number of them lead to one look.
type Chan chan struct{}

// New returns a Chan with no wake-up in it.
func New() Chan { return make(Chan, 1) }

// Send never blocks.
func (c Chan) Send() {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Clear drops a wake-up for work that is about to be done anyway.
func (c Chan) Clear() {
	select {
	case <-c:
	default:
	}
}
