package history

import (
	"crypto/rand"
	"os"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/source/files"
	"stillproxy/services"
)

// put queues a save whose earlier content has this many bytes, which do not compress.
func (n *node) put(path string, export bool, size int) {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.queue(record{
		Entry:  Entry{Kind: Applied, Files: []string{path}, Export: export, Saved: true},
		before: map[string]*files.Content{path: {Kind: files.Services, Data: data}},
	}, time.Now())
}

func TestChurnIsBoundedAndPushesOutNoEdit(t *testing.T) {
	n := newNode(t)
	n.put("web.toml", false, 100)
	for i := range 50 {
		if i == 25 {
			n.restart()
		}
		n.put("export.json", true, 1<<20)
		n.Add(Health, strings.Repeat("x", 100<<10), services.Difference{})
		check(t, n.save())
	}

	size := 0
	names, _ := os.ReadDir(n.path(""))
	for _, name := range names {
		info, _ := name.Info()
		size += int(info.Size())
	}
	if entries := n.entries(); size > 2*contentRoom || len(entries) > 60 {
		t.Errorf("the history takes %d bytes, in %d entries", size, len(entries))
	}
	for id, kept := range map[int]bool{1: true, 2: false, 100: true} {
		if _, err := Earlier(n.stateDir, id); (err == nil) != kept {
			t.Errorf("change %d: %v", id, err)
		}
	}
}

func TestWhatWaitsForTheDiskIsBoundedAndPushesOutNoEdit(t *testing.T) {
	n := newNode(t)
	repair := n.breakDisk()
	n.put("web.toml", false, 100)
	for range 20 {
		n.put("export.json", true, 1<<20)
	}
	held := func() (entries, bytes int) {
		n.mu.Lock()
		defer n.mu.Unlock()
		for _, r := range n.unsaved {
			bytes += r.memory()
		}
		return len(n.unsaved), bytes
	}
	if _, bytes := held(); bytes > contentRoom+100 {
		t.Errorf("%d bytes wait", bytes)
	}
	for range 2 * unsavedRoom {
		n.Add(Health, "", services.Difference{})
	}
	if entries, _ := held(); entries > unsavedRoom+pruneEvery {
		t.Errorf("%d entries wait", entries)
	}
	repair()
	if versions, err := Earlier(n.stateDir, n.entries()[0].ID); err != nil || versions[0].Path != "web.toml" {
		t.Errorf("the edit is lost: %v", err)
	}
}

func TestDamageCostsOnlyWhatItHits(t *testing.T) {
	n := newNode(t)
	n.put("web.toml", false, 100)
	n.Add(Health, "cut short", services.Difference{})
	check(t, n.save())
	for _, name := range []string{journalName, contentName(1)} {
		info, _ := os.Stat(n.path(name))
		check(t, os.Truncate(n.path(name), info.Size()-5))
	}
	n.Add(Health, "whole", services.Difference{})
	if entries := n.entries(); len(entries) != 2 || entries[1].ID != 3 {
		t.Errorf("%+v", entries)
	}
	if _, err := Earlier(n.stateDir, 1); err == nil || !strings.Contains(err.Error(), "damaged") {
		t.Errorf("damaged content gave %v", err)
	}
}

func TestALaterLineOfAnOlderReleaseAddsToItsEntry(t *testing.T) {
	n := newNode(t)
	check(t, os.MkdirAll(n.path(""), 0o700))
	check(t, os.WriteFile(n.path(journalName), []byte(`
{"id":1,"kind":"applied","changes":[{"key":"a"}],"saved":true}
{"id":2,"kind":"health"}
{"id":1,"kind":"applied","changes":[{"key":"b"}],"saved":true}`), 0o600))
	n.Add(Health, "", services.Difference{})
	if entries := n.entries(); len(entries) != 3 || len(entries[0].Changes) != 2 || entries[2].ID != 3 {
		t.Errorf("%+v", entries)
	}
}
