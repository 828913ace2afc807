package cli

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source"
)

// This package imports all others, so every code is defined here.
func TestTheManualListsEveryCodeUnderItsEffect(t *testing.T) {
	page, err := os.ReadFile("../../docs/operating.md")
	if err != nil {
		t.Fatal(err)
	}
	documented := map[conditions.Code]string{}
	for _, table := range regexp.MustCompile("(?m)^\\| (problem|warning|`reason`) \\|.*\n((\\|.*\n)+)").FindAllStringSubmatch(string(page), -1) {
		for row := range strings.Lines(table[2]) {
			for _, code := range regexp.MustCompile("`(.*?)`").FindAllStringSubmatch(strings.Split(row, "|")[1], -1) {
				documented[conditions.Code(code[1])] = table[1]
			}
		}
	}
	for _, code := range conditions.Codes() {
		want := "problem"
		switch code.Effect() {
		case conditions.Note:
			want = "warning"
		case conditions.Unavailable:
			want = "`reason`"
		}
		if documented[code] != want {
			t.Errorf("docs/operating.md does not list %s in the table headed %s", code, want)
		}
		delete(documented, code)
	}
	for code := range documented {
		t.Errorf("docs/operating.md lists %s, which is no code", code)
	}
}

func TestWhatEveryReaderFindsHasACode(t *testing.T) {
	for name, text := range map[string]string{
		"syntax.toml":     "[services",
		"value.toml":      "[services.web]\ncluster_ip = 1\n",
		"empty.toml":      "",
		"syntax.json":     `{"kind": "List", "items": [`,
		"kindless.json":   `{"metadata": {"name": "web"}}`,
		"syntax.yaml":     "kind: Service\n\tmetadata: [",
		"unservable.yaml": "{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: x, ports: [{port: 80}]}}",
		"damaged.db":      strings.Repeat("\x00\x01", 4096),
		"damaged.zip":     "PK\x03\x04",
		"missing.toml":    "",
	} {
		path := filepath.Join(t.TempDir(), name)
		if name != "missing.toml" {
			if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		found := source.Load(t.Context(), source.Options{NoSettings: true, Sources: []string{path}}).Conditions
		if len(found) == 0 {
			t.Errorf("%s: nothing is found", name)
		}
		for _, c := range found {
			if !slices.Contains(conditions.Codes(), c.Code) {
				t.Errorf("%s: the code of %q is %q", name, c, c.Code)
			}
		}
	}
}
