package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"sync"
	"time"

	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/resolve"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// inspectLimit is short, as a daemon answers from its last snapshot whatever it
// is busy with, and these commands are needed most when it hangs.
const inspectLimit = 3 * time.Second

// served is what the last sync wrote, by the daemon or by apply.
type served struct {
	facts control.Facts
	// receipt returns nil if there is none. It reads the content at the first call.
	receipt func() *dataplane.Input
	daemon  *control.Report // nil when none answers
	// unanswered tells a daemon that hangs, or has lost its socket, from one that is stopped.
	unanswered error
}

// served asks the daemon first. That has it finish writing the receipt, and finds
// its run_dir even where the settings now name another.
func (a *app) served(ctx context.Context) *served {
	soon, cancel := context.WithTimeout(ctx, inspectLimit)
	defer cancel()
	s, runDir := &served{}, a.settings().RunDir
	answer, err := control.Ask(soon, runDir, control.Request{Verb: control.Inspect})
	s.receipt = sync.OnceValue(func() *dataplane.Input {
		result, err := source.ReadReceipt(runDir, &control.Facts{})
		if err != nil {
			return nil
		}
		in, _ := inputOf(ctx, result, s.facts)
		return &in
	})
	if err == nil {
		s.facts, s.daemon = *answer.Facts, answer.Report
		runDir = s.facts.RunDir
		return s
	}
	_ = source.ReadReceiptRest(runDir, &s.facts) // without a receipt, none are known
	switch {
	case errors.Is(err, control.ErrNotRunning):
		s.facts.DNSPort = 0 // nobody listens there now
	case soon.Err() != nil:
		s.unanswered = fmt.Errorf("the daemon did not answer within %s", inspectLimit)
	default:
		s.unanswered = err
	}
	if s.unanswered != nil {
		a.complain("warning: %v", s.unanswered)
	}
	return s
}

// catalog returns the receipt's services, or nil.
func (s *served) catalog() *services.Catalog {
	if in := s.receipt(); in != nil {
		return in.Catalog
	}
	return nil
}

// steadily calls look until it is content, or until no sync came in between. A
// sync between two of look's reads would otherwise show as drift.
func (a *app) steadily(ctx context.Context, look func(*served) (content bool)) {
	before := a.served(ctx)
	for tries := 1; !look(before) && before.daemon != nil && tries < 3; tries++ {
		after := a.served(ctx)
		if after.daemon == nil || after.daemon.Revision == before.daemon.Revision && reflect.DeepEqual(after.facts, before.facts) {
			return
		}
		before = after
	}
}

// active is what the kernel should hold.
type active struct {
	dataplane.Input
	options source.Options
	sources *source.Result
}

// read reads the files with the flags, health results and host names of the last sync,
// so that none of them looks like an edit. With a daemon, its last good content stands in
// for invalid files, unless the options name other sources or another settings file.
func (a *app) read(ctx context.Context, options source.Options, s *served) active {
	if s.daemon != nil && !a.configGiven {
		options.ConfigPath = s.facts.ConfigPath
	}
	options.Flags = s.facts.Flags
	options.LastGood = s.daemon != nil && len(options.Sources) == 0 && options.AsDest == "" &&
		sameFile(options.ConfigPath, s.facts.ConfigPath)
	result := a.load(ctx, options)
	facts := s.facts
	if s.daemon == nil {
		facts.Names = nil   // Nobody follows them, so they are looked up.
		options.Flags = nil // The suggested fix is then apply, which takes none.
	}
	in, stage := inputOf(ctx, result, facts)
	if s.daemon == nil {
		a.list("warning", stage.Conditions(nil))
	}
	return active{in, options, result}
}

// active is read, but where the files cannot tell what is served, the receipt does.
// known is false if neither can.
func (a *app) active(ctx context.Context, s *served) (in active, known bool) {
	in = a.read(ctx, a.options(nil), s)
	rejected := slices.ContainsFunc(in.sources.Sources, func(s control.Source) bool { return s.Rejected })
	if !in.sources.Nothing && (!rejected || s.daemon != nil && s.daemon.Revision == in.sources.Catalog.Revision()) {
		return in, true
	}
	if receipt := s.receipt(); receipt != nil {
		in.Input, known = *receipt, true
	}
	return in, known
}

func inputOf(ctx context.Context, result *source.Result, facts control.Facts) (dataplane.Input, *resolve.Stage) {
	in := dataplane.InputOf(result)
	in.Failing, in.DNSPort, in.Floating, in.Elsewhere = facts.Failing, facts.DNSPort, facts.Floating, facts.Elsewhere
	in.LastFlannel.Networks, in.LastOverlays = facts.FlannelNetworks, facts.Overlays
	stage := serve(ctx, &in, resolve.Input{Memory: facts.Memory()}, resolve.Recall(in.Settings.StateDir))
	return in, stage
}

func sameFile(a, b string) bool {
	one, _ := os.Stat(a)
	other, _ := os.Stat(b)
	return a == b || os.SameFile(one, other)
}
