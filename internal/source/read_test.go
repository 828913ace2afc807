package source

import (
	"os"
	"path/filepath"
	"testing"

	"stillproxy/internal/testing/fixtures"
)

func TestRangeThatLeavesOutMostOfAnExportIsAProblem(t *testing.T) {
	config := filepath.Join(t.TempDir(), "stillproxy.toml")
	for cidr, problems := range map[string]int{"172.22.0.0/16": 1, "172.21.0.0/17": 0} {
		if err := os.WriteFile(config, []byte("service_cidr = '"+cidr+"'"), 0o644); err != nil {
			t.Fatal(err)
		}
		o := Options{ConfigPath: config, Sources: []string{fixtures.Path("shop/snapshot.db")}}
		if r := Load(t.Context(), o); len(r.allProblems()) != problems || len(r.allWarnings()) == 0 {
			t.Errorf("%s: problems %v, and %d warnings", cidr, r.allProblems(), len(r.allWarnings()))
		}
		o.NoSettings = true
		if r := Load(t.Context(), o); len(r.allProblems())+len(r.allWarnings()) > 0 {
			t.Errorf("%s counts without settings: %v %v", cidr, r.allProblems(), r.allWarnings())
		}
	}
}

func TestNoFilesAtAllLeaveTheKernelAlone(t *testing.T) {
	config := filepath.Join(t.TempDir(), "stillproxy.toml")
	if r := Load(t.Context(), Options{ConfigPath: config}); !r.Nothing || len(r.allProblems()) > 0 {
		t.Errorf("with no files: Nothing is %v, problems %v", r.Nothing, r.allProblems())
	}
	if err := os.WriteFile(config, []byte("# meant to be empty\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	if Load(t.Context(), Options{ConfigPath: config}).Nothing {
		t.Error("a settings file of only comments is no source")
	}
}
