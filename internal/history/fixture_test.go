package history

import (
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/config"
	"stillproxy/internal/source"
	"stillproxy/internal/source/store"
)

const lastRelease = "../source/testdata/state-e2cb9a1"

func TestTheLastReleasesHistoryPrintsAsItDid(t *testing.T) {
	entries, err := Read(lastRelease+"/state", nil)
	check(t, err)
	now, _ := json.Marshal(entries)
	then, err := os.ReadFile(lastRelease + "/history.json")
	check(t, err)
	var got, want any
	check(t, json.Unmarshal(now, &got))
	check(t, json.Unmarshal(then, &want))
	if len(entries) != 9 || !reflect.DeepEqual(got, want) {
		t.Errorf("got %s", now)
	}
}

func TestEachOfTheLastReleasesChangesIsShownAndRolledBack(t *testing.T) {
	for id, want := range map[int]struct{ shown, undone string }{
		0: {"8080", "default/web: target_port 8008 → 8080"},
		3: {"172.20.10.66", "default/web: endpoints 172.20.10.130 → 172.20.10.66"},
		4: {"172.21.200.3", "default/old: added (address 172.21.200.3; ports 80/tcp; endpoints 172.20.10.67)"},
		5: {"service_cidr", "setting: masquerade_all true → false"},
		6: {`[services."shop/admin"]`, "shop/admin: added (address 172.21.1.8, 192.0.2.11; ports 443/tcp; endpoints 172.20.10.131)"},
		8: {"8080", "default/web: target_port 8008 → 8080"},
	} {
		dir := t.TempDir()
		check(t, os.CopyFS(dir, os.DirFS(lastRelease)))
		// The watcher has no state directory, as the paths in that are those of a real host.
		settings := filepath.Join(dir, "etc/stillproxy.toml")
		watcher, _ := source.Watch(t.Context(), source.Options{ConfigPath: settings, Flags: config.Flags{"state_dir": t.TempDir(), "run_dir": t.TempDir()}})
		writer := store.NewWriter("state_dir", nil)
		undo, err := New(filepath.Join(dir, "state"), writer, watcher.Latest(), watcher.Latest).Undo(id, 0)
		check(t, err)
		var shown strings.Builder
		check(t, Show(&shown, undo.Versions))
		if !strings.Contains(shown.String(), want.shown) {
			t.Errorf("change %d shows:\n%s", id, &shown)
		}
		for i, v := range undo.Versions {
			undo.Versions[i].Path = strings.Replace(v.Path, "/etc/stillproxy", dir+"/etc", 1)
		}
		before := watcher.Latest()
		after, err := watcher.Rollback(t.Context(), undo.Versions, undo.Check)
		check(t, err)
		if got := Compare(before, after); !slices.Contains(got, want.undone) {
			t.Errorf("the rollback of change %d gives %q", id, got)
		}
		watcher.Close()
	}
}
