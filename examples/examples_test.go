package examples

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stillproxy/internal/config"
	"stillproxy/internal/source"
)

func TestEveryExampleWorksAsItIs(t *testing.T) {
	paths, _ := filepath.Glob("*/stillproxy.toml")
	if len(paths) < 3 {
		t.Fatalf("found only %v", paths)
	}
	for _, path := range paths {
		result := source.Load(t.Context(), source.Options{ConfigPath: path, ConfigRequired: true})
		if count := len(result.Catalog.Services()); count == 0 || len(result.Conditions) > 0 {
			t.Errorf("%s: %d services, conditions %v", path, count, result.Conditions)
		}
	}
}

// The message for an unknown key lists the known ones, so a new key cannot be
// forgotten here.
func TestTheTourAndTheReferenceShowEveryKey(t *testing.T) {
	tour := read(t, "tour/stillproxy.toml") + read(t, "tour/services.d/shop.toml") + read(t, "tour/services.d/legacy.toml")
	reference := read(t, "../docs/configuration.md") + read(t, "../docs/floating.md")
	for _, table := range []string{"", "announce.", "dns.", "cluster.", "services.a.", "services.a.ports.", "services.a.endpoints.", "services.a.health_check."} {
		var known string
		_, _, problems := config.Parse("a.toml", []byte(table+"zzzzzzzzzz = 1"), nil)
		for _, p := range problems {
			_, list, _ := strings.Cut(p.Message, "use one of ")
			known += list
		}
		if known == "" {
			t.Fatalf("no keys of %q in %v", table, problems)
		}
		for key := range strings.SplitSeq(known, ", ") {
			if !strings.Contains(tour, key+" = ") && !strings.Contains(tour, "["+key) {
				t.Errorf("the tour lacks %s%s", table, key)
			}
			if !strings.Contains(reference, "`"+key+"`") && !strings.Contains(reference, "`["+key) {
				t.Errorf("the reference lacks %s%s", table, key)
			}
		}
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}
