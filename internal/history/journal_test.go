package history

import (
	"crypto/rand"
	"os"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/source/files"
	"stillproxy/internal/source/store"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestChurnIsBoundedAndPushesOutOnlyItself(t *testing.T) {
	dir := t.TempDir()
	open := func() *journal {
		return &journal{stateDir: dir, text: budget{limit: 16 << 10}, content: budget{limit: 256 << 10}}
	}
	j := open()
	save := func(path string, export bool) int {
		e := Entry{Time: time.Now(), Kind: Applied, Files: []string{path}, Export: export, Saved: true}
		check(t, j.write(&e, []store.Version{{Path: path, Kind: files.Services, Data: []byte(rand.Text())}}))
		return e.ID
	}
	var edits []int
	for i := range 150 {
		if i < 10 {
			edits = append(edits, save("web.toml", false))
		} else if i == 70 {
			j = open() // a restart
		}
		save("export.json", true)
		save("generated.toml", false)
		check(t, j.write(&Entry{Kind: Health, Message: strings.Repeat("x", 200)}, nil))
	}

	var size int64
	names, _ := os.ReadDir(j.path(""))
	for _, name := range names {
		info, _ := name.Info()
		size += max(info.Size(), blockSize)
	}
	if size > j.text.limit+j.content.limit {
		t.Errorf("the history takes %d bytes", size)
	}
	for _, id := range append(edits, 458, 459) {
		if _, versions, err := Earlier(dir, id); err != nil || len(versions) != 1 {
			t.Errorf("change %d: %v", id, err)
		}
	}
	if _, _, err := Earlier(dir, 2); err == nil {
		t.Error("the first export is still there")
	}
}

func TestDamageCostsOnlyWhatItHits(t *testing.T) {
	dir := t.TempDir()
	r := NewRecorder(dir, nil)
	check(t, r.write(&Entry{Kind: Applied, Saved: true}, []store.Version{{Path: "web.toml", Data: []byte(rand.Text())}}))
	check(t, r.Add(Health, time.Now(), "cut short"))
	for _, name := range []string{journalName, contentName(1)} {
		info, _ := os.Stat(r.path(name))
		check(t, os.Truncate(r.path(name), info.Size()-5))
	}
	check(t, r.Add(Health, time.Now(), "whole"))
	if entries, err := Read(dir); err != nil || len(entries) != 2 || entries[1].ID != 3 {
		t.Errorf("%+v, %v", entries, err)
	}
	if _, _, err := Earlier(dir, 1); err == nil || !strings.Contains(err.Error(), "damaged") {
		t.Errorf("damaged content gave %v", err)
	}
}
