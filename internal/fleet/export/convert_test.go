package export_test

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/fleet/export"
	"stillproxy/internal/source"
	"stillproxy/internal/testing/fixtures"
	"stillproxy/services"
	"stillproxy/services/published"
	"stillproxy/services/tomlfile"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func dump(revision int, keysAndValues ...string) string {
	var kvs []string
	for i := 0; i < len(keysAndValues); i += 2 {
		encode := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
		kvs = append(kvs, fmt.Sprintf(`{"key":%q,"mod_revision":1,"value":%q}`, encode(keysAndValues[i]), encode(keysAndValues[i+1])))
	}
	return fmt.Sprintf(`{"header":{"revision":%d},"kvs":[%s]}`, revision, strings.Join(kvs, ","))
}

func service(name, address string) string {
	return fmt.Sprintf("[services.%s]\ncluster_ip = %q\nports = [80]\n", name, address)
}

// convert returns what a node reads of an export.
func convert(t *testing.T, path, content string, o export.Options) (published.File, *services.Document) {
	t.Helper()
	if content != "" {
		check(t, os.WriteFile(path, []byte(content), 0o600))
	}
	text, _, err := export.Convert(t.Context(), []string{path}, o)
	check(t, err)
	file, err := published.Open(text)
	check(t, err)
	document, problems := tomlfile.Parse("services.toml", text)
	if len(problems) > 0 {
		t.Fatalf("%v in\n%s", problems, text)
	}
	return file, document
}

func TestANodeReadsTheSameAsFromTheExport(t *testing.T) {
	for _, name := range []string{"shop/snapshot.db", "shop/kubectl.json", "etcd2/kubernetes-1.1.json"} {
		file, _ := convert(t, fixtures.Path(name), "", export.Options{})
		path := filepath.Join(t.TempDir(), "services.toml")
		check(t, os.WriteFile(path, file.Text, 0o600))
		load := func(path string) (string, services.Cluster) {
			catalog := source.Load(t.Context(), source.Options{Sources: []string{path}, NoSettings: true}).Catalog
			cluster := catalog.Cluster()
			cluster.SourceRevision = 0
			return catalog.Revision(), cluster
		}
		revision, cluster := load(path)
		if wantRevision, want := load(fixtures.Path(name)); revision != wantRevision || !reflect.DeepEqual(cluster, want) {
			t.Errorf("%s: got %s %+v, want %s %+v", name, revision, cluster, wantRevision, want)
		}
	}
}

func TestTheFileIsAsOldAsItsExport(t *testing.T) {
	path, then := filepath.Join(t.TempDir(), "export.json"), time.Unix(1_700_000_000, 0)
	check(t, os.WriteFile(path, []byte(dump(7, "/a.toml", service("a", "10.0.0.1"))+dump(9)), 0o600))
	check(t, os.Chtimes(path, then, then))
	if file, _ := convert(t, path, "", export.Options{}); file.Revision != 7 || !file.Checked.Equal(then) {
		t.Errorf("revision %d, checked %v", file.Revision, file.Checked)
	}
}

func TestAnInvalidValueKeepsItsLastGoodDefinition(t *testing.T) {
	dir := t.TempDir()
	path, o := filepath.Join(dir, "export.json"), export.Options{LastGood: filepath.Join(dir, "last-good.json")}
	check(t, os.WriteFile(o.LastGood, []byte("damaged"), 0o600))
	convert(t, path, dump(1, "/a.toml", service("a", "10.0.0.1")+service("b", "10.0.0.2")), o)
	for range 2 {
		_, document := convert(t, path, dump(2, "/a.toml", "[services.a\n", "/c.toml", service("c", "10.0.0.3")), o)
		if len(document.Services) != 3 {
			t.Errorf("%d services are left", len(document.Services))
		}
	}
	if _, document := convert(t, path, dump(3, "/c.toml", service("c", "10.0.0.3")), o); len(document.Services) != 1 {
		t.Errorf("after the deletion, %d services are left", len(document.Services))
	}
}

func TestAnInvalidOrContestedServiceKeepsItsName(t *testing.T) {
	_, document := convert(t, filepath.Join(t.TempDir(), "export.json"), dump(1,
		"/a.toml", service("same", "10.0.0.1")+service("twice", "10.0.0.2"),
		"/b\"\n.toml", service("twice", "10.0.0.3"),
		"/c.toml", service("same", "10.0.0.1"),
		"/registry/services/specs/default/bad", `{"kind":"Service","spec":{"clusterIP":"10.0.0.400","ports":[{"port":80}]}}`), export.Options{})
	if got := fmt.Sprint(document.Warnings); len(document.Services) != 1 || len(document.Warnings) != 2 ||
		!strings.Contains(got, "default/bad: it was invalid when it was published") || !strings.Contains(got, "also defined at") {
		t.Errorf("%d services, warnings %s", len(document.Services), got)
	}
}

func TestNoPartOfAFileIsWhole(t *testing.T) {
	file, _ := convert(t, filepath.Join(t.TempDir(), "export.json"), dump(1, "/a.toml", service("a", "10.0.0.1")+service("b", "10.0.0.2")), export.Options{})
	for size := range len(file.Text) - 1 {
		if _, err := published.Open(file.Text[:size]); err == nil {
			t.Errorf("accepted:\n%s", file.Text[:size])
		}
	}
	_, err := published.Open([]byte("\uFEFF" + strings.ReplaceAll(string(file.Text), "\n", "\r\n")))
	check(t, err)
}
