package store

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
)

// save stores a service file for each text, which is a comment in it.
func save(d *Dir, texts ...string) error {
	defaults := files.ParseSettings("/settings", nil, nil)
	l := files.Layout{Entries: []files.Entry{{Path: "/settings", Reading: &files.Reading{State: files.Missing}}}}
	for _, text := range texts {
		l.Entries = append(l.Entries, files.Entry{Path: "/" + text, Reading: &files.Reading{Content: files.ParseServices("/"+text, []byte("#"+text))}})
	}
	decision := merge.Decide(merge.New(merge.Options{Defaults: defaults}, defaults, nil), merge.Input{View: files.View{Current: l, Next: l}})
	return d.Save(decision.Outcome, &Rollback{}, Run{})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func texts(t *testing.T, m *Memory) (all []string) {
	t.Helper()
	for _, f := range m.Files {
		data, err := m.read(f.Content)
		must(t, err)
		all = append(all, string(data[1:]))
	}
	return all
}

// holds wants exactly these texts, and no other content.
func holds(t *testing.T, d *Dir, want ...string) {
	t.Helper()
	if got, count := texts(t, Recall(d.Path)), len(d.listContent()); !slices.Equal(got, want) || count != len(want) {
		t.Fatalf("it holds %q in %d files, want %q", got, count, want)
	}
}

func contentPath(d *Dir, text string) string {
	return filepath.Join(d.Path, contentDir, files.Sum([]byte("#"+text)))
}

func TestSaveWritesOnlyWhatChanged(t *testing.T) {
	d := &Dir{Path: filepath.Join(t.TempDir(), "var", "state")}
	holds(t, d)
	must(t, save(d, "a", "b"))
	before, _ := os.Stat(contentPath(d, "a"))
	must(t, os.WriteFile(filepath.Join(d.Path, contentDir, ".new-of-a-killed-writer"), nil, 0o600))
	must(t, save(&Dir{Path: d.Path}, "a", "c"))
	holds(t, d, "a", "c")
	if after, _ := os.Stat(contentPath(d, "a")); !os.SameFile(before, after) {
		t.Error("unchanged content was written again")
	}
}

func TestOnlyTheOwnerHasAccess(t *testing.T) {
	d := &Dir{Path: filepath.Join(t.TempDir(), "state")}
	must(t, save(d, "a"))
	must(t, filepath.Walk(d.Path, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %s", path, info.Mode())
		}
		return err
	}))
}

func TestFailedSaveLeavesTheEarlierState(t *testing.T) {
	d := &Dir{Path: t.TempDir()}
	must(t, save(d, "a"))
	must(t, os.Mkdir(contentPath(d, "c"), 0o700))
	if save(d, "b", "c") == nil {
		t.Fatal("a file was written over a directory")
	}
	holds(t, d, "a")
}

func TestDamageIsFoundAndRepaired(t *testing.T) {
	d := &Dir{Path: t.TempDir()}
	must(t, save(d, "a"))
	must(t, os.WriteFile(contentPath(d, "a"), []byte("b"), 0o600))
	for _, sum := range []string{files.Sum([]byte("#a")), "../index.json"} {
		if data, err := readContent(d.Path, sum); err == nil {
			t.Errorf("%s gave %q", sum, data)
		}
	}
	d = &Dir{Path: d.Path}
	if must(t, save(d, "a")); !d.Repaired {
		t.Error("the repair is not told")
	}
	holds(t, d, "a")

	must(t, os.RemoveAll(d.Path))
	must(t, save(d, "a"))
	holds(t, d, "a")
}

func TestPreloadOutlastsTheNextSave(t *testing.T) {
	d := &Dir{Path: t.TempDir()}
	must(t, save(d, "old"))
	m := Preload(d.Path)
	must(t, save(d, "new"))
	if got := texts(t, m); !slices.Equal(got, []string{"old"}) {
		t.Errorf("got %q", got)
	}
}
