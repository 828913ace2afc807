package store

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/services"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

// Dir writes a state directory or a receipt, for one goroutine at a time.
type Dir struct {
	Path string
	// Repaired means that the last save found content damaged, and wrote it again.
	Repaired bool

	// These describe the last save, so that the next does work only for what has changed.
	whole    map[string]bool // by name in the content directory
	sums     map[*kube.Objects]string
	rollback *Rollback
}

// Rollback lists the versions that are used instead of their files. It never changes.
type Rollback []Version

// Save replaces what is stored. Until it succeeds, the earlier state stays whole.
func (d *Dir) Save(o *merge.Outcome, rollback *Rollback, run Run) error {
	earlier, earlierData, err := ReadIndex(d.Path)
	if errors.Is(err, ErrNewer) {
		return err
	}
	b := d.begin()
	index := Index{Version: version, BlockedOf: o.BlockedOf, ServiceCIDRs: o.ServiceCIDRs, Run: run}
	for _, f := range o.Files {
		if stored := b.add(f.Save()); stored.Content+stored.Kept != "" {
			index.Files = append(index.Files, stored)
		}
	}
	data, err := json.MarshalIndent(index, "", "\t")
	err = errors.Join(err, b.writes.Wait())
	// The first save always writes, so that a read-only directory shows at start.
	isNew := earlierData == nil || d.whole == nil || rollback != d.rollback
	if err == nil && isNew {
		err = WriteVersions(d.Path, rollbackFile, *rollback)
	}
	if err == nil && (isNew || !bytes.Equal(data, earlierData)) {
		err = WriteFile(filepath.Join(d.Path, indexFile), data)
	}
	if err != nil {
		d.prune(earlier) // or a nearly full disk would fill with content that no index names
		return err
	}
	d.prune(index)
	if d.whole == nil {
		d.removeOldMarks()
	}
	d.whole, d.sums, d.rollback = b.whole, b.sums, rollback
	return nil
}

// batch is the content of one save.
type batch struct {
	dir     *Dir
	present map[string]bool
	whole   map[string]bool
	sums    map[*kube.Objects]string
	writes  errgroup.Group // syncs that run together share their waits for the disk
}

func (d *Dir) begin() *batch {
	d.Repaired = false
	b := &batch{dir: d, present: d.listContent(), whole: map[string]bool{}, sums: map[*kube.Objects]string{}}
	b.writes.SetLimit(8)
	return b
}

func (d *Dir) listContent() map[string]bool {
	names := map[string]bool{}
	entries, _ := os.ReadDir(filepath.Join(d.Path, contentDir))
	for _, e := range entries {
		names[e.Name()] = true
	}
	return names
}

// prune removes the content that an index does not name.
func (d *Dir) prune(index Index) {
	unused := d.listContent()
	for _, f := range index.Files {
		delete(unused, f.Content)
		delete(unused, f.Kept)
	}
	for name := range unused {
		_ = os.Remove(filepath.Join(d.Path, contentDir, name))
	}
}

// removeOldMarks removes the empty files with which earlier releases marked content that they could not save.
func (d *Dir) removeOldMarks() {
	names, _ := fs.Glob(os.DirFS(d.Path), "outdated-*")
	for _, name := range names {
		_ = os.Remove(filepath.Join(d.Path, name))
	}
}

func (b *batch) add(f merge.Saved) File {
	stored := File{Path: Path(f.Path), Kind: files.Services, Standing: f.Standing}
	if f.Good != nil {
		stored.Kind, stored.Identity, stored.Content = f.Good.Kind, f.Identity, f.Good.Identity
		if f.Objects != nil {
			stored.Content = b.dir.sums[f.Objects]
		}
		if !b.has(stored.Content) {
			stored.Content = b.put(dataOf(f.Good, f.Objects))
		}
		b.sums[f.Objects] = stored.Content
	}
	if len(f.Kept) > 0 {
		var text bytes.Buffer
		_ = tomlfile.Write(&text, f.Kept, services.Cluster{}) // a buffer takes all
		stored.Kept = b.put(text.Bytes())
	}
	return stored
}

// has reports whether content is stored and whole. It checks each only once.
func (b *batch) has(sum string) bool {
	if b.present[sum] && !b.whole[sum] {
		var err error
		if !b.dir.whole[sum] {
			_, err = readContent(b.dir.Path, sum)
		}
		b.whole[sum] = err == nil
		b.dir.Repaired = b.dir.Repaired || err != nil
	}
	return b.whole[sum]
}

func (b *batch) put(data []byte) (sum string) {
	sum = files.Sum(data)
	if !b.has(sum) {
		b.whole[sum] = true
		b.writes.Go(func() error { return WriteFile(filepath.Join(b.dir.Path, contentDir, sum), data) })
	}
	return sum
}
