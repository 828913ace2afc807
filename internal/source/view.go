package source

import (
	"slices"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/source/store"
	"stillproxy/services"
)

// view is all that the ledger is told of the world.
type view struct {
	// current is what the settings in force name, next what the settings file names now.
	current, next layout
	now           time.Time
	// owedSince is when the oldest change that is still being read was seen.
	owedSince time.Time
	prompt    bool // removals do not wait for a move
	force     bool // the brake is off
	thorough  bool // conflicts of rejected files are looked for too
}

// layout is a list of files in order, the settings file first.
type layout struct {
	entries []entry
	skipped []string
	// problems are about the list rather than a file.
	problems, warnings []services.Problem
}

type entry struct {
	path    string
	reading *reading // nil while the first is awaited
	// unreachable marks a named source that may be a directory, whose files are then unknown.
	unreachable bool
	// muted marks a settings file whose services do not count.
	muted bool
}

func (s *scanner) view(inForce *config.Settings) view {
	if slices.Equal(s.next.roots, inForce.Sources) {
		s.current = s.next // the new settings have been accepted since the scan
	}
	v := view{current: s.layout(s.current, inForce.EtcdPrefix), now: time.Now(), owedSince: s.owedSince()}
	if v.next = v.current; s.next != s.current || s.prefix != inForce.EtcdPrefix {
		v.next = s.layout(s.next, s.prefix)
	}
	return v
}

func (s *scanner) layout(l *listing, prefix string) layout {
	o := s.options
	entries := make([]entry, 1, 1+len(l.files))
	entries[0] = entry{path: o.ConfigPath, reading: s.files[o.ConfigPath].reading, muted: o.Sources != nil && !l.hasSettings}
	for _, file := range l.files {
		r := s.files[file.path].reading
		if r != nil && r.content != nil && r.content.kind == store.Export && r.content.prefix != prefix {
			r = nil // it was read for other settings
		}
		entries = append(entries, entry{path: file.path, reading: r, unreachable: file.unreachable != nil})
	}
	return layout{entries: entries, skipped: l.ignored(), problems: append(o.standInProblems(l), l.problems...), warnings: l.warnings}
}
