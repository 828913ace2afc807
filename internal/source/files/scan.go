package files

import (
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"stillproxy/internal/config"
)

// Depth says how little a scan takes on trust.
type Depth int

// The depths of a scan.
const (
	OnEvent  Depth = iota // looks only at the files that events named, if that is enough
	Relist                // reads what has another stamp, and gives an error time to pass
	OnPoll                // also compares the bytes of small files (see comparedPerPoll), and tries large invalid ones again in time
	OnDemand              // tries those again, and reports errors, at once
)

// Scanner keeps a reading of every file up to date. It belongs to one goroutine.
type Scanner struct {
	options *Options
	// Settings, unless nil, name the sources instead of the settings file.
	Settings *config.Settings

	notifier   *notifier
	watchError error // why there is none
	pace       pace
	dirty      map[string]bool // the files that events have named since the last scan
	relist     bool            // an event may have changed which files there are

	polls int // so far
	files map[string]*tracked
	// current lists the sources of the active settings, next those of the
	// settings file as it is now.
	current, next *listing
	prefix        string // the etcd_prefix of the latter

	// Finished delivers the reads from the background. Call each to take it in.
	Finished chan func()
	slots    chan struct{} // bounds the memory that those reads take
	underWay sync.Map      // the last sign of life of each *work
	hanging  sync.Map      // the paths whose last stat has not returned

	// Took is the time spent reading since the caller last cleared it.
	Took time.Duration
}

// NewScanner returns a scanner that has read nothing yet.
func NewScanner(o *Options) *Scanner {
	return &Scanner{
		options: o, dirty: map[string]bool{}, files: map[string]*tracked{},
		Finished: make(chan func()), slots: make(chan struct{}, 2),
	}
}

// Reading returns the latest reading of a path, or nil.
func (s *Scanner) Reading(path string) *Reading {
	if t := s.files[path]; t != nil {
		return t.reading
	}
	return nil
}

func (s *Scanner) track(path string) *tracked {
	if s.files[path] == nil {
		s.files[path] = &tracked{name: path}
	}
	return s.files[path]
}

// Scan reads what has changed since the last one, for a change first seen at
// the given time or by an earlier event. Large files are read in the background.
func (s *Scanner) Scan(ctx context.Context, active *config.Settings, d Depth, at time.Time) {
	defer s.timed(time.Now())
	at = Earliest(s.pace.take(), at)
	if d == OnPoll {
		s.polls++
	}
	if named, enough := s.named(); d == OnEvent && enough {
		s.readChanged(ctx, named, d, at)
	} else {
		s.notifier.begin()
		s.scanSettings(ctx, d, at)
		s.scanSources(ctx, active, d, at)
		s.notifier.end()
	}
	s.dirty, s.relist = map[string]bool{}, false
}

// named looks at the files that events have named. That is enough if each was
// listed, and is still a file of its own: neither a link, nor one of several names.
func (s *Scanner) named() (named []listed, enough bool) {
	for path := range s.dirty {
		info, err := os.Lstat(path)
		if err != nil || s.files[path] == nil || !info.Mode().IsRegular() || stampOf(info).links > 1 || s.files[path].readStamp.links != 1 {
			return nil, false
		}
		named = append(named, listed{path: path, found: stampOf(info), tracked: s.files[path]})
	}
	return named, !s.relist
}

// ReadSettings reads the settings file alone, with the flags as they are now, and waits until it has.
func (s *Scanner) ReadSettings(ctx context.Context, daemon bool) *Reading {
	delete(s.files, s.options.ConfigPath)
	s.notifier.begin()
	s.scanSettings(ctx, OnDemand, time.Now())
	s.await(ctx, daemon)
	return s.Reading(s.options.ConfigPath)
}

// ReadSources follows ReadSettings. It reads the rest, and waits until it has.
func (s *Scanner) ReadSources(ctx context.Context, active *config.Settings, daemon bool) {
	s.scanSources(ctx, active, OnDemand, time.Now())
	s.notifier.end()
	s.relist = false
	s.pace.take()
	s.await(ctx, daemon)
}

// await returns when every file is clean. A read that hangs becomes an error, until it ends.
func (s *Scanner) await(ctx context.Context, daemon bool) {
	patience := stallTime
	if daemon {
		patience = startPatience
	}
	for ctx.Err() == nil && !s.dirtySince().IsZero() {
		var retry <-chan time.Time
		if at := s.NextRetry(false); !at.IsZero() {
			retry = time.After(time.Until(at))
		}
		select {
		case finish := <-s.Finished:
			finish()
		case <-retry:
			s.Retry(ctx)
		case <-time.After(time.Second):
			_, allHang := s.silent(time.Now().Add(-patience))
			for _, t := range s.files {
				if t.state == reading && allHang {
					t.urgent = true
					s.record(t, faulty(errHangs))
				}
			}
		case <-ctx.Done():
		}
	}
}

func (s *Scanner) scanSettings(ctx context.Context, d Depth, at time.Time) {
	path := s.options.ConfigPath
	s.notifier.follow(path)
	s.readChanged(ctx, []listed{{path: path, found: stampAt(s.options.bytesOf(path)), tracked: s.track(path)}}, d, at)
}

// Wanted returns the settings that should become active, if there are valid ones.
func (s *Scanner) Wanted() *config.Settings {
	if c := s.Reading(s.options.ConfigPath).Valid(); c != nil && s.Settings == nil {
		return c.Settings
	}
	return s.Settings
}

func (s *Scanner) scanSources(ctx context.Context, active *config.Settings, d Depth, at time.Time) {
	next := active
	if wanted := s.Wanted(); wanted != nil {
		next = wanted
	}
	if next.EtcdPrefix != s.prefix {
		s.prefix = next.EtcdPrefix
		for _, t := range s.files {
			t.stamp, t.readStamp = stamp{}, stamp{}
		}
	}
	roots, nextRoots := active.Sources, next.Sources
	if s.options.Sources != nil {
		roots, nextRoots = s.options.Sources, s.options.Sources
	}
	s.current = s.list(roots)
	s.next = s.current
	if !slices.Equal(roots, nextRoots) {
		s.next = s.list(nextRoots)
	}

	var all []listed
	seen := map[string]bool{s.options.ConfigPath: true}
	for _, l := range []*listing{s.current, s.next} {
		for i, file := range l.files {
			l.files[i].tracked = s.track(file.path)
			if !seen[file.path] {
				all, seen[file.path] = append(all, l.files[i]), true
			}
		}
	}
	for path, t := range s.files {
		if !seen[path] {
			if t.cancel != nil {
				t.cancel()
			}
			delete(s.files, path)
		}
	}
	s.readChanged(ctx, all, d, at)
}

func (s *Scanner) timed(since time.Time) { s.Took += time.Since(since) }

// Earliest takes the zero time for never.
func Earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if first.IsZero() || !t.IsZero() && t.Before(first) {
			first = t
		}
	}
	return first
}
