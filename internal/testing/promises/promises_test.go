// Package promises fails when a name that a release had is gone or has changed.
//
// Each test makes lines that describe the product, and requires every line of
// its list in testdata to be among them, so additions pass. The lists were made
// from the release itself: docs/architecture.md says how.
package promises

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

var release = flag.String("release", "", "write the lists from the source tree in this `DIRECTORY`, whose binary STILLPROXY_TEST_BINARY names")

func TestMain(m *testing.M) { labtest.Main(m) }

func renewing() bool { return *release != "" }

// tree returns the source tree to describe.
func tree() string {
	if renewing() {
		return *release
	}
	return labtest.Root()
}

type lines map[string]bool

func (l lines) add(format string, args ...any) { l[fmt.Sprintf(format, args...)] = true }

func (l lines) has(line string) bool { return l[line] }

func promised(t *testing.T, list string) []string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", list))
	labtest.Check(t, err)
	return strings.Split(strings.TrimSpace(strings.ReplaceAll(string(text), "\r", "")), "\n")
}

// keeps returns an error that has each line of a list for which holds is false.
// When the lists are renewed, it writes found instead.
func keeps(t *testing.T, list string, found lines, holds func(line string) bool) error {
	t.Helper()
	if renewing() {
		return os.WriteFile(filepath.Join("testdata", list), []byte(strings.Join(slices.Sorted(maps.Keys(found)), "\n")+"\n"), 0o644)
	}
	if gone := slices.DeleteFunc(promised(t, list), holds); len(gone) > 0 {
		return fmt.Errorf("promised in testdata/%s, but gone or changed:\n\t%s", list, strings.Join(gone, "\n\t"))
	}
	return nil
}
