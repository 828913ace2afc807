package source

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
)

// RolledBack is the kind of the problem that lasts as long as a rollback.
const RolledBack conditions.ProblemKind = "rollback"

const rollbackFile = "rollback.gz"

// pin is an earlier version that the merge is shown instead of a file.
type pin struct {
	store.Version
	reading *files.Reading // nil hides the file
}

// pins are the files that are rolled back.
type pins struct {
	dir     string
	byPath  map[string]pin
	unsaved error
}

// Rollback uses earlier versions instead of their files, as the undoing of a
// numbered change. It returns as Reload does.
func (w *Watcher) Rollback(ctx context.Context, change int, versions []store.Version) (*Result, error) {
	list, err := w.pinsOf(versions)
	if err != nil {
		return nil, err
	}
	return w.request(ctx, &reload{prepare: func() (force bool) {
		for _, p := range list {
			now := w.scanner.Reading(p.Path)
			p.Change, p.Over, p.Export = change, saveOf(now), p.reading.Valid().IsExport() || now.Valid().IsExport()
			w.pins.byPath[p.Path] = p
		}
		w.pinsChanged(true)
		// What a rollback removes is meant, but it must not let another file's change through.
		return !slices.ContainsFunc(w.decided.outcome.Files, func(f *merge.File) bool {
			return (f.State == merge.Blocked || f.Unknown) && w.pins.byPath[f.Path].Change == 0
		}) && (!w.decided.Held || w.decided.outcome.Files[0].State != merge.Rejected)
	}})
}

// EndRollback goes back to what the files hold. It returns as Reload does.
func (w *Watcher) EndRollback(ctx context.Context) (*Result, error) {
	return w.request(ctx, &reload{prepare: func() bool {
		clear(w.pins.byPath)
		w.pinsChanged(true)
		return false
	}})
}

func (r *reader) pinsOf(versions []store.Version) (list []pin, err error) {
	for _, v := range versions {
		if v.Kind == files.Settings {
			v.Path = r.files.ConfigPath // whatever it was called then
		}
		c, err := v.Content(r.files.Flags)
		if err != nil {
			return nil, fmt.Errorf("the earlier content of %s cannot be read: %w", v.Path, err)
		}
		if list = append(list, pin{Version: v}); c != nil {
			list[len(list)-1].reading = &files.Reading{Content: c, Modified: time.Now()}
		}
	}
	return list, nil
}

// reread reports whether a request needs a look at the files. With watch off, a
// rollback must not apply what has been saved for the next reload.
func (w *Watcher) reread(r *reload) bool {
	wanted, active := w.scanner.Wanted(), w.decided.Settings
	return r.prepare == nil || w.watching() || wanted != nil && (!slices.Equal(wanted.Sources, active.Sources) || wanted.EtcdPrefix != active.EtcdPrefix)
}

// recallPins takes up the rollback of the last run.
func (r *reader) recallPins(dir string) (damage []conditions.Condition) {
	r.pins.dir = dir
	versions, err := store.ReadVersions(dir, rollbackFile)
	if _, unopened := errors.AsType[*fs.PathError](err); unopened {
		return nil
	}
	list, unread := r.pinsOf(versions)
	if err = errors.Join(err, unread); err != nil {
		return []conditions.Condition{{File: dir, Message: fmt.Sprintf("a rollback has ended, as %v: see `stillproxy history`, and roll back again", err)}}
	}
	for _, p := range list {
		r.pins.byPath[p.Path] = p
	}
	r.pinsChanged(false)
	return nil
}

func (r *reader) pinsChanged(save bool) {
	if r.scanner.Settings = nil; r.pins.byPath[r.files.ConfigPath].reading != nil {
		r.scanner.Settings = r.pins.byPath[r.files.ConfigPath].reading.Content.Settings
	}
	if save && r.pins.dir != "" {
		var list []store.Version
		for _, p := range r.pins.byPath {
			list = append(list, p.Version)
		}
		r.pins.unsaved = store.WriteVersions(r.pins.dir, rollbackFile, list)
	}
}

// saveOf tells one save of a file from any other, even with the same bytes. A
// file that is missing or unreadable gives "".
func saveOf(r *files.Reading) string {
	if r == nil || r.Content == nil {
		return ""
	}
	return fmt.Sprint(r.Content.Identity, r.Modified.UnixNano())
}

func (p pin) savedAgain(now *files.Reading) bool { return saveOf(now) != "" && saveOf(now) != p.Over }

// endSavedPins ends the rollback of each file that was saved again, or deleted.
// It reports whether the settings file is among them.
func (r *reader) endSavedPins(save bool) (settings bool) {
	count, hadSettings := len(r.pins.byPath), r.scanner.Settings != nil
	maps.DeleteFunc(r.pins.byPath, func(path string, p pin) bool {
		now := r.scanner.Reading(path)
		return !p.Export && (p.savedAgain(now) || now == nil && p.Over != "" && isDeleted(path))
	})
	if len(r.pins.byPath) < count {
		r.pinsChanged(save)
	}
	return hadSettings && r.scanner.Settings == nil
}

func isDeleted(path string) bool {
	_, err := os.Lstat(path)
	_, dirErr := os.Stat(filepath.Dir(path))
	return errors.Is(err, fs.ErrNotExist) && dirErr == nil
}

// over returns the layout with the earlier versions in it.
func (p *pins) over(l files.Layout) files.Layout {
	if len(p.byPath) == 0 {
		return l
	}
	entries, left := make([]files.Entry, 0, len(l.Entries)), maps.Clone(p.byPath)
	show := func(path string) {
		if reading := left[path].reading; reading != nil {
			entries = append(entries, files.Entry{Path: path, Reading: reading})
		}
		delete(left, path)
	}
	for _, e := range l.Entries {
		if _, pinned := left[e.Path]; pinned {
			show(e.Path)
		} else {
			entries = append(entries, e)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(left)) {
		show(path)
	}
	l.Entries = entries
	return l
}

// report adds the rollback to a result.
func (p *pins) report(r *Result) {
	r.RolledBack = make(map[string]int, len(p.byPath))
	for _, path := range slices.Sorted(maps.Keys(p.byPath)) {
		one := p.byPath[path]
		message := fmt.Sprintf("it is rolled back to before change %d, and what it holds now is ignored: fix it and save it, or run `stillproxy rollback --end`", one.Change)
		if one.Export {
			message = fmt.Sprintf("it is rolled back to before change %d, and new exports are ignored: once they are right, run `stillproxy rollback --end`", one.Change)
		}
		if p.unsaved != nil {
			message += "; a restart ends the rollback too, as state_dir cannot be written"
		}
		r.RolledBack[path], r.Problems = one.Change, append(r.Problems, conditions.Condition{File: path, Kind: RolledBack, Message: message})
	}
}

// Remembered returns, once, what the last run left active. It is nil if that is not known in full.
func (w *Watcher) Remembered() (last *Result) {
	last, w.remembered = w.remembered, nil
	return last
}

// SettingsPath returns the path of the settings file.
func (r *Result) SettingsPath() string {
	if len(r.outcome.Files) == 0 {
		return ""
	}
	return r.outcome.Files[0].Path
}
