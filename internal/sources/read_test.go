package sources

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"stillproxy/internal/fixtures"
)

func TestLargeExportIsDecodedAgainOnlyWhenItsBytesChange(t *testing.T) {
	text, err := os.ReadFile(fixtures.Path("shop/kubectl.json"))
	if err != nil {
		t.Fatal(err)
	}
	text = append(text, bytes.Repeat([]byte(" "), quickSize)...)
	path := filepath.Join(t.TempDir(), "export.json")
	save := func(text []byte, previous *content) *content {
		if err := os.WriteFile(path, text, 0o644); err != nil {
			t.Fatal(err)
		}
		a := read(t.Context(), job{path: path, from: path, previous: previous, patient: true}, &Options{})
		if a.content == nil || len(a.content.problems) > 0 {
			t.Fatalf("the export was not read: %+v", a)
		}
		return a.content
	}
	first := save(text, nil)
	if save(text, first) != first {
		t.Error("the same bytes were decoded again")
	}
	if save(bytes.ReplaceAll(text, []byte("172.20.10.130"), []byte("172.20.10.139")), first) == first {
		t.Error("a change of the same size went unnoticed")
	}
}
