package files

import (
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"stillproxy/internal/conditions"
)

var hangs = conditions.Define("source-hangs", conditions.Stale)

// stallTime is how long work may show no sign of life before that is a problem.
const stallTime = time.Minute

const (
	// stepPatience is how long the other files wait for a small one.
	stepPatience = time.Second
	// startPatience is how long a starting daemon waits for reads that show no sign of life.
	startPatience = 5 * time.Second
)

// underWay lists the work that has begun. A call into a file system whose
// server is gone cannot be broken off, so another goroutine must tell of it.
type underWay struct {
	mu   sync.Mutex
	work map[*work]time.Time // its last sign of life
}

// work is the read of a file or, with no path, a turn of the watcher.
type work struct {
	list *underWay
	path string
}

func newUnderWay() *underWay { return &underWay{work: map[*work]time.Time{}} }

func (u *underWay) begin(path string) *work {
	u.mu.Lock()
	defer u.mu.Unlock()
	w := &work{u, path}
	u.work[w] = time.Now()
	return w
}

func (w *work) alive() {
	w.list.mu.Lock()
	defer w.list.mu.Unlock()
	w.list.work[w] = time.Now()
}

func (w *work) end() {
	w.list.mu.Lock()
	defer w.list.mu.Unlock()
	delete(w.list.work, w)
}

// silentFor reports whether there is work, and none of it has shown life for so long.
func (u *underWay) silentFor(d time.Duration) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, last := range u.work {
		if time.Since(last) < d {
			return false
		}
	}
	return len(u.work) > 0
}

// Turn runs one step of the caller's loop, so that Stalled can tell when it hangs.
func (s *Scanner) Turn(step func()) {
	defer s.underWay.begin("").end()
	step()
}

// Stalled returns a problem for each read that hangs by the given time. Any goroutine may call it.
func (s *Scanner) Stalled(now time.Time) []conditions.Condition { return s.underWay.stalled(now) }

var errHangs = errors.New("the read does not end")

// within reports whether do ended in time. If not, it goes on unheeded.
func within[T any](limit time.Duration, do func() T) (result T, ended bool) {
	done := make(chan T, 1)
	go func() { done <- do() }()
	select {
	case result = <-done:
		return result, true
	case <-time.After(limit):
		return result, false
	}
}

// hanging holds the paths whose last stat has not returned.
var hanging sync.Map

// answers reports whether the file system of a path can be asked without hanging.
func answers(path string) bool {
	if _, known := hanging.Load(path); known {
		return false
	}
	ended := make(chan struct{})
	_, ok := within(startPatience, func() stamp { defer close(ended); return stampAt(path) })
	if !ok {
		hanging.Store(path, true)
		go func() { <-ended; hanging.Delete(path) }()
	}
	return ok
}

// stalled names the files that hang, or else the sources as a whole.
func (u *underWay) stalled(now time.Time) (problems []conditions.Condition) {
	const rest = " has hung for over a minute, so changes may go unnoticed: check the file system, then run \"systemctl restart stillproxy\""
	u.mu.Lock()
	defer u.mu.Unlock()
	turn := false
	for w, last := range u.work {
		switch {
		case now.Sub(last) < stallTime:
		case w.path == "":
			turn = true
		default:
			problems = append(problems, hangs.In(w.path, "reading it"+rest))
		}
	}
	if turn && len(problems) == 0 {
		return []conditions.Condition{hangs.New("looking at the sources" + rest)}
	}
	slices.SortFunc(problems, func(a, b conditions.Condition) int { return strings.Compare(a.File, b.File) })
	return slices.Compact(problems)
}
