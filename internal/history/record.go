package history

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

const (
	textLimit    = 4 << 20
	contentLimit = 32 << 20
	// lateRemovals is how long after a save its removals may still come.
	lateRemovals = 5 * time.Second
	// Keeping the content of exports takes a twentieth of the time and 100 kB/s of
	// the disk at most, once it has used up exportBurst.
	exportRest    = 20
	exportPerByte = 10 * time.Microsecond
	exportBurst   = time.Minute
)

// Recorder writes the history. It is for one goroutine.
type Recorder struct {
	journal
	last      *source.Result
	recent    map[string]*save  // by path
	troubles  map[string]string // by path: why the file is rejected or blocked
	paidUntil time.Time         // for the exports that were kept
}

// save is an entry in the making.
type save struct {
	Entry
	before map[string]*files.Content // by path; nil for a file that was not there
}

// NewRecorder compares the first result with what the last run left, which may be nil.
func NewRecorder(stateDir string, remembered *source.Result) *Recorder {
	return &Recorder{
		journal: journal{stateDir: stateDir, text: budget{limit: textLimit}, content: budget{limit: contentLimit}},
		last:    remembered, recent: map[string]*save{}, troubles: map[string]string{},
	}
}

// Add records what did not come from a file.
func (r *Recorder) Add(kind Kind, at time.Time, message string, changes ...services.Difference) error {
	e := Entry{Time: at, Kind: kind, Message: message}
	e.add(changes...)
	return r.write(&e, nil)
}

// Follow records how a result differs from the one before.
func (r *Recorder) Follow(now *source.Result, at time.Time) error {
	was := r.last
	maps.DeleteFunc(r.recent, func(_ string, s *save) bool { return at.Sub(s.Time) > lateRemovals })
	if r.last = now; was == now {
		return nil
	} else if was == nil {
		return r.Add(Started, at, "with "+screen.Count(now.Catalog.Size().Services, "service")+", and nothing remembered to compare them with")
	}
	saves, byPath := r.sortFiles(was, now, at)
	settings := byPath[now.SettingsPath()]
	// owner finds the save that changed a service of the file.
	owner := func(path string) *save {
		earlier, applied := r.recent[path], slices.IndexFunc(saves, func(s *save) bool { return s.Kind != Rejected })
		s := cmp.Or(byPath[path], settings)
		if s == nil && applied >= 0 && (earlier == nil || earlier.Export) {
			s = saves[applied]
		}
		if s = cmp.Or(s, earlier, r.recent[now.SettingsPath()]); s == nil {
			s = &save{Entry: Entry{Time: at, Kind: Applied, Files: []string{path}}}
		}
		if !slices.Contains(saves, s) {
			saves = append(saves, s)
		}
		return s
	}
	if changes := CompareSettings(was.Settings, now.Settings); len(changes) > 0 {
		owner(now.SettingsPath()).add(changes...)
	}
	for _, c := range now.Catalog.ChangesSince(was.Catalog) {
		path := cmp.Or(c.After, c.Before).Origin.File
		if c.Before != nil && byPath[path] == nil {
			path = c.Before.Origin.File
		}
		if s := owner(path); len(s.Changes) < maxChanges {
			s.add(c.Differences()...)
		} else {
			s.MoreChanges++
		}
	}
	maps.Copy(r.recent, byPath)
	var errs []error
	for _, s := range saves {
		// A timer's export is mostly the same as the last.
		if len(s.Changes) > 0 || s.Message != "" || !s.Export {
			errs = append(errs, r.finish(s))
		}
	}
	return errors.Join(errs...)
}

// sortFiles makes one entry of the files that were saved together, but keeps
// exports apart: to undo an edit must not stop an export. byPath has no rejected file.
func (r *Recorder) sortFiles(was, now *source.Result, at time.Time) (saves []*save, byPath map[string]*save) {
	byPath, exports, problems := map[string]*save{}, map[string]bool{}, map[string][]conditions.Condition{}
	for _, p := range now.Problems {
		problems[p.File] = append(problems[p.File], p)
	}
	join := func(path string, kind Kind, message string) *save {
		i := slices.IndexFunc(saves, func(s *save) bool { return s.Kind == kind && s.Export == exports[path] })
		if i < 0 || kind == Rejected && len(saves) < maxFiles {
			i, saves = len(saves), append(saves, &save{Entry{Time: at, Kind: kind, Export: exports[path]}, map[string]*files.Content{}})
		}
		s := saves[i]
		if s.Message = cmp.Or(s.Message, message); len(s.Files) < maxFiles {
			s.Files = append(s.Files, path)
		} else {
			s.MoreFiles++
		}
		if kind != Rejected {
			byPath[path] = s
		}
		return s
	}
	for _, path := range slices.Sorted(maps.Keys(now.RolledBack)) {
		if id := now.RolledBack[path]; id != was.RolledBack[path] {
			join(path, Rollback, fmt.Sprintf("to before change %d", id))
		}
	}
	for _, c := range now.FileChangesSince(was) {
		// A file that comes or goes with the sources setting is that setting's change.
		if byPath[c.Path] != nil || c.Path != now.SettingsPath() && (!reads(was.Settings, c.Path) || !reads(now.Settings, c.Path)) {
			continue
		}
		exports[c.Path] = cmp.Or(c.After, c.Before).IsExport() || (&control.Source{Format: c.Format}).IsExport()
		kind, message, trouble := Applied, "", r.troubles[c.Path]
		switch delete(r.troubles, c.Path); {
		case c.State == merge.Rejected:
			kind, message = Rejected, firstProblem(problems[c.Path])
		case c.State == merge.Blocked:
			kind, message = Blocked, "the mass-removal guard keeps the services that this would remove"
		case c.State == merge.Deleted && c.After == nil:
			message = "deleted"
		case trouble != "" && !isSaved(c):
			message = "no longer rejected or blocked"
		}
		if kind != Applied {
			r.troubles[c.Path] = message
		}
		if id := was.RolledBack[c.Path]; id != now.RolledBack[c.Path] {
			message = strings.TrimSuffix(fmt.Sprintf("the rollback of change %d ended; %s", id, message), "; ")
		}
		if !isSaved(c) && (message == "" || message == trouble) {
			continue
		}
		if exports[c.Path] && message == trouble {
			message = "" // a timer's next export is news only if it changes something
		}
		s := join(c.Path, kind, message)
		if kind != Applied {
			s.concerns(c.Before, problems[c.Path])
		}
		if kind != Rejected && isSaved(c) {
			s.Saved, s.before[c.Path] = true, c.Before
			// An export with no effect so far may yet have a removal to come.
			if earlier := r.recent[c.Path]; earlier != nil && earlier.ID == 0 && earlier.before[c.Path] != nil {
				s.before[c.Path] = earlier.before[c.Path]
			}
		}
	}
	return saves, byPath
}

func reads(s *config.Settings, path string) bool {
	return slices.Contains(s.Sources, path) || slices.Contains(s.Sources, filepath.Dir(path))
}

// isSaved reports whether the file has other content, and one that can be put back.
func isSaved(c source.FileChange) bool {
	if c.Before == nil || c.After == nil {
		return c.Before != c.After && cmp.Or(c.Before, c.After).Kind != files.Settings
	}
	return c.Before != c.After && (c.Before.Identity != c.After.Identity || c.After.Identity == "")
}

func firstProblem(list []conditions.Condition) string {
	if len(list) == 0 {
		return "its last good content stays active"
	}
	p := list[0]
	if p.File = ""; p.Line > 0 {
		return fmt.Sprintf("line %d: %v", p.Line, p)
	}
	return p.Error()
}

// concerns notes the services under which a save that was turned down is to be found.
func (s *save) concerns(before *files.Content, problems []conditions.Condition) {
	note := func(name string) {
		if name != "" && len(s.Services) < maxChanges && !slices.Contains(s.Services, name) {
			s.Services = append(s.Services, name)
		}
	}
	for _, p := range problems {
		note(p.Service)
	}
	if before != nil && before.Document != nil && !s.Export {
		for _, service := range before.Document.Services {
			note(service.Name.String())
		}
	}
}

// finish writes a save, or what has been added to it since.
func (r *Recorder) finish(s *save) error {
	var earlier []store.Version
	began, used := time.Now(), r.content.used
	if !s.Export || r.paidUntil.Sub(began) < exportBurst {
		for _, path := range slices.Sorted(maps.Keys(s.before)) {
			earlier = append(earlier, store.VersionOf(path, s.before[path]))
		}
	}
	err := r.write(&s.Entry, earlier)
	if s.Export && len(earlier) > 0 {
		cost := exportRest*time.Since(began) + exportPerByte*time.Duration(max(0, r.content.used-used))
		r.paidUntil = began.Add(max(0, r.paidUntil.Sub(began)) + cost)
	}
	s.before, s.Changes, s.MoreChanges = nil, nil, 0
	return err
}
