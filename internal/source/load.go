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
	"strings"
	"sync"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/screen"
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
		return r.nothing(services.Invalid.In(o.AsFile, "%s", why))
	}
	result := r.first(ctx, false)
	result.Conditions = append(result.Conditions, r.damage...)
	return result
}

// nothing is the Result of a read that could not be made.
func (r *reader) nothing(why conditions.Condition) *Result {
	result := r.resultOf(&merge.Outcome{Settings: r.defaults().Settings, Catalog: new(services.Catalog)})
	result.Nothing = true
	result.Conditions = append(result.Conditions, why)
	return result
}

// reader takes what the scanner finds through the merge.
type reader struct {
	options Options
	files   *files.Options
	scanner *files.Scanner
	state   *merge.State
	serving bool // something has been active, so an empty catalog is meant
	// inKernel names the services that had rules at a start without last good content, until the files explain them.
	inKernel []services.Name

	flagProblems, damage []conditions.Condition
	pins                 pins
	lapsed               pins            // have ended, but resume if the wrong content comes back
	rollback             *store.Rollback // the pins, as they are stored
	remembered           *Result         // what the last run left active, if that is known in full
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
	return &reader{options: o, files: f, scanner: files.NewScanner(f), rollback: &store.Rollback{}, lapsed: pins{}}
}

func (r *reader) defaults() *files.Content {
	return files.ParseSettings(r.files.ConfigPath, nil, r.files.Flags)
}

// first reads everything, and waits until it has.
func (r *reader) first(ctx context.Context, daemon bool) *Result {
	o, s, began := r.options, r.scanner, time.Now()
	lastGood := (daemon || o.LastGood) && r.files.Sources == nil
	own, defaults := s.ReadSettings(ctx, daemon), r.defaults()
	dirs := cmp.Or(own.Any(), defaults).Settings
	memory := recall(dirs, lastGood && !daemon)
	if r.replaceUnsafeFlag(defaults.Settings.ServiceCIDRs, memory.ServiceCIDRs) {
		own, defaults = s.ReadSettings(ctx, daemon), r.defaults()
	}
	options := merge.Options{
		ConfigRequired: o.ConfigRequired, NoOverrides: o.NoOverrides, SourcesGiven: r.files.Sources != nil,
		Defaults: defaults, Gateways: o.Gateways,
	}
	var lastSettings *files.Content
	if lastGood {
		memory.Current = func(path string) *files.Content { return s.Reading(path).Valid() }
		lastSettings = memory.Settings(r.files.ConfigPath, r.files.Flags)
		r.recallRollback(memory)
	}
	settings := cmp.Or(lastSettings, options.FirstSettings(own, memory.ServiceCIDRs))
	s.ReadSources(ctx, settings.Settings, daemon)
	if ctx.Err() != nil {
		return r.nothing(services.Invalid.New("reading the sources was cut short: %v", context.Cause(ctx)))
	}
	r.state = merge.New(options, settings, memory.ServiceCIDRs)
	if lastGood {
		if memory.Restore(r.state, lastSettings) {
			r.remembered = r.resultOf(r.state.Outcome)
		} else if o.InKernel != nil {
			r.inKernel = o.InKernel()
		}
		r.serving = r.state.Catalog.Size().Services > 0
		r.noteDamage(dirs.StateDir, memory.Damage)
	}
	pinned := s.Settings
	r.endPins(began, true)
	if s.Settings != pinned {
		s.ReadSources(ctx, settings.Settings, daemon) // the rollback of the settings has ended
	}
	result := r.decide(merge.Input{View: s.View(settings.Settings), Now: time.Now(), Reload: true})
	result.Took = time.Since(began)
	return result
}

// recall opens the receipt or the state directory, whichever is newer. beside means that a daemon may be writing them.
func recall(s *config.Settings, beside bool) *store.Memory {
	open := store.Recall
	if beside {
		open = store.Preload
	}
	memory := open(ReceiptDir(s.RunDir), s.StateDir)
	if memory.Run.SourcesGiven {
		return open(s.StateDir) // what `apply FILE` served is not the content of the configured sources
	}
	return memory
}

func (r *reader) recallRollback(memory *store.Memory) {
	versions, err := memory.Rollback()
	recalled, unread := r.pinsOf(versions)
	err = errors.Join(err, unread)
	if err != nil {
		r.damage = append(r.damage, stateDamaged.In(memory.Dir, "a rollback has ended, as %v: see `stillproxy history`, and roll back again", err))
	}
	r.setPins(recalled)
}

func (r *reader) noteDamage(dir string, err error) {
	switch {
	case errors.Is(err, store.ErrNewer):
		r.damage = append(r.damage, stateDamaged.In(dir, "the last good definitions in state_dir are not used, as %v", err))
	case err != nil:
		r.damage = append(r.damage, stateDamaged.In(dir,
			"state_dir was damaged (%v): the daemon writes it again from the sources; check the disk if this comes back", err))
	}
}

func (r *reader) decide(in merge.Input) *Result {
	result := r.resultOf(r.state.Commit(r.pins.decide(r.state, in)))
	result.Conditions = append(result.Conditions, r.flagProblems...)
	if !r.serving && result.Catalog.Size().Services == 0 {
		problems, _ := conditions.Split(result.Conditions)
		result.Nothing = len(problems) > 0 || len(result.Sources)+len(result.ServiceCIDRs) == 0
	}
	if path, count := r.state.MayHaveHad(r.inKernel); count == 0 || in.Force {
		r.inKernel = nil
	} else {
		result.Nothing = true
		result.Conditions = append(result.Conditions, stateLost.In(path,
			"it is invalid, empty or missing, its earlier content is not known, and the kernel has %s that no file defines, "+
				"so all rules are left as they are: fix the files or, if it is meant, run `stillproxy reload --force`",
			screen.Count(count, "service")))
	}
	r.serving = !result.Nothing
	result.Took, r.scanner.Took = r.scanner.Took+time.Since(in.Now), 0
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
	r.flagProblems = append(r.flagProblems,
		services.Invalid.In("command line", "--service-cluster-ip-range (service_cidr): %s: correct the flag, and restart", why))
	r.files.Flags = maps.Clone(r.files.Flags)
	delete(r.files.Flags, key)
	if len(served) > 0 {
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
	last := recall(defaults, false).SettingsFile()
	switch {
	case last != nil && string(last.Path) == o.ConfigPath, last == nil && !o.ConfigRequired:
		return nil
	case o.ConfigRequired:
		return fmt.Errorf("the settings file %s does not exist, so nothing was changed: put it in place, or correct --config", o.ConfigPath)
	}
	return fmt.Errorf("the last run had the settings file %s, and %s does not exist, so nothing was changed: "+
		"give --config, or make that file", last.Path, o.ConfigPath)
}
