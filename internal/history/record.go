package history

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/services"
)

// Record notes what the files have changed since its last call. Unless it is
// forced it waits while a removal is delayed, as that is part of the same change.
func (h *History) Record(force bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	was, now, at := h.result, h.latest(), time.Now()
	if was == now || now.Removing && !force {
		return
	}
	changed := now.FileChangesSince(was)
	h.result = now
	h.sum += checksum(changed)
	if was == nil {
		message := "with " + screen.Count(now.Catalog.Size().Services, "service") + ", and nothing remembered to compare them with"
		h.queue(record{Entry: Entry{Kind: Started, Message: message}}, at)
		return
	}

	s := step{was: was, now: now, troubles: h.troubles, byPath: map[string]*record{}, exports: map[string]bool{}}
	for _, file := range slices.Concat(was.Sources, now.Sources) {
		s.exports[file.Path] = file.IsExport()
	}
	for _, path := range slices.Sorted(maps.Keys(now.RolledBack)) {
		if id := now.RolledBack[path]; id != was.RolledBack[path] {
			s.join(path, Rollback, fmt.Sprintf("to before change %d", id))
		}
	}
	for _, c := range changed {
		s.addFile(c)
	}
	s.addValues()
	for _, r := range s.records {
		// A timer's export is mostly the same as the last.
		if len(r.Changes) > 0 || r.Message != "" || !r.Export {
			h.queue(*r, at)
		}
	}
}

// noFiles is where the sum starts, as zero stands for one that is not known.
const noFiles = 1

// checksum returns what the changes add to a sum over all files that are no exports.
func checksum(changed []source.FileChange) (sum uint64) {
	of := func(path string, c *files.Content) uint64 {
		if c == nil || c.IsExport() || len(c.Data) == 0 {
			return 0
		}
		return uint64(crc32.Update(crc32.ChecksumIEEE([]byte(path)), crc32.IEEETable, c.Data))
	}
	for _, c := range changed {
		sum += of(c.Path, c.After) - of(c.Path, c.Before)
	}
	return sum
}

// step sorts all that differs between two results into records.
type step struct {
	was, now *source.Result
	troubles map[string]string
	exports  map[string]bool // by path
	records  []*record
	byPath   map[string]*record // but for rejected files, which change nothing
}

// join makes one record of the files that were saved together. It keeps exports
// apart, as to undo an edit must not stop an export.
func (s *step) join(path string, kind Kind, message string) *record {
	export := s.exports[path] && kind != Rollback
	i := slices.IndexFunc(s.records, func(r *record) bool { return r.Kind == kind && r.Export == export })
	// Each rejected file has its own message.
	if i < 0 || kind == Rejected && len(s.records) < maxFiles {
		i = len(s.records)
		s.records = append(s.records, &record{Entry: Entry{Kind: kind, Export: export}, before: map[string]*files.Content{}})
	}
	r := s.records[i]
	r.Message = cmp.Or(r.Message, message)
	if len(r.Files) < maxFiles {
		r.Files = append(r.Files, path)
	} else {
		r.MoreFiles++
	}
	if kind != Rejected {
		s.byPath[path] = r
	}
	return r
}

func (s *step) addFile(c source.FileChange) {
	isSettings := c.Path == s.now.SettingsPath()
	// A file that comes or goes with the sources setting is that setting's change.
	staysASource := reads(s.was.Settings, c.Path) && reads(s.now.Settings, c.Path)
	if s.byPath[c.Path] != nil || !isSettings && !staysASource {
		return
	}
	s.exports[c.Path] = c.Export
	if isSettings && c.Before == nil && c.After != nil {
		// To undo the making of a settings file is to go back to the defaults.
		c.Before = &files.Content{Kind: files.Settings, Data: []byte("# There was no settings file.\n")}
		if len(c.After.Data) == 0 {
			c.Before = c.After
		}
	}
	saved := c.Before != c.After &&
		(c.Before == nil || c.After == nil || c.After.Identity == "" || c.After.Identity != c.Before.Identity)

	var problems []conditions.Condition
	kind, message, trouble := Applied, "", s.troubles[c.Path]
	delete(s.troubles, c.Path)
	switch {
	case c.State == merge.Rejected:
		problems = slices.DeleteFunc(slices.Clone(s.now.Conditions), func(p conditions.Condition) bool {
			return p.File != c.Path || p.Code.Effect() <= conditions.Note
		})
		kind, message = Rejected, firstProblem(problems)
	case c.State == merge.Blocked:
		kind, message = Blocked, "the mass-removal guard keeps the services that this would remove"
	case c.State == merge.Deleted && c.After == nil:
		message = "deleted"
	case trouble != "" && !saved:
		message = "no longer rejected or blocked"
	}
	if kind != Applied {
		s.troubles[c.Path] = message
	}
	if id := s.was.RolledBack[c.Path]; id != s.now.RolledBack[c.Path] {
		message = strings.TrimSuffix(fmt.Sprintf("the rollback of change %d ended; %s", id, message), "; ")
	}
	if !saved && (message == "" || message == trouble) {
		return
	}
	if s.exports[c.Path] && message == trouble {
		message = "" // a timer's next export is news only if it changes something
	}

	r := s.join(c.Path, kind, message)
	if kind != Applied {
		r.concerns(c.Before, problems)
	}
	if kind != Rejected && saved {
		r.Saved, r.before[c.Path] = true, c.Before
	}
}

// addValues gives each difference to the record of the file that caused it.
func (s *step) addValues() {
	settings := s.now.SettingsPath()
	cause := func(path string) *record {
		if r := cmp.Or(s.byPath[path], s.byPath[settings]); r != nil {
			return r
		}
		// Another file has freed an address, or holds the service's endpoints.
		if i := slices.IndexFunc(s.records, func(r *record) bool { return r.Kind != Rejected }); i >= 0 {
			return s.records[i]
		}
		return s.join(path, Applied, "")
	}
	for _, d := range CompareSettings(s.was.Settings, s.now.Settings) {
		cause(settings).add(d)
	}
	// Removals take effect last, and are listed last.
	var first, last []services.Change
	for _, c := range s.now.Catalog.ChangesSince(s.was.Catalog) {
		if c.After == nil {
			last = append(last, c)
		} else {
			first = append(first, c)
		}
	}
	for _, c := range append(first, last...) {
		path := cmp.Or(c.After, c.Before).Origin.File
		if c.Before != nil && s.byPath[path] == nil {
			path = c.Before.Origin.File
		}
		if r := cause(path); len(r.Changes) < maxChanges {
			r.add(c.Differences()...)
		} else {
			r.MoreChanges++
		}
	}
}

func reads(s *config.Settings, path string) bool {
	return slices.Contains(s.Sources, path) || slices.Contains(s.Sources, filepath.Dir(path))
}

func firstProblem(list []conditions.Condition) string {
	if len(list) == 0 {
		return "its last good content stays active"
	}
	p := list[0]
	p.File = ""
	if p.Line > 0 {
		return fmt.Sprintf("line %d: %v", p.Line, p)
	}
	return p.Error()
}

// concerns notes the services under which a rejected or blocked save is to be found.
func (r *record) concerns(before *files.Content, problems []conditions.Condition) {
	note := func(name string) {
		if name != "" && len(r.Services) < maxChanges && !slices.Contains(r.Services, name) {
			r.Services = append(r.Services, name)
		}
	}
	for _, p := range problems {
		note(p.Service)
	}
	if before != nil && before.Document != nil && !r.Export {
		for _, service := range before.Document.Services {
			note(service.Name.String())
		}
	}
}
