package history

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"stillproxy/internal/source/store"
	"stillproxy/services"
)

const (
	journalName = "changes.jsonl"
	blockSize   = 4 << 10
)

// journal is the history's directory: a line for each record, and a file with its earlier content.
type journal struct {
	stateDir string

	disk   sync.Mutex
	opened bool
	lastID int
	// grown counts the bytes since the last trim. Text has less room, so it counts for more.
	grown int
}

func (j *journal) path(name string) string { return filepath.Join(j.stateDir, "history", name) }

func contentName(id int) string { return fmt.Sprintf("%d.gz", id) }

// Read returns the entries, oldest first, with those that a running daemon has not saved yet.
func Read(stateDir string, unsaved []Entry) ([]Entry, error) {
	records, err := (&journal{stateDir: stateDir}).read()
	entries := []Entry{}
	for _, r := range records {
		entries = append(entries, r.Entry)
	}
	for _, e := range unsaved {
		if len(entries) == 0 || e.ID > entries[len(entries)-1].ID {
			entries = append(entries, e)
		}
	}
	// Scripts get lists, never null.
	for i, e := range entries {
		entries[i].Files = append([]string{}, e.Files...)
		entries[i].Changes = append([]services.Difference{}, e.Changes...)
	}
	return entries, err
}

func (j *journal) read() (records []record, err error) {
	data, err := store.ReadFile(j.path(journalName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	index := map[int]int{}
	for line := range bytes.Lines(data) {
		var r record
		if json.Unmarshal(line, &r) != nil || r.ID <= 0 {
			continue // a crash or a full disk cut it short
		}
		// Older releases wrote the removals of a change in a later line with the same number.
		if i, known := index[r.ID]; known {
			records[i].add(r.Changes...)
			records[i].MoreChanges += r.MoreChanges
		} else {
			index[r.ID] = len(records)
			records = append(records, r)
		}
	}
	return records, err
}

func (j *journal) open() error {
	if j.opened {
		return nil
	}
	if _, _, err := store.ReadIndex(j.stateDir); errors.Is(err, store.ErrNewer) {
		return err
	}
	records, err := j.read()
	for _, r := range records {
		j.lastID = max(j.lastID, r.ID)
	}
	j.opened, j.grown = err == nil, contentRoom
	return err
}

func (j *journal) append(r record) error {
	if err := os.MkdirAll(j.path(""), 0o700); err != nil {
		return err
	}
	if err := store.WriteVersions(j.path(""), contentName(r.ID), r.versions()); err != nil {
		return err
	}
	f, err := os.OpenFile(j.path(journalName), os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return err
	}
	size, err := f.Write(r.line())
	if err == nil && r.byHand() {
		err = f.Sync()
	}
	j.grown += size*(contentRoom/textRoom) + j.contentSize(r)
	return errors.Join(err, f.Close())
}

// line begins with the line break, as the line before may have been cut short.
func (r record) line() []byte {
	text, _ := json.Marshal(r) // it holds only text, numbers and a time
	return append([]byte("\n"), text...)
}

func (r record) versions() (list []store.Version) {
	for _, path := range slices.Sorted(maps.Keys(r.before)) {
		list = append(list, store.VersionOf(path, r.before[path]))
	}
	return list
}

func (j *journal) contentSize(r record) int {
	info, err := os.Stat(j.path(contentName(r.ID)))
	if err != nil {
		return 0
	}
	return max(int(info.Size()), blockSize)
}

// trim removes the oldest records and content for which there is no room.
func (j *journal) trim() error {
	records, err := j.read()
	if err != nil {
		return err
	}
	var lines [][]byte
	wanted := map[string]bool{journalName: true}
	text, content := room(textRoom), room(contentRoom)
	for _, r := range slices.Backward(records) {
		if line := r.line(); text(r, len(line)) {
			lines = append(lines, line)
			wanted[contentName(r.ID)] = r.Saved && content(r, j.contentSize(r))
		}
	}
	names, _ := os.ReadDir(j.path(""))
	for _, name := range names {
		if !wanted[name.Name()] {
			_ = os.Remove(j.path(name.Name())) // the next trim tries again
		}
	}
	j.grown = 0
	if len(lines) == len(records) {
		return nil
	}
	slices.Reverse(lines)
	return store.WriteFile(j.path(journalName), slices.Concat(lines...))
}
