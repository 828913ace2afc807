package history

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source"
	"stillproxy/internal/source/merge"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

const nameOne = `name one that "stillproxy history" lists`

// Undo is what a rollback puts back.
type Undo struct {
	// Change is the oldest of the changes that it undoes.
	Change   int
	Versions []store.Version

	records []record // newest first; none if the operator named the change
	sum     uint64   // of the files when they were chosen
}

// Undo works out how to undo one change, or else all that were made by hand in
// the last stretch of time, or with neither the last such change.
func (h *History) Undo(id int, since time.Duration) (*Undo, error) {
	h.Record(true)
	h.disk.Lock()
	defer h.disk.Unlock()
	h.mu.Lock()
	u, sources := &Undo{sum: h.sum}, h.result.Sources
	h.mu.Unlock()
	unsaved, err := h.numbered()
	saved, unread := h.read()
	if err := cmp.Or(err, unread); err != nil {
		return nil, fmt.Errorf("the history cannot be read: %w", err)
	}
	all := append(saved, unsaved...)
	if id != 0 {
		u.Change = id
		u.Versions, err = h.named(all, id)
		return u, err
	}

	u.records, err = choose(all, sources, u.sum, since, time.Since(h.started))
	if err != nil {
		return nil, err
	}
	byPath := map[string]store.Version{}
	for _, r := range u.records {
		versions, err := h.earlier(r)
		if err != nil {
			return nil, err
		}
		u.Change = r.ID
		for _, v := range versions {
			byPath[v.Path] = v // the oldest stays
		}
	}
	for _, path := range slices.Sorted(maps.Keys(byPath)) {
		u.Versions = append(u.Versions, byPath[path])
	}
	return u, nil
}

// choose returns the changes to undo, newest first. It refuses where it cannot be sure
// that they are the last: to undo an older change instead would make an outage worse.
func choose(all []record, sources []source.Source, sum uint64, since, uptime time.Duration) (chosen []record, err error) {
	var turnedDown *record // the newest save that is still rejected or blocked
	stillTurnedDown := func(path string) bool {
		return slices.ContainsFunc(sources, func(s source.Source) bool { return s.Path == path && s.Rejected })
	}
	whole := len(all) == 0 || all[0].ID == 1
	for i, r := range slices.Backward(all) {
		if !r.byHand() {
			continue
		}
		tooOld := since > 0 && time.Since(r.Time) > since
		// What the history missed happened before this daemon started.
		if r.To != 0 && r.To != sum && (!tooOld || uptime < since) {
			return nil, fmt.Errorf("the files changed after change %d, and the history missed it, as after `apply` or a restart with a full disk: %s", r.ID, nameOne)
		}
		sum = r.From
		if tooOld {
			whole = true
			break
		}
		effective := len(r.Changes) > 0 && r.Kind != Rollback
		switch {
		case since > 0:
			if effective || r.Saved {
				chosen = append(chosen, r)
			}
		case effective && turnedDown.hides(r):
			return nil, fmt.Errorf(`the last save, change %d of %s, was %s and had no effect: fix that file, or undo the change before it with "stillproxy rollback %d"`,
				turnedDown.ID, turnedDown.Files[0], turnedDown.Kind, r.ID)
		case effective:
			return []record{r}, nil
		case r.Kind == Rejected || r.Kind == Blocked:
			if turnedDown == nil && slices.ContainsFunc(r.Files, stillTurnedDown) && !r.repeats(all[:i]) {
				turnedDown = &r
			}
		}
	}
	switch {
	case since == 0:
		return nil, errors.New("the history has no change to a file other than an export: " + nameOne)
	case !slices.ContainsFunc(chosen, func(r record) bool { return len(r.Changes) > 0 }):
		return nil, fmt.Errorf("the history has no change to a file other than an export in the last %s", since)
	case !whole:
		return nil, fmt.Errorf("the history does not reach back %s: give a shorter time", since)
	}
	return chosen, nil
}

// repeats reports whether the last record of the same file says the same. Each
// start records again what is still rejected or blocked, though nothing was saved.
func (r *record) repeats(earlier []record) bool {
	for _, e := range slices.Backward(earlier) {
		if slices.Contains(e.Files, r.Files[0]) {
			return e.Kind == r.Kind && e.Message == r.Message
		}
	}
	return false
}

// hides reports whether a rejected or blocked save, which may be nil, is more likely
// what the operator means than an earlier change. An invalid attempt to fix that very change is not.
func (r *record) hides(earlier record) bool {
	return r != nil && r.Time.After(earlier.Time) && (r.Kind == Blocked || !slices.Contains(earlier.Files, r.Files[0]))
}

// Earlier returns what the files of a saved change held before it.
func Earlier(stateDir string, id int) ([]store.Version, error) {
	j := &journal{stateDir: stateDir}
	records, err := j.read()
	if err != nil {
		return nil, err
	}
	return j.named(records, id)
}

func (j *journal) named(records []record, id int) ([]store.Version, error) {
	i := slices.IndexFunc(records, func(r record) bool { return r.ID == id })
	if i < 0 {
		return nil, fmt.Errorf("the history has no change %d: %s", id, nameOne)
	}
	return j.earlier(records[i])
}

func (j *journal) earlier(r record) (versions []store.Version, err error) {
	if !r.Saved {
		return nil, fmt.Errorf(`change %d (%s) gave no file other content, so there is nothing to put back: see "stillproxy history"`, r.ID, r.Kind)
	}
	versions = r.versions()
	if len(versions) == 0 {
		versions, err = store.ReadVersions(j.path(""), contentName(r.ID))
	}
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("the content from before change %d is not kept, for want of room: try the changes next to it", r.ID)
	}
	for i := range versions {
		versions[i].Change = r.ID
	}
	return versions, err
}

// notServed are the conditions under which a file's content is not served whole.
var notServed = []conditions.Code{services.Invalid, services.Conflict, merge.RemovalBlocked}

// Check is given the results without and with the rollback. It refuses one that
// would do more, or less, than undo its changes. With a change that the operator
// named, the later changes to its files are meant to be undone too.
func (u *Undo) Check(before, after *source.Result) error {
	if u.records == nil {
		return nil
	}
	if noFiles+checksum(before.FileChangesSince(nil)) != u.sum {
		return errors.New(`a file has changed just now: see "stillproxy history", and try again`)
	}
	refuse := func(why any) error {
		return fmt.Errorf(`nothing was rolled back, as change %d cannot be undone exactly: %v. To go ahead anyway, run "stillproxy rollback %[1]d"`, u.Change, why)
	}
	undoes := func(path string) bool {
		return slices.ContainsFunc(u.Versions, func(v store.Version) bool { return v.Path == path })
	}
	touched, cutShort := map[string]bool{}, false
	for _, r := range u.records {
		cutShort = cutShort || r.MoreChanges > 0
		for _, d := range r.Changes {
			touched[d.Service] = true
		}
	}
	for _, c := range after.Catalog.ChangesSince(before.Catalog) {
		// A very large change does not list all of its services, so their files must do.
		listed := touched[c.Name.String()] ||
			cutShort && (undoes(after.SettingsPath()) || undoes(cmp.Or(c.After, c.Before).Origin.File))
		if !listed {
			return refuse(fmt.Sprintf("service %s, which it did not touch, would change too", c.Name))
		}
	}
	for _, p := range after.Conditions {
		known := func(old conditions.Condition) bool {
			return old.Code == p.Code && old.File == p.File && old.Service == p.Service
		}
		if slices.Contains(notServed, p.Code) && undoes(p.File) && !slices.ContainsFunc(before.Conditions, known) {
			return refuse(p)
		}
	}
	return nil
}
