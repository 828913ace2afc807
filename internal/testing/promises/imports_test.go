package promises

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// folders go from the top down. Each imports only those after it. A subfolder counts as its folder.
var folders = strings.Fields(`
	cli daemon inspect control announce dns resolve fleet dataplane render route health traffic history
	source plan config netfilter services tomlvalue conditions screen nudge version`)

// placeOf returns the place of a package's folder, or -1.
func placeOf(path string) int {
	path = strings.TrimPrefix(strings.TrimPrefix(path, "stillproxy/"), "internal/")
	folder, _, _ := strings.Cut(path, "/")
	return slices.Index(folders, folder)
}

func TestImportsPointOneWay(t *testing.T) {
	list := exec.Command("go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, ".")
	list.Dir = labtest.Root()
	out, err := list.Output()
	labtest.Check(t, err)
	for line := range strings.Lines(string(out)) {
		words := strings.Fields(line)
		path, imports := words[0], words[1:]
		if !strings.HasPrefix(path, "stillproxy/") {
			continue
		}
		if placeOf(path) < 0 {
			t.Errorf("the folder of %s has no place in the order", path)
		}
		for _, imported := range imports {
			if strings.HasPrefix(imported, "stillproxy/") && placeOf(imported) < placeOf(path) {
				t.Errorf("%s imports %s, which is above it", path, imported)
			}
		}
	}
}
