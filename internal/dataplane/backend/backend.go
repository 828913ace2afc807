// Package backend makes the kernel's packet filter hold a plan, in any proxy mode.
//
//	plan.Delta ─▶ Engine ─▶ Driver.Compile ─▶ Update ─▶ Driver.Commit ─▶ kernel
//	                ▲                                                      │
//	                └── Driver.Compare ◀─ Driver.Read ◀─ Driver.Changed ◀──┘
//
// The [Engine] decides what to write and when to read the rules back. It retries
// failed writes, repairs what others have changed, and keeps the counts of
// connections. A [Driver] only spells objects, and moves them in and out of the kernel.
package backend

import (
	"context"

	"stillproxy/internal/conditions"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Backend makes the kernel hold the plans of one address family. Only the methods
// of Reporter may be called from other goroutines.
type Backend interface {
	// Present reports whether an earlier run left rules.
	Present(context.Context) (bool, error)
	// Sync writes a change. The delta starts at the last plan that Sync took without
	// an error. With verify it also repairs what others may have changed, now or,
	// while Checking, in the call that follows Hooks.Checked.
	Sync(ctx context.Context, change plan.Delta, verify bool) (Written, error)
	// Drifted reports, at almost no cost, whether it is time to verify.
	Drifted() bool
	// Checking reports whether the rules are being read back.
	Checking() bool
	// Conditions are what the operator must fix, though the last write worked.
	Conditions() []conditions.Condition
	// Close leaves the rules as they are.
	Close()

	Reporter
}

// Reporter tells what the rules of a plan have met.
type Reporter interface {
	// Counters returns the connections that were sent to the targets of the listed services.
	Counters(context.Context, []*services.Service) (Counts, error)
	// Refused returns how many connections the rules have refused.
	Refused() (uint64, error)
	// FullAffinity warns of each service that has more clients than the kernel remembers.
	FullAffinity(*plan.Plan) []conditions.Condition
}

// AffinityFull is the code of what Reporter.FullAffinity returns.
var AffinityFull = conditions.Define("affinity-full", conditions.Note)

// Hooks tell a daemon what goes on beside its calls. Each may be nil.
type Hooks struct {
	// Alive is called often during a long call that is not yet taken for hung.
	Alive func()
	// Checked asks for a Sync, as the rules have been read back.
	Checked func()
}

// Written says what a sync wrote.
type Written struct {
	Chains, Jumps int
	Elements      int // of nftables sets and maps
	// Repaired counts those of ours that someone else had changed.
	Repaired int
	// Unrepaired means that there were such changes, and the write failed. It is not summed up.
	Unrepaired bool
	// Read means that the kernel's rules were read and compared.
	Read bool
}

// Add sums up two writes.
func (w *Written) Add(other Written) {
	w.Chains += other.Chains
	w.Jumps += other.Jumps
	w.Elements += other.Elements
	w.Repaired += other.Repaired
	w.Read = w.Read || other.Read
}

// Any reports whether anything was written.
func (w Written) Any() bool { return w.Chains+w.Jumps+w.Elements > 0 }

// Removal says what a clean-up did.
type Removal struct {
	Chains int
	// Left lists chains that stay, because a rule of someone else's needs them.
	Left []string
}
