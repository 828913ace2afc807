// Package history records what changed, with old and new values, and keeps the
// earlier content of files for a rollback.
//
// record.go turns two results of package source into entries, and compare.go
// words their settings. Entries wait in memory until journal.go has saved them in
// state_dir, so a full disk delays them but does not lose them. undo.go decides
// what a rollback puts back, and show.go prints that.
package history

import (
	"slices"
	"sync"
	"time"

	"stillproxy/internal/source"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

const (
	// One entry keeps this many changes, and names this many files.
	maxChanges = 1000
	maxFiles   = 20

	// Changes by hand and all others each have this much room, so neither pushes out the other.
	textRoom    = 1536 << 10
	contentRoom = 12 << 20
	unsavedRoom = 1000 // entries
	pruneEvery  = 32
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

func (e *Entry) add(changes ...services.Difference) {
	fit := min(len(changes), maxChanges-len(e.Changes))
	e.Changes = append(e.Changes, changes[:fit]...)
	e.MoreChanges += len(changes) - fit
}

func (e *Entry) byHand() bool { return e.Kind == Started || len(e.Files) > 0 && !e.Export }

// record is an entry as it is stored.
type record struct {
	Entry
	// From and To are the checksums of the files that are no exports, before and
	// after a change by hand. If one record's To is not the next one's From, a
	// change is missing between them. Older releases wrote neither.
	From uint64 `json:"from,omitempty"`
	To   uint64 `json:"to,omitempty"`

	// before holds, by path, what the files held, until that is saved. A file that was not there has nil.
	before map[string]*files.Content
}

// History records the changes of one daemon. Any goroutine may use it, and only Undo waits for the disk.
type History struct {
	journal
	writer  *store.Writer
	started time.Time
	latest  func() *source.Result

	mu       sync.Mutex
	unsaved  []record
	result   *source.Result    // the last that was recorded
	sum      uint64            // of its files
	recorded uint64            // the To of the last change by hand
	troubles map[string]string // by path: why the file is rejected or blocked
}

// New returns a history that starts from what the last run left, which may be nil.
func New(stateDir string, writer *store.Writer, remembered *source.Result, latest func() *source.Result) *History {
	h := &History{
		journal: journal{stateDir: stateDir}, writer: writer, started: time.Now(), latest: latest,
		result: remembered, sum: noFiles, troubles: map[string]string{},
	}
	if remembered != nil {
		h.sum += checksum(remembered.FileChangesSince(nil))
		h.recorded = h.sum
	}
	return h
}

// Add records what did not come from a file. Without changes it does nothing.
func (h *History) Add(kind Kind, message string, changes ...services.Difference) {
	if len(changes) == 0 {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	r := record{Entry: Entry{Kind: kind, Message: message}}
	r.add(changes...)
	h.queue(r, time.Now())
}

// queue hands a record to the writer.
func (h *History) queue(r record, at time.Time) {
	r.Time = at
	if r.byHand() {
		r.From, r.To, h.recorded = h.recorded, h.sum, h.sum
	}
	h.unsaved = append(h.unsaved, r)
	h.writer.Put(h.stateDir, "the history", h.save)

	// While the disk fails, the oldest make room. That takes a walk over all, so small records do not each pay for it.
	if !r.Export && len(h.unsaved)%pruneEvery != 0 {
		return
	}
	entries, content := room(unsavedRoom), room(contentRoom)
	for i, r := range slices.Backward(h.unsaved) {
		if !entries(r, 1) {
			h.unsaved = slices.Delete(h.unsaved, i, i+1)
		} else if !content(r, r.memory()) {
			h.unsaved[i].before = nil
		}
	}
}

// memory estimates what the earlier content takes. The size of an export is not known, so a few fit.
func (r record) memory() (size int) {
	for _, c := range r.before {
		if c.IsExport() {
			size += contentRoom / 4
		} else if c != nil {
			size += len(c.Data)
		}
	}
	return size
}

// room returns a function that is given records from the newest to the oldest,
// and tells whether each still fits. The newest always does.
func room(limit int) func(r record, size int) bool {
	used := map[bool]int{}
	return func(r record, size int) bool {
		fits := used[r.byHand()] < limit
		used[r.byHand()] += size
		return fits
	}
}

// numbered returns the unsaved records. They get their numbers only now, as those
// follow on from the disk's. The caller holds the journal's lock.
func (h *History) numbered() ([]record, error) {
	if err := h.open(); err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for i, r := range h.unsaved {
		if r.ID == 0 {
			h.lastID++
			h.unsaved[i].ID = h.lastID
		}
	}
	return slices.Clone(h.unsaved), nil
}

// Unsaved returns the entries that have a number, but are not on the disk yet.
func (h *History) Unsaved() (entries []Entry) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, r := range h.unsaved {
		if r.ID != 0 {
			entries = append(entries, r.Entry)
		}
	}
	return entries
}

func (h *History) save() error {
	h.disk.Lock()
	defer h.disk.Unlock()
	unsaved, err := h.numbered()
	for _, r := range unsaved {
		if err := h.append(r); err != nil {
			return err
		}
		h.mu.Lock()
		h.unsaved = slices.DeleteFunc(h.unsaved, func(u record) bool { return u.ID == r.ID })
		h.mu.Unlock()
	}
	if err != nil || h.grown < contentRoom/2 {
		return err
	}
	return h.trim()
}
