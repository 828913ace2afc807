package store

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
)

func save(d *Dir, failure error, texts ...string) (repaired bool, err error) {
	return d.Save(func(b *Batch) (index Index, err error) {
		for _, text := range texts {
			sum, err := b.Put([]byte(text))
			if err != nil {
				return index, err
			}
			index.Files = append(index.Files, File{Path: "/" + text, Kind: "services", Content: sum})
		}
		return index, failure
	})
}

func mustSave(t *testing.T, d *Dir, texts ...string) {
	t.Helper()
	if _, err := save(d, nil, texts...); err != nil {
		t.Fatal(err)
	}
}

// holds wants exactly these texts, and no other content.
func holds(t *testing.T, path string, want ...string) {
	t.Helper()
	d := At(path)
	index, err := d.Index()
	var got []string
	for _, f := range index.Files {
		data, readErr := d.Content(f.Content)
		got, err = append(got, string(data)), errors.Join(err, readErr)
	}
	entries, _ := os.ReadDir(filepath.Join(path, contentDir))
	if err != nil || !slices.Equal(got, want) || len(entries) != len(want) {
		t.Fatalf("it holds %q in %d files (%v), want %q", got, len(entries), err, want)
	}
}

func contentPath(d *Dir, text string) string {
	return filepath.Join(d.path, contentDir, string(SumOf([]byte(text))))
}

func TestSaveWritesOnlyWhatChanged(t *testing.T) {
	d := At(filepath.Join(t.TempDir(), "var", "state"))
	holds(t, d.path)
	mustSave(t, d, "a", "b")
	before, _ := os.Stat(contentPath(d, "a"))
	if err := os.WriteFile(filepath.Join(d.path, contentDir, temporaryPrefix+"of-a-killed-writer"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	mustSave(t, At(d.path), "a", "c")
	holds(t, d.path, "a", "c")
	if after, _ := os.Stat(contentPath(d, "a")); !os.SameFile(before, after) {
		t.Error("unchanged content was written again")
	}
}

func TestOnlyTheOwnerHasAccess(t *testing.T) {
	d := At(filepath.Join(t.TempDir(), "state"))
	mustSave(t, d, "a")
	err := errors.Join(SaveHealth(d.path, []byte("{}")), filepath.Walk(d.path, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %s", path, info.Mode())
		}
		return err
	}))
	if err != nil {
		t.Fatal(err)
	}
}

func TestFailedSaveLeavesTheEarlierState(t *testing.T) {
	d := At(t.TempDir())
	mustSave(t, d, "a")
	if _, err := save(d, syscall.ENOSPC, "b", "c"); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("got %v", err)
	}
	holds(t, d.path, "a")
}

func TestDamageIsFoundAndRepaired(t *testing.T) {
	d := At(t.TempDir())
	mustSave(t, d, "a")
	if err := os.WriteFile(contentPath(d, "a"), []byte("b"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, sum := range []Sum{SumOf([]byte("a")), "../index.json"} {
		if data, err := d.Content(sum); err == nil {
			t.Errorf("%s gave %q", sum, data)
		}
	}
	if repaired, err := save(At(d.path), nil, "a"); !repaired || err != nil {
		t.Errorf("repaired %v, %v", repaired, err)
	}
	holds(t, d.path, "a")

	if err := os.RemoveAll(d.path); err != nil {
		t.Fatal(err)
	}
	mustSave(t, d, "a")
	holds(t, d.path, "a")
}

func TestHealthRoundTrip(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	if data, err := LoadHealth(dir); data != nil || err != nil {
		t.Errorf("before any save: %q, %v", data, err)
	}
	if err := SaveHealth(dir, []byte("verdicts")); err != nil {
		t.Fatal(err)
	}
	mustSave(t, At(dir), "a")
	if data, err := LoadHealth(dir); string(data) != "verdicts" || err != nil {
		t.Errorf("got %q, %v", data, err)
	}
}
