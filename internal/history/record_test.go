package history

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/source"
)

func TestALargeChangeIsCutShortButUndoneWhole(t *testing.T) {
	const count = 2 * maxFiles
	dir := t.TempDir()
	check(t, os.Mkdir(filepath.Join(dir, "services.d"), 0o755))
	load := func(port int) *source.Result {
		for file := range count {
			var text strings.Builder
			for i := range 30 {
				fmt.Fprintf(&text, "[services.s%d-%d]\ncluster_ip = '10.0.%d.%d'\nports = [%d]\nendpoints = []\n", file, i, file, i+1, port)
			}
			check(t, os.WriteFile(filepath.Join(dir, "services.d", fmt.Sprint(file, ".toml")), []byte(text.String()), 0o600))
		}
		return source.Load(t.Context(), source.Options{ConfigPath: filepath.Join(dir, "stillproxy.toml")})
	}
	check(t, NewRecorder(dir, load(80)).Follow(load(81), time.Now()))
	e, versions, err := Earlier(dir, 0)
	check(t, err)
	if len(e.Files) != maxFiles || e.MoreFiles != count-maxFiles || len(e.Changes) != maxChanges || e.MoreChanges < 30*count-maxChanges {
		t.Errorf("%d files and %d more, %d changes and %d more", len(e.Files), e.MoreFiles, len(e.Changes), e.MoreChanges)
	}
	var shown strings.Builder
	if check(t, Show(&shown, versions)); strings.Count(shown.String(), "# ==> ") != count || strings.Count(shown.String(), "ports = [80]") != 30*count {
		t.Errorf("the earlier content is:\n%s", &shown)
	}
}
