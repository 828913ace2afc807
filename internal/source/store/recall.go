package store

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

// Memory is the state directory as it was found at start.
type Memory struct {
	Index
	dir      *Dir
	complete bool  // it tells what every file held
	err      error // the first thing that could not be read
	settings *files.Content
	// Current returns what a file holds now, if that is valid. If it is what is
	// stored, as is usual, the stored copy is not even opened.
	Current func(path string) *files.Content
}

// Recall opens the directory, without what is marked as outdated. beside means
// that a daemon may be writing it.
func (d *Dir) Recall(runDir string, beside bool) *Memory {
	m := &Memory{dir: d, Current: func(string) *files.Content { return nil }}
	if beside {
		m.Index, m.err = d.Snapshot()
	} else {
		m.Index, m.err = d.Index()
	}
	marks := map[string]bool{}
	for _, path := range d.marks(runDir) {
		marks[filepath.Base(path)] = true
	}
	m.complete = m.Files != nil && len(marks) == 0
	m.Files = slices.DeleteFunc(m.Files, func(f File) bool { return len(marks) > 0 && marks[markFor(f.Path)] })
	return m
}

// Whole reports, after Restore, whether all that the last run had active is known.
func (m *Memory) Whole() bool { return m.complete && m.err == nil }

// Warnings says what could not be read.
func (m *Memory) Warnings() []conditions.Condition {
	switch {
	case m.err == nil:
		return nil
	case errors.Is(m.err, ErrNewer):
		return []conditions.Condition{{File: m.dir.path, Message: fmt.Sprintf("the last good definitions in state_dir are not used, as %v", m.err)}}
	}
	return m.dir.damaged(m.err.Error())
}

func (d *Dir) damaged(how string) []conditions.Condition {
	return []conditions.Condition{{File: d.path, Message: "state_dir was damaged (" + how + "): the daemon writes it again from the sources; check the disk if this comes back"}}
}

// Settings returns the last good settings, or nil. They belong to the settings
// file of today, whatever it was called then.
func (m *Memory) Settings(path string, flags config.Flags) *files.Content {
	if i := slices.IndexFunc(m.Files, func(f File) bool { return f.Kind == files.Settings }); i >= 0 {
		var err error
		m.Files[i].Path = path
		m.settings, err = m.content(m.Files[i], flags)
		m.err = cmp.Or(m.err, err)
	}
	return m.settings
}

// Restore gives a new state the files. Call Settings first.
func (m *Memory) Restore(s *merge.State) {
	saved := make([]merge.Saved, len(m.Files))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, f := range m.Files {
		group.Go(func() (err error) {
			saved[i], err = m.file(f)
			return err
		})
	}
	m.err = cmp.Or(m.err, group.Wait())
	s.Restore(saved, m.BlockedOf, m.Whole())
}

func (m *Memory) file(f File) (saved merge.Saved, err error) {
	saved = merge.Saved{Path: f.Path, Format: f.Format, BlockedAs: f.BlockedAs, LeftOut: f.LeftOut, Unknown: f.Unknown, Revision: f.Revision, Good: m.settings}
	if f.Kind != files.Settings {
		saved.Good, err = m.content(f, nil)
	}
	if saved.Good != nil {
		saved.Objects = saved.Good.Objects
	}
	if f.Kept == "" {
		return saved, err
	}
	data, keptErr := m.dir.Content(f.Kept)
	document, problems := tomlfile.Parse(f.Path, data)
	if len(problems) > 0 {
		keptErr = fmt.Errorf("what it keeps of %s cannot be read in full: %s", f.Path, problems[0].Message)
	}
	for _, service := range document.Services {
		service.Origin = services.Origin{File: f.Path} // the lines are not those of the source
	}
	saved.Kept = document.Services
	return saved, cmp.Or(err, keptErr)
}

func (m *Memory) content(f File, flags config.Flags) (*files.Content, error) {
	if f.Content == "" {
		return nil, nil
	}
	if c := m.Current(f.Path); c != nil && c.Kind == f.Kind && c.Identity == f.Identity && f.Identity != "" {
		return c, nil
	}
	data, err := m.dir.Content(f.Content)
	if err != nil {
		return nil, err
	}
	return Version{Path: f.Path, Kind: f.Kind, Format: f.Format, Identity: f.Identity, Revision: f.Revision, Data: data}.Content(flags)
}
