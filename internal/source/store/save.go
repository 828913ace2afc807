package store

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/services"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

// Remember stores an outcome, and reports whether it had to repair content. An
// error is a conditions.Condition.
func (d *Dir) Remember(o *merge.Outcome) (repaired bool, err error) {
	sums := map[*kube.Objects]Sum{}
	repaired, err = d.Save(func(batch *Batch) (Index, error) {
		index := Index{Files: []File{}, BlockedOf: o.BlockedOf, ServiceCIDRs: o.ServiceCIDRs}
		for _, f := range o.Files {
			saved := f.Save()
			stored, err := d.put(batch, saved)
			if err != nil {
				return index, err
			}
			if sums[saved.Objects] = stored.Content; stored.Content != "" || stored.Kept != "" || stored.Unknown {
				index.Files = append(index.Files, stored)
			}
		}
		return index, nil
	})
	if err == nil {
		d.sums = sums
		for _, mark := range d.marks(o.Settings.RunDir) {
			_ = os.Remove(mark)
		}
		return repaired, nil
	}
	fix := "make state_dir writable, or free some space"
	if errors.Is(err, ErrNewer) {
		fix = "upgrade again, or remove the directory"
	} else {
		d.markOutdated(o)
	}
	// The path in an error is that of a temporary file, and differs at each try.
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	return false, conditions.Condition{File: d.path, Message: fmt.Sprintf("the last good definitions cannot be saved in state_dir (%v): %s", err, fix)}
}

func (d *Dir) put(batch *Batch, f merge.Saved) (stored File, err error) {
	stored = File{Path: f.Path, Kind: files.Services, Format: f.Format, BlockedAs: f.BlockedAs, LeftOut: f.LeftOut, Unknown: f.Unknown, Revision: f.Revision}
	if c := f.Good; c != nil {
		stored.Kind, stored.Identity, stored.Content = c.Kind, c.Identity, Sum(c.Identity)
		if f.Objects != nil {
			stored.Content = d.sums[f.Objects]
		}
		if f.Patched {
			stored.Identity = ""
		}
		if data := c.Data; !batch.Keep(stored.Content) {
			if f.Objects != nil {
				data, err = json.Marshal(f.Objects)
			}
			if err == nil {
				stored.Content, err = batch.Put(data)
			}
		}
	}
	if err == nil && len(f.Kept) > 0 {
		var text bytes.Buffer
		if err = tomlfile.Write(&text, f.Kept, services.Cluster{}); err == nil {
			stored.Kept, err = batch.Put(text.Bytes())
		}
	}
	return stored, err
}

// While the directory cannot be written, the kernel has newer content than it. An
// empty file, which takes no room, marks each source for which that is so. It is
// also made in run_dir, for a state_dir that is read-only, and ends with the boot.
const markPrefix = "outdated-"

func markFor(path string) string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return markPrefix + files.Sum(append(boot, path...))[:32]
}

func (d *Dir) marks(runDir string) (paths []string) {
	for _, dir := range []string{d.path, runDir} {
		entries, _ := os.ReadDir(dir)
		for _, e := range entries {
			if strings.HasPrefix(e.Name(), markPrefix) {
				paths = append(paths, filepath.Join(dir, e.Name()))
			}
		}
	}
	return paths
}

func (d *Dir) markOutdated(o *merge.Outcome) {
	inBoth := func(path string, do func(mark string) error) {
		for _, dir := range []string{d.path, o.Settings.RunDir} {
			_ = do(filepath.Join(dir, markFor(path)))
		}
	}
	index, _ := d.Index()
	outdated := map[string]string{} // with the identity that is stored
	for _, f := range index.Files {
		outdated[f.Path] = f.Identity
	}
	for _, f := range o.Files {
		saved := f.Save()
		if identity := outdated[f.Path]; saved.Good == nil {
			continue
		} else if identity != "" && identity == saved.Good.Identity || saved.Objects != nil && d.sums[saved.Objects] != "" {
			inBoth(f.Path, os.Remove)
			delete(outdated, f.Path)
		} else {
			outdated[f.Path] = identity
		}
	}
	for path := range outdated {
		inBoth(path, func(mark string) error { return os.WriteFile(mark, nil, 0o600) })
	}
}
