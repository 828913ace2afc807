package sources

import (
	"slices"
	"strings"
	"sync"
	"time"

	"stillproxy/services"
)

// stallTime is how long work may show no sign of life before that is a problem.
const stallTime = time.Minute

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

// stalled names the files that hang, or else the sources as a whole.
func (u *underWay) stalled() (problems []services.Problem) {
	const rest = " has hung for over a minute, so changes may go unnoticed: check the file system, then run \"systemctl restart stillproxy\""
	u.mu.Lock()
	defer u.mu.Unlock()
	turn := false
	for w, last := range u.work {
		switch {
		case time.Since(last) < stallTime:
		case w.path == "":
			turn = true
		default:
			problems = append(problems, services.Problem{File: w.path, Message: "reading it" + rest})
		}
	}
	if turn && len(problems) == 0 {
		return []services.Problem{{Message: "looking at the sources" + rest}}
	}
	slices.SortFunc(problems, func(a, b services.Problem) int { return strings.Compare(a.File, b.File) })
	return slices.Compact(problems)
}
