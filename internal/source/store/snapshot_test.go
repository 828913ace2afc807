package store

import "testing"

func TestASnapshotOutlastsTheNextSave(t *testing.T) {
	path := t.TempDir()
	save := func(text string) {
		if _, err := At(path).Save(func(b *Batch) (Index, error) {
			sum, err := b.Put([]byte(text))
			return Index{Files: []File{{Content: sum}}}, err
		}); err != nil {
			t.Fatal(err)
		}
	}
	save("old")
	reader := At(path)
	index, _ := reader.Snapshot()
	save("new")
	if data, err := reader.Content(index.Files[0].Content); string(data) != "old" {
		t.Errorf("got %q, %v", data, err)
	}
}
