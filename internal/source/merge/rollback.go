package merge

import (
	"maps"
	"path/filepath"
	"slices"

	"stillproxy/internal/source/files"
)

// entries lists the files that may have a version. A rollback brings back a deleted
// file if the settings name its place, and leaves out one that was not there.
func (d *Decision) entries() []files.Entry {
	if len(d.in.Earlier) == 0 {
		return d.layout.Entries
	}
	deleted := maps.Clone(d.in.Earlier)
	var list []files.Entry
	for i, e := range d.layout.Entries {
		earlier, rolledBack := d.in.Earlier[e.Path]
		delete(deleted, e.Path)
		e.Unreachable = e.Unreachable && !rolledBack
		if i == 0 || !rolledBack || earlier != nil {
			list = append(list, e)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(deleted)) {
		names := func(source string) bool {
			source = filepath.Clean(source)
			return source == path || source == filepath.Dir(path)
		}
		if deleted[path] != nil && slices.ContainsFunc(d.Settings.Sources, names) {
			list = append(list, files.Entry{Path: path})
		}
	}
	return list
}
