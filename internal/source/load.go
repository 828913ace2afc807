package source

import (
	"cmp"
	"context"
	"path/filepath"
	"sync"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

// Load reads everything once.
func Load(ctx context.Context, o Options) *Result {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r := newReader(o, nil)
	if fault := o.standInFault(); fault != "" {
		return nothing(r.scanner.defaults.settings, services.Problem{File: o.AsFile, Message: fault})
	}
	r.oneShot = true
	result, _ := r.first(ctx, o.LastGood)
	result.Warnings = append(result.Warnings, r.memory.warnings()...)
	if len(o.Sources) == 0 && o.AsDest == "" && !result.Nothing {
		result.record = new(r.ledger.record())
	}
	return result
}

// nothing is the Result of a read that could not be made.
func nothing(s *config.Settings, why services.Problem) *Result {
	return &Result{Settings: s, Catalog: services.NewCatalog(nil, services.Cluster{}, nil), Nothing: true, Problems: []services.Problem{why}}
}

// reader is a scanner, and the ledger that judges what it finds.
type reader struct {
	scanner *scanner
	ledger  *ledger
	memory  *memory // nil unless last good content is used
	oneShot bool    // a command reads, maybe beside a daemon
}

func newReader(o Options, n *notifier) *reader {
	o.ConfigPath = cmp.Or(o.ConfigPath, config.DefaultPath)
	if path, err := filepath.Abs(o.ConfigPath); err == nil {
		o.ConfigPath = path
	}
	if o.NoSettings {
		o.ConfigPath, o.ConfigRequired = "", false
	}
	if len(o.Sources) == 0 {
		o.Sources = nil
	}
	if progress := o.Progress; progress != nil {
		var one sync.Mutex
		o.Progress = func(file string, done, total int64) {
			one.Lock()
			defer one.Unlock()
			progress(file, done, total)
		}
	}
	s := newScanner(&o, n)
	return &reader{scanner: s, ledger: newLedger(&o, s.defaults)}
}

// first reads everything, and waits until it has.
func (r *reader) first(ctx context.Context, lastGood bool) (*Result, time.Time) {
	s, l, began := r.scanner, r.ledger, time.Now()
	s.notifier.begin()
	s.scanSettings(ctx, onDemand, began)
	r.await(ctx)
	stateDir := s.defaults.settings.StateDir
	if own := s.settingsReading(); own != nil && own.content != nil {
		stateDir = own.content.settings.StateDir
	}
	m := openMemory(stateDir)
	if l.served = m.index.ServiceCIDRs; l.replaceUnsafeFlag() {
		s.defaults = l.defaults
		delete(s.files, l.options.ConfigPath)
		s.scanSettings(ctx, onDemand, began)
		r.await(ctx)
	}
	start := l.startingSettings(s.settingsReading())

	var recalled *content
	if lastGood && l.options.Sources == nil {
		if r.memory = m; r.oneShot {
			m.index, m.fault = m.dir.Snapshot()
		}
		recalled = r.memory.recallSettings(s)
	}
	l.settings = cmp.Or(recalled, start)
	s.scanSources(ctx, l.settings.settings, onDemand, began)
	s.notifier.end()
	if r.await(ctx); ctx.Err() != nil {
		return nothing(l.settings.settings, services.Problem{Message: "reading the sources was cut short: " + context.Cause(ctx).Error()}), time.Time{}
	}
	if r.memory != nil && len(r.memory.index.Files) > 0 {
		l.restore(r.memory.recallFiles(s, recalled), r.memory.index.HeldOf)
		r.memory.index = store.Index{}
	}
	v := s.view(l.settings.settings)
	v.prompt, v.thorough = true, true
	result, wake := r.decide(v)
	result.Noticed, result.Took = began, time.Since(began)
	return result, wake
}

// await returns when no reading is owed, or those that are hang.
func (r *reader) await(ctx context.Context) {
	s := r.scanner
	patience := startPatience
	if r.oneShot {
		patience = stallTime
	}
	for ctx.Err() == nil && !s.owedSince().IsZero() {
		select {
		case done := <-s.finished:
			s.finish(ctx, done)
		case <-at(s.nextRetry(false)):
			s.retry(ctx)
		case <-time.After(time.Second):
			if s.underWay.silentFor(patience) {
				s.giveUp()
			}
		case <-ctx.Done():
		}
	}
}

func (r *reader) decide(v view) (*Result, time.Time) {
	s := r.scanner
	result, wake := r.ledger.decide(v)
	result.Noticed, result.Took = cmp.Or(s.noticed, v.now), s.took+time.Since(v.now)
	s.noticed, s.took = time.Time{}, 0
	return result, wake
}

// at returns a channel that delivers at the time, or never for the zero time.
func at(t time.Time) <-chan time.Time {
	if t.IsZero() {
		return nil
	}
	return time.After(time.Until(t))
}
