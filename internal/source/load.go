package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

// Load reads everything once.
func Load(ctx context.Context, o Options) *Result {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r := newReader(o)
	if why := r.files.CheckAsFile(); why != "" {
		return nothing(r.defaults().Settings, conditions.Condition{File: o.AsFile, Message: why})
	}
	result := r.first(ctx, false)
	result.Warnings = append(result.Warnings, r.damage...)
	result.storable = len(o.Sources) == 0 && o.AsDest == "" && !result.Nothing
	return result
}

// nothing is the Result of a read that could not be made.
func nothing(s *config.Settings, why conditions.Condition) *Result {
	return &Result{Settings: s, Catalog: services.NewCatalog(nil, services.Cluster{}, nil), Nothing: true, Problems: []conditions.Condition{why}}
}

// reader takes what the scanner finds through the merge.
type reader struct {
	options Options
	files   *files.Options
	scanner *files.Scanner
	state   *merge.State
	serving bool // something has been active, so an empty catalog is meant

	stateDir             *store.Dir // nil unless last good content is used
	flagProblems, damage []conditions.Condition
	pins                 pins
	remembered           *Result // for Remembered
}

func newReader(o Options) *reader {
	f := &files.Options{ConfigPath: cmp.Or(o.ConfigPath, config.DefaultPath), Flags: o.Flags, AsDest: o.AsDest, AsFile: o.AsFile}
	if path, err := filepath.Abs(f.ConfigPath); err == nil {
		f.ConfigPath = path
	}
	if o.NoSettings {
		f.ConfigPath, o.ConfigRequired = "", false
	}
	if len(o.Sources) > 0 {
		f.Sources = o.Sources
	}
	if o.Progress != nil {
		var one sync.Mutex
		f.Progress = func(file string, done, total int64) {
			one.Lock()
			defer one.Unlock()
			o.Progress(file, done, total)
		}
	}
	return &reader{options: o, files: f, scanner: files.NewScanner(f), pins: pins{byPath: map[string]pin{}}}
}

func (r *reader) defaults() *files.Content {
	return files.ParseSettings(r.files.ConfigPath, nil, r.files.Flags)
}

// first reads everything, and waits until it has.
func (r *reader) first(ctx context.Context, daemon bool) *Result {
	o, s, began := r.options, r.scanner, time.Now()
	own, defaults := s.ReadSettings(ctx, daemon), r.defaults()
	dirs := defaults.Settings
	if own != nil && own.Content != nil {
		dirs = own.Content.Settings
	}
	dir, lastGood := store.At(dirs.StateDir), (daemon || o.LastGood) && r.files.Sources == nil
	memory := dir.Recall(dirs.RunDir, lastGood && !daemon)
	if r.replaceUnsafeFlag(defaults.Settings.ServiceCIDRs, memory.ServiceCIDRs) {
		own, defaults = s.ReadSettings(ctx, daemon), r.defaults()
	}
	options := merge.Options{
		ConfigRequired: o.ConfigRequired, NoOverrides: o.NoOverrides, SourcesGiven: r.files.Sources != nil, Defaults: defaults, Gateways: o.Gateways,
	}
	settings := options.FirstSettings(own, memory.ServiceCIDRs)
	if lastGood {
		memory.Current = func(path string) *files.Content { return s.Reading(path).Valid() }
		settings = cmp.Or(memory.Settings(r.files.ConfigPath, r.files.Flags), settings)
		r.damage = r.recallPins(dirs.StateDir)
		if r.scanner.Settings != nil && r.pins.byPath[r.files.ConfigPath].savedAgain(own) {
			r.scanner.Settings = nil
		}
	}
	if s.ReadSources(ctx, settings.Settings, daemon); ctx.Err() != nil {
		return nothing(settings.Settings, conditions.Condition{Message: "reading the sources was cut short: " + context.Cause(ctx).Error()})
	}
	if r.state = merge.New(options, settings, memory.ServiceCIDRs); lastGood {
		memory.Restore(r.state)
		r.stateDir, r.damage, r.serving = dir, append(r.damage, memory.Warnings()...), r.state.Catalog != nil
	}
	if daemon && lastGood && memory.Whole() {
		r.remembered = ResultOf(r.state.Outcome)
		r.pins.report(r.remembered)
	}
	r.endSavedPins(daemon)
	result := r.decide(merge.Input{View: s.View(settings.Settings), Now: time.Now(), Reload: true})
	result.Noticed, result.Took = began, time.Since(began)
	return result
}

func (r *reader) decide(in merge.Input) *Result {
	in.Current, in.Next = r.pins.over(in.Current), r.pins.over(in.Next)
	result, s := ResultOf(r.state.Commit(merge.Decide(r.state, in))), r.scanner
	r.pins.report(result)
	result.Problems = slices.Concat(r.flagProblems, result.Problems)
	result.Nothing = !r.serving && result.Catalog.Size().Services == 0 && (len(result.Problems) > 0 || len(result.Sources)+len(result.ServiceCIDRs) == 0)
	r.serving = !result.Nothing
	result.Noticed, result.Took = cmp.Or(s.Noticed, in.Now), s.Took+time.Since(in.Now)
	s.Noticed, s.Took = time.Time{}, 0
	return result
}

// replaceUnsafeFlag uses the served ranges instead of a flag that would cut the host
// off. Unlike a file, it cannot be corrected while we run, so it must not block the
// other settings. It reports whether the flags have changed.
func (r *reader) replaceUnsafeFlag(flag, served []netip.Prefix) bool {
	const key = "service_cidr"
	why := r.options.CutsOff(flag, served)
	if why == "" {
		return false
	}
	r.flagProblems = []conditions.Condition{{File: "command line", Message: "--service-cluster-ip-range (service_cidr): " + why + ": correct the flag, and restart"}}
	r.files.Flags = maps.Clone(r.files.Flags)
	if delete(r.files.Flags, key); len(served) > 0 {
		r.files.Flags[key] = strings.ReplaceAll(strings.Trim(fmt.Sprint(served), "[]"), " ", ",")
	}
	return true
}

// CheckSettingsFile refuses a start without the settings file that is required,
// or that the last run had. Last good settings would count their sources from
// the wrong path, find none, and remove the services.
func (o Options) CheckSettingsFile() error {
	if _, err := os.Stat(o.ConfigPath); !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	defaults, _, _ := config.Parse(o.ConfigPath, nil, o.Flags)
	index, _ := store.At(defaults.StateDir).Index()
	i := slices.IndexFunc(index.Files, func(f store.File) bool { return f.Kind == files.Settings })
	switch {
	case i >= 0 && index.Files[i].Path == o.ConfigPath, i < 0 && !o.ConfigRequired:
		return nil
	case o.ConfigRequired:
		return fmt.Errorf("the settings file %s does not exist, so nothing was changed: put it in place, or correct --config", o.ConfigPath)
	}
	return fmt.Errorf("the last run had the settings file %s, and %s does not exist, so nothing was changed: give --config, or make that file", index.Files[i].Path, o.ConfigPath)
}
