package files

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/services"
)

// listing is what a list of sources comes to on disk, in order.
type listing struct {
	roots   []string
	files   []listed
	skipped []string
	// hasSettings means that the settings file is among the sources. It is not in files.
	hasSettings bool
	directories []string
	conditions  []conditions.Condition
}

type listed struct {
	path  string
	found stamp // zero when it cannot be had
	// unreachable is why a named source, which may be a directory, cannot be looked at.
	unreachable error
	*tracked
}

// isSourceName reports whether a file of this name in a source directory is read.
func isSourceName(name string) bool {
	switch strings.ToLower(filepath.Ext(name)) {
	case ".toml", ".json", ".yaml", ".yml", ".db", ".zip":
		return !strings.HasPrefix(name, ".")
	}
	return false
}

// lister builds a listing in which no file stands twice.
type lister struct {
	listing
	scanner  *Scanner
	options  *Options
	notifier *notifier
	settings stamp
	paths    map[string]bool
	stamps   map[stamp]bool
}

// list looks at the sources. Each place is watched before it is looked at, so
// that no change falls between the two.
func (s *Scanner) list(roots []string) *listing {
	o, n := s.options, s.notifier
	l := lister{scanner: s, options: o, notifier: n, paths: map[string]bool{}, stamps: map[stamp]bool{}}
	l.roots, l.settings = roots, stampAt(o.ConfigPath)
	for _, root := range roots {
		if err := config.RefuseURL(root); err != nil {
			l.conditions = append(l.conditions, services.Invalid.New("%v", err))
			continue
		}
		root = filepath.Clean(root)
		if !l.scanner.answers(root) {
			l.add(listed{path: root, unreachable: errHangs})
			continue
		}
		n.follow(root)
		info, err := os.Stat(o.bytesOf(root))
		switch {
		case err == nil && !info.IsDir():
			l.add(listed{path: root, found: stampOf(info)})
		case err == nil:
			n.followContents(root)
			count := len(l.files)
			l.addDirectory(root)
			if len(l.files) == count {
				l.directories = append(l.directories, root)
			}
		case o.standsIn(root) != "":
			l.addDirectory(root)
		default:
			l.add(listed{path: root, unreachable: err})
		}
	}
	// What is skipped in a directory may be named outright.
	l.skipped = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(l.skipped))), func(path string) bool { return l.paths[path] })
	if len(l.skipped) > 0 {
		warnings, _ := within(startPatience, l.overlooked)
		l.conditions = append(l.conditions, warnings...)
	}
	return &l.listing
}

func (l *lister) addDirectory(dir string) {
	entries, err := os.ReadDir(dir)
	standIn := l.options.standsIn(dir)
	if err != nil && (standIn == "" || !os.IsNotExist(err)) {
		l.add(listed{path: dir, unreachable: err})
		return
	}
	types := make(map[string]fs.FileMode, len(entries))
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i], types[e.Name()] = e.Name(), e.Type()
	}
	if i, found := slices.BinarySearch(names, standIn); standIn != "" && !found {
		names = slices.Insert(names, i, standIn)
	}
	for _, name := range names {
		path := filepath.Join(dir, name)
		if !isSourceName(name) {
			l.skip(path)
			continue
		}
		if types[name]&fs.ModeSymlink != 0 {
			if !l.scanner.answers(path) {
				l.add(listed{path: path, unreachable: errHangs})
				continue
			}
			l.notifier.follow(path)
		}
		switch info, err := os.Stat(l.options.bytesOf(path)); {
		case err != nil:
			l.add(listed{path: path})
		case info.IsDir():
			l.directories = append(l.directories, path)
			l.skip(path)
		case l.options.isCandidate(path):
			l.skip(path)
		default:
			l.add(listed{path: path, found: stampOf(info)})
		}
	}
}

func (l *lister) skip(path string) { l.skipped = append(l.skipped, path) }

func (l *lister) add(file listed) {
	known := file.found != stamp{}
	if file.path == l.options.ConfigPath || known && (file.found == l.settings || l.options.replacesSettings(file.path)) {
		l.hasSettings = true
		return
	}
	if l.paths[file.path] || known && l.stamps[file.found] {
		return
	}
	l.paths[file.path], l.stamps[file.found] = true, true
	l.files = append(l.files, file)
}
