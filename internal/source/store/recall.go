package store

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/config"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

// Memory is what the last run left.
type Memory struct {
	Index
	// Dir is where the index was found, or empty if there is none.
	Dir string
	// Damage is the first thing that could not be read, in any of the directories.
	Damage error
	// Current returns what a file holds now, if that is valid. If it is what is
	// stored, as is usual, the stored copy is not even opened.
	Current func(path string) *files.Content

	dirs   []string
	loaded map[string][]byte // by Preload
}

// Recall opens the directory that was written last, or the first of equals.
// Content that it has lost is looked for in the others.
func Recall(dirs ...string) *Memory {
	m := &Memory{dirs: dirs, Current: func(string) *files.Content { return nil }}
	var newest time.Time
	for _, dir := range dirs {
		index, _, err := ReadIndex(dir)
		if !absent(err) {
			m.Damage = cmp.Or(m.Damage, err)
		}
		info, statErr := os.Stat(filepath.Join(dir, indexFile))
		if err == nil && statErr == nil && info.ModTime().After(newest) {
			m.Index, m.Dir, newest = index, dir, info.ModTime()
		}
	}
	return m
}

// Preload is Recall for a reader beside a running daemon, which removes old
// content. It reads all that the index names at once, and starts again if some has gone.
func Preload(dirs ...string) (m *Memory) {
	for range 3 {
		m = Recall(dirs...)
		m.loaded = map[string][]byte{}
		whole := true
		for _, f := range m.Files {
			for _, sum := range []string{f.Content, f.Kept} {
				data, err := m.read(sum)
				m.loaded[sum], whole = data, whole && err == nil
			}
		}
		if whole {
			break
		}
	}
	return m
}

func (m *Memory) read(sum string) (data []byte, err error) {
	data = m.loaded[sum]
	for i := 0; data == nil && sum != "" && i < len(m.dirs); i++ {
		data, err = readContent(m.dirs[i], sum)
	}
	return data, err
}

// SettingsFile returns the entry of the settings file, or nil.
func (m *Memory) SettingsFile() *File {
	if len(m.Files) == 0 || m.Files[0].Kind != files.Settings {
		return nil
	}
	return &m.Files[0]
}

// Settings returns the last good settings, or nil. They belong to the settings
// file of today, whatever it was called then.
func (m *Memory) Settings(path string, flags config.Flags) *files.Content {
	f := m.SettingsFile()
	if f == nil {
		return nil
	}
	f.Path = Path(path)
	settings, err := m.content(*f, flags)
	m.Damage = cmp.Or(m.Damage, err)
	return settings
}

// Rollback returns the rollback that was going on.
func (m *Memory) Rollback() (Rollback, error) {
	if m.Dir == "" {
		return nil, nil
	}
	list, err := ReadVersions(m.Dir, rollbackFile)
	if absent(err) {
		return nil, nil
	}
	return list, err
}

// Restore gives a new state the files, with what Settings returned. It reports
// whether all that the last run had active is known.
func (m *Memory) Restore(s *merge.State, settings *files.Content) (whole bool) {
	saved := make([]merge.Saved, len(m.Files))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, f := range m.Files {
		saved[i] = merge.Saved{Path: string(f.Path), Standing: f.Standing, Good: settings}
		group.Go(func() error {
			var err, keptErr error
			if f.Kind != files.Settings {
				saved[i].Good, err = m.content(f, nil)
			}
			saved[i].Kept, keptErr = m.kept(f)
			return errors.Join(err, keptErr)
		})
	}
	err := group.Wait()
	m.Damage = cmp.Or(m.Damage, err)
	s.Restore(saved, m.BlockedOf)
	lost := slices.ContainsFunc(m.Files, func(f File) bool { return f.Unknown || f.Kind == files.Settings && settings == nil })
	return m.Dir != "" && err == nil && !lost
}

func (m *Memory) kept(f File) ([]*services.Service, error) {
	data, err := m.read(f.Kept)
	if data == nil {
		return nil, err
	}
	document, problems := tomlfile.Parse(string(f.Path), data)
	if len(problems) > 0 {
		err = fmt.Errorf("what it keeps of %s cannot be read in full: %s", f.Path, problems[0].Message)
	}
	for _, service := range document.Services {
		service.Origin = services.Origin{File: string(f.Path)} // the lines are not those of the source
	}
	return document.Services, err
}

func (m *Memory) content(f File, flags config.Flags) (*files.Content, error) {
	if c := m.Current(string(f.Path)); c != nil && c.Kind == f.Kind && c.Identity == f.Identity && f.Identity != "" {
		return c, nil
	}
	data, err := m.read(f.Content)
	if data == nil {
		return nil, err
	}
	v := Version{Path: string(f.Path), Kind: f.Kind, Format: f.Format, Identity: f.Identity, Revision: f.Revision, Data: data}
	return v.Content(flags)
}
