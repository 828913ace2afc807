package store

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

// Batch collects the content of one Save. Content that is neither kept nor put
// is removed once the new index is in place.
type Batch struct {
	dir      *Dir
	path     string
	present  map[Sum]bool // every name in the content directory
	used     map[Sum]bool
	added    []Sum
	repaired bool
}

func (d *Dir) begin() (*Batch, error) {
	b := &Batch{dir: d, path: filepath.Join(d.path, contentDir), present: map[Sum]bool{}, used: map[Sum]bool{}}
	if err := os.MkdirAll(b.path, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(b.path)
	for _, e := range entries {
		b.present[Sum(e.Name())] = true
	}
	return b, err
}

// Keep reports whether the content is stored and whole, and keeps it if so.
func (b *Batch) Keep(sum Sum) bool {
	if !b.present[sum] {
		return false
	}
	if !b.dir.checked[sum] && !b.used[sum] {
		if _, err := b.dir.Content(sum); err != nil {
			b.repaired = true
			return false
		}
	}
	b.used[sum] = true
	return true
}

// Put stores content, unless it is there already.
func (b *Batch) Put(data []byte) (Sum, error) {
	sum := SumOf(data)
	if b.Keep(sum) {
		return sum, nil
	}
	if err := writeFile(filepath.Join(b.path, string(sum)), data, func(*os.File) error { return nil }); err != nil {
		return "", err
	}
	b.present[sum], b.used[sum] = true, true
	b.added = append(b.added, sum)
	return sum, nil
}

// sync makes the new content durable. Syncs that run together share their waits for the disk.
func (b *Batch) sync() error {
	if len(b.added) == 0 {
		return nil
	}
	var syncs errgroup.Group
	syncs.SetLimit(8)
	for _, sum := range b.added {
		syncs.Go(func() error { return syncPath(filepath.Join(b.path, string(sum))) })
	}
	return errors.Join(syncs.Wait(), syncPath(b.path))
}

// discard frees the room that a failed save took, or a nearly full disk would
// fill with content that no index names.
func (b *Batch) discard() {
	index, err := b.dir.Index()
	if err != nil {
		return
	}
	for _, sum := range b.added {
		if !slices.ContainsFunc(index.Files, func(f File) bool { return f.Content == sum || f.Kept == sum }) {
			_ = os.Remove(filepath.Join(b.path, string(sum)))
		}
	}
}

func (b *Batch) prune() {
	b.dir.checked = b.used
	for name := range b.present {
		if !b.used[name] && (name.valid() || strings.HasPrefix(string(name), temporaryPrefix)) {
			_ = os.Remove(filepath.Join(b.path, string(name)))
		}
	}
}
