package files

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"stillproxy/internal/nudge"

	"github.com/fsnotify/fsnotify"
)

// OpenWatcher is fsnotify.NewBufferedWatcher, or a test's own.
type OpenWatcher func(size uint) (*fsnotify.Watcher, error)

// notifier gets file events for the places that a scan has looked at. A nil
// notifier watches nothing.
type notifier struct {
	opener    OpenWatcher
	watcher   *fsnotify.Watcher
	overflows nudge.Chan // tells that events were lost
	// dirs holds the watched directories, by paths that are free of links.
	dirs, earlier map[string]*interest
	outdated      bool  // the watcher has a watch that is not wanted, or not where it says
	failure       error // why a directory of the last scan is not watched
}

// interest says which entries of a directory matter.
type interest struct {
	directory stamp
	names     map[string]bool
	listedAs  []string // for a source directory, its paths in the listings
}

func newNotifier(open OpenWatcher) (*notifier, error) {
	n := &notifier{opener: open, overflows: nudge.New()}
	if err := n.open(); err != nil {
		return nil, err
	}
	return n, nil
}

func (n *notifier) open() error {
	watcher, err := n.opener(64)
	if err != nil {
		return err
	}
	n.watcher = watcher
	// fsnotify reports a directory that was moved and then deleted with its lock
	// held, so whoever adds watches cannot also be the one to take its errors.
	go func() {
		for err := range watcher.Errors {
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				n.overflows.Send()
			}
		}
	}()
	return nil
}

// begin starts a scan. fsnotify knows a watch by its path and mixes up
// directories that have moved, so after a move the scan gets a new watcher.
func (n *notifier) begin() {
	if n == nil {
		return
	}
	for dir, in := range n.dirs {
		n.outdated = n.outdated || !stampAt(dir).sameFile(in.directory)
	}
	n.earlier, n.dirs, n.failure = n.dirs, map[string]*interest{}, nil
	if old := n.watcher; n.outdated {
		n.failure = n.open()
		if n.failure == nil {
			n.earlier, n.outdated = nil, false
			go old.Close() // It waits for the kernel, and the scan need not.
		}
	}
}

// end notes what has moved during the scan, or is no longer wanted.
func (n *notifier) end() {
	if n == nil {
		return
	}
	for dir, was := range n.earlier {
		n.outdated = n.outdated || n.dirs[dir] == nil || !n.dirs[dir].directory.sameFile(was.directory)
	}
	n.earlier = nil
}

// watch adds the watch at every scan, as a directory made again may get the old one's inode.
func (n *notifier) watch(dir string) *interest {
	if n.dirs[dir] == nil {
		n.dirs[dir] = &interest{directory: stampAt(dir), names: map[string]bool{}}
		err := n.watcher.Add(dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, syscall.ENOTDIR) {
			n.failure = err
		}
	}
	return n.dirs[dir]
}

// follow watches each step on the way to a path, through every link, since a
// change to any of them changes what the path means. It returns where the way ends.
func (n *notifier) follow(path string) string {
	if n == nil {
		return ""
	}
	const mostLinks = 40 // as in the kernel
	path, _ = filepath.Abs(path)
	at, ahead := "/", strings.Split(path, "/")
	for links := 0; len(ahead) > 0 && links <= mostLinks; {
		name := ahead[0]
		ahead = ahead[1:]
		next := filepath.Join(at, name)
		if name == "" || name == "." || name == ".." {
			at = next
			continue
		}
		n.watch(at).names[name] = true
		target, err := os.Readlink(next)
		switch {
		case errors.Is(err, syscall.EINVAL): // not a link
			at = next
		case err != nil:
			return ""
		default:
			links++
			if filepath.IsAbs(target) {
				at = "/"
			}
			ahead = append(strings.Split(target, "/"), ahead...)
		}
	}
	return at
}

// followContents watches the files of a source directory.
func (n *notifier) followContents(dir string) {
	if at := n.follow(dir); at != "" {
		in := n.watch(at)
		in.listedAs = append(in.listedAs, dir)
	}
}

// Listen starts file events, unless they are on. The next scan sets the watches.
func (s *Scanner) Listen(open OpenWatcher) {
	if s.notifier == nil {
		s.notifier, s.watchError = newNotifier(open)
		if s.watchError == nil {
			s.Overflow()
		}
	}
}

// Close stops file events.
func (s *Scanner) Close() {
	if s.notifier != nil {
		_ = s.notifier.watcher.Close()
	}
	s.notifier, s.watchError = nil, nil
	s.pace.take()
}

// WatchError returns why some or all file events are missing, or nil.
func (s *Scanner) WatchError() error {
	if s.notifier != nil {
		return s.notifier.failure
	}
	return s.watchError
}

// Events returns what to hand to Event and Overflow. The channels may change with each scan.
func (s *Scanner) Events() (events <-chan fsnotify.Event, overflows <-chan struct{}) {
	if s.notifier == nil {
		return nil, nil
	}
	return s.notifier.watcher.Events, s.notifier.overflows
}

// Event notes what a file event may have changed, and reports whether that moves NextScan forward.
func (s *Scanner) Event(event fsnotify.Event) bool {
	in, name := s.notifier.dirs[filepath.Dir(event.Name)], filepath.Base(event.Name)
	if in == nil {
		return false
	}
	relist, named := in.names[name], false
	for _, dir := range in.listedAs {
		if path := filepath.Join(dir, name); isSourceName(name) {
			s.dirty[path], named = true, true
		} else if event.Has(fsnotify.Remove|fsnotify.Rename) && s.next != nil && slices.Contains(s.next.skipped, path) {
			relist = true
		}
	}
	s.relist = s.relist || relist
	return (relist || named) && s.pace.event(time.Now())
}

// Overflow notes that events may have been lost.
func (s *Scanner) Overflow() {
	s.relist = true
	s.pace.event(time.Now())
}
