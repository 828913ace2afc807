package route

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// The lab has no card with SR-IOV functions, so this looks for the calls that ask for them.
func TestNothingAsksForSRIOVFunctions(t *testing.T) {
	asks := regexp.MustCompile(`(netlink|[hH]andle)\.Link(List|ByName|ByIndex|ByAlias|Subscribe)|RTEXT_FILTER_VF`)
	labtest.Check(t, fs.WalkDir(os.DirFS(labtest.Root()), ".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") || strings.HasPrefix(path, "internal/testing/") {
			return err
		}
		text, err := os.ReadFile(labtest.Root(path))
		if call := asks.Find(text); call != nil {
			t.Errorf("%s uses %s: use route.ReadLinks", path, call)
		}
		return err
	}))
}

func TestConntrackTableGrowsWithTheCoresUpToACap(t *testing.T) {
	for cores, want := range map[int]int{1: 131072, 8: 262144, 32: 1048576, 384: 1048576} {
		if got := conntrackEntries(cores); got != want {
			t.Errorf("%d cores: got %d entries, want %d", cores, got, want)
		}
	}
}
