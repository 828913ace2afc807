package files

import (
	"errors"
	"slices"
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

// work is the read of a file or, with no path, a turn of the watcher.
type work struct{ path string }

// begin notes work, so that another goroutine can tell when it hangs: a call into a file
// system whose server is gone cannot be broken off. alive is for each sign of life.
func (s *Scanner) begin(path string) (alive, end func()) {
	w := &work{path}
	alive = func() { s.underWay.Store(w, time.Now()) }
	alive()
	return alive, func() { s.underWay.Delete(w) }
}

// silent returns the paths of the work that has shown no life since a time, and whether that is all of it.
func (s *Scanner) silent(since time.Time) (paths []string, all bool) {
	count := 0
	for w, last := range s.underWay.Range {
		count++
		if !last.(time.Time).After(since) {
			paths = append(paths, w.(*work).path)
		}
	}
	return paths, count > 0 && count == len(paths)
}

// Turn runs one step of the caller's loop, so that Stalled can tell when it hangs.
func (s *Scanner) Turn(step func()) {
	_, end := s.begin("")
	defer end()
	step()
}

// Stalled names the files whose reads hang by the given time, or else the sources as a whole.
// Any goroutine may call it.
func (s *Scanner) Stalled(now time.Time) (problems []conditions.Condition) {
	const rest = " has hung for over a minute, so changes may go unnoticed: check the file system, then run \"systemctl restart stillproxy\""
	paths, _ := s.silent(now.Add(-stallTime))
	slices.Sort(paths)
	for _, path := range slices.Compact(paths) {
		if path != "" {
			problems = append(problems, hangs.In(path, "reading it"+rest))
		}
	}
	if paths != nil && problems == nil {
		return append(problems, hangs.New("looking at the sources"+rest))
	}
	return problems
}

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

// answers reports whether the file system of a path can be asked without s.hanging.
func (s *Scanner) answers(path string) bool {
	if _, known := s.hanging.Load(path); known {
		return false
	}
	_, answered := within(startPatience, func() stamp {
		s.hanging.Store(path, true)
		defer s.hanging.Delete(path)
		return stampAt(path)
	})
	return answered
}
