// Package history records what changed, with old and new values, and keeps the
// earlier content of files for a rollback. It is all in one directory of
// state_dir, which releases without it ignore.
package history

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"stillproxy/internal/source/store"
	"stillproxy/services"
)

const (
	dirName     = "history"
	journalName = "changes.jsonl"
	// One entry keeps this many changes, and names this many files.
	maxChanges = 1000
	maxFiles   = 20
	blockSize  = 4 << 10
)

// Kind says what an entry is about.
type Kind string

// The kinds of entry.
const (
	Started  Kind = "started" // with nothing to compare with
	Applied  Kind = "applied"
	Rejected Kind = "rejected"
	Blocked  Kind = "blocked"
	Rollback Kind = "rollback"
	Health   Kind = "health"
	Resolved Kind = "resolved" // a host name has other addresses
	Moved    Kind = "moved"    // a floating address
)

// Entry is one numbered change. Its JSON field names are a promise to scripts.
type Entry struct {
	ID        int       `json:"id"`
	Time      time.Time `json:"time"`
	Kind      Kind      `json:"kind"`
	Files     []string  `json:"files"`
	MoreFiles int       `json:"more_files,omitempty"`
	// Export means that a program wrote the files.
	Export  bool   `json:"export,omitempty"`
	Message string `json:"message,omitempty"`
	// Services are those that a rejected or blocked file concerns.
	Services    []string              `json:"services,omitempty"`
	Changes     []services.Difference `json:"changes"`
	MoreChanges int                   `json:"more_changes,omitempty"` // those that were not kept
	// Saved means that the files got other content, so there is an earlier one.
	Saved bool `json:"saved,omitempty"`
}

// Read returns the entries, oldest first. A daemon may be writing them.
func Read(stateDir string) ([]Entry, error) {
	data, err := os.ReadFile(filepath.Join(stateDir, dirName, journalName))
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	entries, index := []Entry{}, map[int]int{}
	for line := range bytes.Lines(data) {
		var e Entry
		if json.Unmarshal(line, &e) != nil || e.ID <= 0 {
			continue // a crash or a full disk cut it short
		}
		// A later line with the same number adds the removals that had to wait.
		i, known := index[e.ID]
		if !known {
			i, index[e.ID], entries = len(entries), len(entries), append(entries, e)
			entries[i].Files, entries[i].Changes, entries[i].MoreChanges = append([]string{}, e.Files...), []services.Difference{}, 0
		}
		entries[i].add(e.Changes...)
		entries[i].MoreChanges += e.MoreChanges
	}
	return entries, err
}

func (e *Entry) add(changes ...services.Difference) {
	fit := min(len(changes), maxChanges-len(e.Changes))
	e.Changes, e.MoreChanges = append(e.Changes, changes[:fit]...), e.MoreChanges+len(changes)-fit
}

func contentName(id int) string { return fmt.Sprintf("%d.gz", id) }

// Earlier returns an entry, and what its files held before it. With id 0 that is
// the last change with an effect to a file that is no export.
func Earlier(stateDir string, id int) (Entry, []store.Version, error) {
	entries, err := Read(stateDir)
	if err != nil {
		return Entry{}, nil, err
	}
	for i, e := range slices.Backward(entries) {
		if e.ID != id && (id != 0 || e.Export || !e.Saved || e.Kind == Applied && len(e.Changes) == 0) {
			continue
		}
		if !e.Saved && e.Kind == Applied && len(e.Changes) > 0 {
			e = firstBlocked(entries[:i], e)
		}
		if !e.Saved {
			return e, nil, fmt.Errorf(`change %d (%s) gave no file other content, so there is nothing to put back: see "stillproxy history"`, id, e.Kind)
		}
		versions, err := store.ReadVersions(filepath.Join(stateDir, dirName), contentName(e.ID))
		if errors.Is(err, fs.ErrNotExist) {
			err = fmt.Errorf("the content from before change %d is not kept, for want of room: try the changes next to it", e.ID)
		}
		return e, versions, err
	}
	if id == 0 {
		return Entry{}, nil, errors.New(`the history has no change to a file other than an export: name one that "stillproxy history" lists`)
	}
	return Entry{}, nil, fmt.Errorf(`the history has no change %d: "stillproxy history" lists them`, id)
}

// firstBlocked finds the save whose removals a change let through, or returns the change itself.
func firstBlocked(before []Entry, change Entry) Entry {
	found := change
	for _, e := range slices.Backward(before) {
		if e.Kind == Rejected || !slices.ContainsFunc(e.Files, func(path string) bool { return slices.Contains(change.Files, path) }) {
			continue
		} else if e.Kind != Blocked {
			break
		} else if e.Saved {
			found = e
		}
	}
	return found
}

// journal writes the directory, and keeps it within its limits.
type journal struct {
	stateDir      string
	last          int // the highest number given; zero until the directory is read
	text, content budget
}

type budget struct{ used, limit int64 }

func (j *journal) path(name string) string { return filepath.Join(j.stateDir, dirName, name) }

// write numbers an entry unless it has been written before, and appends it.
func (j *journal) write(e *Entry, earlier []store.Version) error {
	if j.last == 0 {
		if _, err := store.At(j.stateDir).Index(); errors.Is(err, store.ErrNewer) {
			return err
		} else if err := j.trim(); err != nil {
			return err
		}
	}
	if e.ID == 0 {
		j.last++
		e.ID = j.last
	}
	var contentErr error
	if len(earlier) > 0 {
		contentErr = store.WriteVersions(j.path(""), contentName(e.ID), earlier)
		j.content.used += j.contentSize(*e)
	}
	// The line before may have been cut short.
	line := append([]byte("\n"), encode(*e)...)
	_ = os.MkdirAll(j.path(""), 0o700)
	f, err := os.OpenFile(j.path(journalName), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if _, err = f.Write(line); err == nil && e.Saved && !e.Export {
		err = f.Sync()
	}
	err = errors.Join(contentErr, err, f.Close())
	if j.text.used += int64(len(line)); j.text.used > j.text.limit || j.content.used > j.content.limit {
		err = errors.Join(err, j.trim())
	}
	return err
}

func encode(e Entry) []byte {
	line, _ := json.Marshal(e) // it holds only text, numbers and a time
	return line
}

func (j *journal) contentSize(e Entry) int64 {
	if !e.Saved {
		return 0
	} else if info, err := os.Stat(j.path(contentName(e.ID))); err == nil {
		return (info.Size() + blockSize - 1) / blockSize * blockSize
	}
	return 0
}

// trim measures the directory, and makes room in it.
func (j *journal) trim() error {
	all, err := Read(j.stateDir)
	if err != nil {
		return err
	}
	kept := j.text.share(all, func(e Entry) int64 { return int64(len(encode(e)) + 1) })
	wanted := map[string]bool{journalName: true}
	for _, e := range j.content.share(kept, j.contentSize) {
		wanted[contentName(e.ID)] = e.Saved
	}
	names, _ := os.ReadDir(j.path(""))
	for _, name := range names {
		if !wanted[name.Name()] {
			_ = os.Remove(j.path(name.Name()))
		}
	}
	var text []byte
	for _, e := range kept {
		j.last, text = max(j.last, e.ID), append(append(text, '\n'), encode(e)...)
	}
	if len(all) == 0 {
		return nil
	}
	return store.Replace(j.path(""), journalName, text)
}

// share returns the entries that fit into three quarters of the limit. Every
// kind, and every file that is no export, has an equal claim for its newest
// ones, so what changes all the time pushes out only its own past.
func (b *budget) share(entries []Entry, size func(Entry) int64) (kept []Entry) {
	type claim struct {
		Entry
		size, after int64 // after is the size of the newer ones of its sort
	}
	claims, taken := make([]claim, 0, len(entries)), map[string]int64{}
	for _, e := range slices.Backward(entries) {
		sort := string(e.Kind)
		if !e.Export && len(e.Files) > 0 {
			sort += e.Files[0]
		}
		c := claim{e, size(e), taken[sort]}
		claims, taken[sort] = append(claims, c), c.after+c.size
	}
	slices.SortStableFunc(claims, func(a, b claim) int { return cmp.Compare(a.after, b.after) })
	b.used = 0
	for _, c := range claims {
		if b.used+c.size <= b.limit/4*3 {
			b.used, kept = b.used+c.size, append(kept, c.Entry)
		}
	}
	slices.SortFunc(kept, func(a, b Entry) int { return a.ID - b.ID })
	return kept
}
