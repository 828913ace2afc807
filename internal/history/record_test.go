package history

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source"
	"stillproxy/internal/source/store"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// node is a history of real files, which are read by source.Load.
type node struct {
	*History
	t       *testing.T
	dir     string
	current *source.Result
	failing atomic.Bool // the writer has a condition
}

func newNode(t *testing.T, namesAndTexts ...string) *node {
	n := &node{t: t, dir: t.TempDir()}
	check(t, os.Mkdir(filepath.Join(n.dir, "services.d"), 0o755))
	n.write(namesAndTexts...)
	n.restart()
	t.Cleanup(func() { n.writer.Close() })
	return n
}

// restart loses what could not be saved.
func (n *node) restart() {
	if n.History != nil {
		n.writer.Close()
	}
	writer := store.NewWriter("state_dir", func(all ...conditions.Condition) { n.failing.Store(len(all) > 0) })
	n.History = New(filepath.Join(n.dir, "state"), writer, n.current, func() *source.Result { return n.current })
}

// write changes files behind the history's back. An empty text deletes one.
func (n *node) write(namesAndTexts ...string) {
	for i := 0; i < len(namesAndTexts); i += 2 {
		path := filepath.Join(n.dir, "services.d", namesAndTexts[i])
		if text := namesAndTexts[i+1]; text == "" {
			check(n.t, os.Remove(path))
		} else {
			check(n.t, os.WriteFile(path, []byte(text), 0o600))
		}
	}
	n.current = source.Load(n.t.Context(), source.Options{ConfigPath: filepath.Join(n.dir, "stillproxy.toml")})
}

func (n *node) edit(namesAndTexts ...string) {
	n.write(namesAndTexts...)
	n.Record(false)
}

// breakDisk lets the history be read but not written, also by root.
func (n *node) breakDisk() (repair func()) {
	check(n.t, n.save())
	blocker := n.path(contentName(n.lastID + 1))
	check(n.t, os.MkdirAll(filepath.Join(blocker, "in the way"), 0o700))
	return func() { check(n.t, os.RemoveAll(blocker)) }
}

func (n *node) entries() []Entry {
	saveErr := n.save()
	entries, err := Read(n.stateDir, nil)
	check(n.t, errors.Join(saveErr, err))
	return entries
}

func service(name string, address, port int) string {
	return fmt.Sprintf("[services.%s]\ncluster_ip = '10.0.%d.%d'\nports = [%d]\nendpoints = []\n", name, address/200, 1+address%200, port)
}

func TestALargeChangeIsCutShortButUndoneWhole(t *testing.T) {
	const count = 2 * maxFiles
	all := func(port int) (list []string) {
		for file := range count {
			var text string
			for i := 30 * file; i < 30*(file+1); i++ {
				text += service(fmt.Sprint("s", i), i, port)
			}
			list = append(list, fmt.Sprint(file, ".toml"), text)
		}
		return list
	}
	n := newNode(t, all(80)...)
	before := n.current
	n.edit(all(81)...)
	e := n.entries()[0]
	if len(e.Files) != maxFiles || e.MoreFiles != count-maxFiles || len(e.Changes) != maxChanges || e.MoreChanges < 30*count-maxChanges {
		t.Errorf("%d files and %d more, %d changes and %d more", len(e.Files), e.MoreFiles, len(e.Changes), e.MoreChanges)
	}
	undo, err := n.Undo(0, 0)
	check(t, err)
	check(t, undo.Check(n.current, before))
	var shown strings.Builder
	check(t, Show(&shown, undo.Versions))
	if strings.Count(shown.String(), "# ==> ") != count || strings.Count(shown.String(), "ports = [80]") != 30*count {
		t.Errorf("the earlier content is:\n%s", &shown)
	}
}

func TestASaveAndItsDelayedRemovalAreOneChange(t *testing.T) {
	n := newNode(t, "a.toml", service("x", 1, 80)+service("y", 2, 80))
	n.write("a.toml", service("x", 1, 81)+service("y", 2, 80))
	n.current.Removing = true
	n.Record(false)
	n.edit("a.toml", service("x", 1, 81))
	if entries := n.entries(); len(entries) != 1 || !strings.Contains(fmt.Sprint(entries[0].Changes), "81 removed") {
		t.Errorf("%+v", entries)
	}
}

func TestAnEditAndAnExportThatComeTogetherAreTwoChanges(t *testing.T) {
	export := func(port int) string {
		return fmt.Sprintf(`{"kind":"List","apiVersion":"v1","items":[{"kind":"Service","apiVersion":"v1",
"metadata":{"name":"k","namespace":"default"},"spec":{"clusterIP":"10.0.9.1","ports":[{"port":%d}]}}]}`, port)
	}
	n := newNode(t, "a.toml", service("x", 1, 80), "b.json", export(80))
	n.edit("a.toml", service("x", 1, 81), "b.json", export(81))
	entries := n.entries()
	if len(entries) != 2 || entries[0].Export || !entries[1].Export || entries[1].Changes[0].Service != "default/k" {
		t.Errorf("%+v", entries)
	}
	n.undoes(0, "a.toml@1")
}
