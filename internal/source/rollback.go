package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
)

// resumeTime is how long a rollback can resume after its file was deleted or made invalid.
// A deploy may empty a directory, and then copy the same wrong file into it.
const resumeTime = 10 * time.Minute

// pin is the earlier version that a file is rolled back to.
type pin struct {
	store.Version
	content *files.Content // nil for a file that was not there
	goneAt  time.Time      // since when the file itself has been missing
	endedAt time.Time
}

// pins are the files that are rolled back, by path.
type pins map[string]*pin

// Rollback uses earlier versions instead of their files. check, unless nil, is shown what
// that would change: if it returns an error, nothing does. Otherwise Rollback returns as Reload does.
func (w *Watcher) Rollback(ctx context.Context, versions []store.Version, check func(before, after *Result) error) (*Result, error) {
	added, err := w.pinsOf(versions)
	if err != nil {
		return nil, err
	}
	return w.request(ctx, &reload{pins: added, check: check})
}

// EndRollback goes back to what the files hold. It returns as Reload does.
func (w *Watcher) EndRollback(ctx context.Context) (*Result, error) {
	return w.request(ctx, &reload{pins: pins{}})
}

func (r *reader) pinsOf(versions []store.Version) (pins, error) {
	all := pins{}
	for _, v := range versions {
		if v.Kind == files.Settings {
			v.Path = r.files.ConfigPath // whatever it was called then
		}
		c, err := v.Content(r.files.Flags)
		if err != nil {
			return nil, fmt.Errorf("the earlier content of %s cannot be read: %w", v.Path, err)
		}
		all[v.Path] = &pin{Version: v, content: c}
	}
	return all, nil
}

// with returns the pins that a request leads to. One with none ends the rollback.
func (p pins) with(added pins) pins {
	all := pins{}
	if len(added) > 0 {
		maps.Copy(all, p)
		maps.Copy(all, added)
	}
	return all
}

// rollBack takes on the pins of a request unless its check refuses, and reports whether the guard must stand aside.
func (w *Watcher) rollBack(r *reload, in merge.Input) (force bool, err error) {
	next := w.pins.with(r.pins)
	in.Reload = true
	without := in
	without.Next = in.Current // the scan has listed the sources that the rollback names
	before := w.pins.decide(w.state, without)
	for _, f := range before.Files {
		// A file that is invalid now may be put back to the wrong content, which is its last good.
		p := r.pins[f.Path]
		if p != nil && w.pins[f.Path] == nil && f.Latest != nil && identityOf(f.Good) != p.Identity {
			p.Over = identityOf(f.Good)
		}
	}
	for path, p := range r.pins {
		now := w.scanner.Reading(path).Any()
		p.Over += cmp.Or(w.pins[path], &pin{}).Over + identityOf(now)
		p.Export = now.IsExport() || p.content.IsExport()
	}
	// What a rollback removes is meant, but it must not let another file's change through.
	force = len(r.pins) > 0 && !slices.ContainsFunc(before.Files, func(f *merge.File) bool {
		return r.pins[f.Path] == nil && (f.State == merge.Blocked || before.BlockedOf > 0 && f.State == merge.Rejected)
	})
	if r.check != nil {
		in.Force = force
		err = r.check(ResultOf(before.Outcome), ResultOf(next.decide(w.state, in).Outcome))
	}
	if err == nil {
		w.setPins(next)
	}
	if len(r.pins) == 0 {
		clear(w.lapsed)
	}
	return force && err == nil, err
}

func identityOf(c *files.Content) string { return cmp.Or(c, &files.Content{}).Identity }

func (r *reader) setPins(p pins) {
	r.pins, r.rollback = p, &store.Rollback{}
	for _, path := range slices.Sorted(maps.Keys(p)) {
		*r.rollback = append(*r.rollback, p[path].Version)
	}
	r.scanner.Settings = p.settings(r.files.ConfigPath)
}

// settings returns those of a settings file that is rolled back, or nil.
func (p pins) settings(path string) *config.Settings {
	if p[path] == nil || p[path].content == nil {
		return nil
	}
	return p[path].content.Settings
}

// endPins ends the rollback of each file that has new content, or has been missing for longer
// than a save takes. It returns when to look again, or zero.
func (r *reader) endPins(now time.Time, reload bool) (wake time.Time) {
	left := maps.Clone(r.pins)
	end := func(path string) {
		r.lapsed[path], left[path].endedAt = left[path], now
		delete(left, path)
	}
	for path, p := range r.pins {
		switch {
		case p.Export:
		case p.Over != "" && r.scanner.Reading(path) == nil && isDeleted(path):
			p.goneAt = cmp.Or(p.goneAt, now)
			due := p.goneAt.Add(files.MoveTime)
			if !reload && now.Before(due) {
				wake = files.Earliest(wake, due)
			} else {
				end(path)
			}
		case strings.Contains(p.Over, identityOf(r.scanner.Reading(path).Any())):
			p.goneAt = time.Time{}
		default:
			end(path)
		}
	}
	r.resume(left, now)
	if !maps.Equal(left, r.pins) {
		r.setPins(left)
	}
	return wake
}

// resume adds the lapsed pins whose files have the wrong content again. Valid new content ends one for good.
func (r *reader) resume(active pins, now time.Time) {
	for path, p := range r.lapsed {
		reading := r.scanner.Reading(path)
		identity := identityOf(reading.Any())
		switch {
		case now.Sub(p.endedAt) > resumeTime:
			delete(r.lapsed, path)
		case identity != "" && strings.Contains(p.Over, identity):
			active[path], p.goneAt = cmp.Or(active[path], p), time.Time{}
			delete(r.lapsed, path)
		case reading.Valid() != nil:
			delete(r.lapsed, path)
		}
	}
}

func isDeleted(path string) bool {
	_, err := os.Lstat(path)
	_, dirErr := os.Stat(filepath.Dir(path))
	return errors.Is(err, fs.ErrNotExist) && dirErr == nil
}

// decide is merge.Decide with these files rolled back.
func (p pins) decide(s *merge.State, in merge.Input) *merge.Decision {
	in.Earlier = map[string]*files.Content{}
	for path, earlier := range p {
		in.Earlier[path] = earlier.content
	}
	return merge.Decide(s, in)
}

// resultOf is ResultOf with the rollback, and with what a receipt needs.
func (r *reader) resultOf(o *merge.Outcome) *Result {
	result := ResultOf(o)
	result.rollback, result.RolledBack = r.rollback, map[string]int{}
	result.run = store.Run{ConfigPath: store.Path(r.files.ConfigPath), Flags: r.files.Flags, SourcesGiven: r.files.Sources != nil}
	for _, v := range *r.rollback {
		rest := "what it holds now is ignored: fix it and save it, or run"
		if v.Export {
			rest = "new exports are ignored: once they are right, run"
		}
		result.RolledBack[v.Path] = v.Change
		result.Conditions = append(result.Conditions, RolledBack.In(v.Path,
			"it is rolled back to before change %d, and %s `stillproxy rollback --end`", v.Change, rest))
	}
	return result
}
