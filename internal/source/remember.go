package source

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"stillproxy/internal/source/store"
	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

// record is what is in force, in a form that may be saved beside the ledger.
type record struct {
	files  []*file
	heldOf int
	ranges []netip.Prefix
}

func (l *ledger) record() record { return record{l.files, l.heldOf, l.served} }

// Remember stores what Load read as the last good content, for a daemon to fall
// back on. It does nothing unless the configured sources were read.
func (r *Result) Remember() error {
	if r.record == nil {
		return nil
	}
	dir := store.At(r.Settings.StateDir)
	if _, err := r.record.save(dir); err != nil {
		return unsaved(dir, err)
	}
	return nil
}

func unsaved(dir *store.Dir, err error) services.Problem {
	cure := "make state_dir writable, or free some space"
	if errors.Is(err, store.ErrNewer) {
		cure = "upgrade again, or remove the directory"
	}
	// The path in an error is that of a temporary file, and differs at each try.
	var errno syscall.Errno
	if errors.As(err, &errno) {
		err = errno
	}
	return services.Problem{File: dir.Path(), Message: fmt.Sprintf("the last good definitions cannot be saved in state_dir (%v): %s", err, cure)}
}

func (r record) save(dir *store.Dir) (mended bool, err error) {
	return dir.Save(func(batch *store.Batch) (store.Index, error) {
		index := store.Index{Files: []store.File{}, HeldOf: r.heldOf, ServiceCIDRs: r.ranges}
		for _, f := range r.files {
			stored, err := f.save(batch)
			if err != nil {
				return index, err
			}
			if stored.Content != "" || stored.Kept != "" {
				index.Files = append(index.Files, stored)
			}
		}
		return index, nil
	})
}

func (f *file) save(batch *store.Batch) (stored store.File, err error) {
	stored = store.File{Path: f.path, Kind: store.Services, Held: f.heldAs}
	// The defaults, which stand for a missing settings file, have no bytes.
	if c := f.good; c != nil && (c.data != nil || c.objects != nil) {
		if err := c.save(batch); err != nil {
			return stored, err
		}
		stored.Kind, stored.Format, stored.Identity, stored.Content = c.kind, c.format, c.identity, c.stored
		if c.objects != nil && len(f.offer.warnings) > 0 {
			// It may hold last good objects, which reading the file again would not give.
			stored.Identity = ""
		}
	}
	var kept []*services.Service
	if stored.LeftOut, kept = f.exceptions(); len(kept) > 0 {
		var text bytes.Buffer
		if err := tomlfile.Write(&text, kept, services.Cluster{}); err != nil {
			return stored, err
		}
		stored.Kept, err = batch.Put(text.Bytes())
	}
	return stored, err
}

func (c *content) save(batch *store.Batch) (err error) {
	if batch.Keep(c.stored) {
		return nil
	}
	data := c.data
	if c.objects != nil {
		if data, err = json.Marshal(c.objects); err != nil {
			return err
		}
	}
	c.stored, err = batch.Put(data)
	return err
}

// exceptions returns how what is in force differs from the last good content.
func (f *file) exceptions() (leftOut []services.Name, kept []*services.Service) {
	if f.settled {
		return nil, nil
	}
	placed := make(map[*services.Service]bool, len(f.placed))
	for _, d := range f.placed {
		placed[d.base] = true
	}
	for _, d := range f.offer.definitions {
		if !placed[d.base] {
			leftOut = append(leftOut, d.base.Name)
		}
		delete(placed, d.base)
	}
	for _, d := range f.placed {
		if placed[d.base] {
			kept = append(kept, d.base)
		}
	}
	return slices.Concat(leftOut, f.offer.invalid), kept
}
