package files

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/fsnotify/fsnotify"

	"stillproxy/internal/config"
)

const (
	patience = time.Minute
	web      = "services.d/web.toml"
)

// host is a real directory with a services.d.
type host struct {
	t   *testing.T
	dir string
}

// newHost takes pairs of path and text.
func newHost(t *testing.T, texts ...string) *host {
	s := &host{t, resolved(t.TempDir())}
	s.check(os.Mkdir(s.path("services.d"), 0o755))
	for i := 0; i < len(texts); i += 2 {
		s.write(texts[i], texts[i+1])
	}
	return s
}

func (s *host) path(name string) string { return filepath.Join(s.dir, name) }

func (s *host) check(errs ...error) {
	s.t.Helper()
	if err := errors.Join(errs...); err != nil {
		s.t.Fatal(err)
	}
}

func (s *host) write(name, text string) {
	s.check(os.MkdirAll(filepath.Dir(s.path(name)), 0o755), os.WriteFile(s.path(name), []byte(text), 0o600))
}

func (s *host) rename(from, to string) { s.check(os.Rename(s.path(from), s.path(to))) }

func (s *host) remove(name string) { s.check(os.RemoveAll(s.path(name))) }

func (s *host) scanned() (*Scanner, *config.Settings) {
	o := &Options{ConfigPath: s.path("stillproxy.toml")}
	scanner, settings := NewScanner(o), ParseSettings(o.ConfigPath, nil, nil).Settings
	scanner.Listen(fsnotify.NewBufferedWatcher)
	s.t.Cleanup(scanner.Close)
	scanner.ReadSettings(s.t.Context(), true)
	scanner.ReadSources(s.t.Context(), settings, true)
	return scanner, settings
}

// A reload, and a removal from another file, wait for the files that are dirty.
func TestLargeFileIsDirtyOnceItsSlowWriterIsDone(t *testing.T) {
	s := newHost(t)
	big := s.path("services.d/big.json")
	scanner, settings := s.scanned()

	f, err := os.Create(big)
	s.check(err)
	_, err = f.WriteString(`{"kind": "List", "apiVersion": "v1", "items": []}` + strings.Repeat(" ", quickSize))
	s.check(err)
	scanner.Scan(t.Context(), settings, Relist, time.Now())
	file := scanner.files[big]
	file.failingSince = file.failingSince.Add(-writerPatience)
	if scanner.await(t.Context(), true); scanner.Reading(big).State != Busy {
		t.Fatalf("while it is open: %+v", scanner.Reading(big))
	}

	s.check(f.Close())
	for file.state != reading {
		<-time.After(time.Until(file.retryAt))
		scanner.Retry(t.Context())
	}
	scanner.Scan(t.Context(), settings, OnDemand, time.Now())
	if scanner.await(t.Context(), true); scanner.Reading(big).Valid() == nil {
		t.Fatalf("once it is closed: %+v", scanner.Reading(big))
	}
}

func TestAnEventForAKnownFileLooksAtNoOther(t *testing.T) {
	const other, added = "services.d/other.toml", "services.d/added.toml"
	s := newHost(t, web, "# 1", other, "# 1")
	scanner, settings := s.scanned()
	expect := func(event, want string) {
		t.Helper()
		scanner.Event(fsnotify.Event{Name: s.path(event), Op: fsnotify.Write})
		scanner.Scan(t.Context(), settings, OnEvent, time.Now())
		scanner.await(t.Context(), true)
		if got := string(scanner.Reading(s.path(web)).Content.Data) + string(scanner.Reading(s.path(other)).Content.Data); got != want {
			t.Errorf("after an event for %s: %q, want %q", event, got, want)
		}
	}
	s.write(web, "# 22")
	s.write(other, "# 22")
	expect(web, "# 22# 1")
	s.write(added, "# 1")
	expect(added, "# 22# 22")
}

func TestManyFilesTakeTurnsAtBeingCompared(t *testing.T) {
	const turns = 3
	s := newHost(t)
	for i := range turns*comparedPerPoll - 1 {
		s.write(fmt.Sprintf("services.d/%d.toml", i), "# empty")
	}
	time.Sleep(2 * clockTick) // for the stamps to settle
	scanner, settings := s.scanned()
	// As if each had been written with no change to its stamp.
	stale := &Reading{Content: &Content{Identity: "other bytes"}}
	for _, file := range scanner.current.files {
		file.reading = stale
	}
	for poll := range turns {
		scanner.Scan(t.Context(), settings, OnPoll, time.Now())
		read := 0
		for _, file := range scanner.current.files {
			if file.reading != stale {
				read++
			}
		}
		if most := (poll + 1) * comparedPerPoll; read > most || read < most-1 {
			t.Fatalf("%d files are read after %d polls", read, poll+1)
		}
	}
}
