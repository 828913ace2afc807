package export_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"

	"stillproxy/internal/conditions"
	"stillproxy/internal/testing/fixtures"
	"stillproxy/services"
	"stillproxy/services/export"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

const canary = "CANARY"

var shopFiles = map[string]string{
	"snapshot.db":      "etcd snapshot",
	"member.db":        "etcd snapshot",
	"snapshot.zip":     "zipped etcd snapshot",
	"etcdctl-get.json": "etcd v3 dump",
	"kubectl.json":     "Kubernetes JSON",
	"kubectl.yaml":     "Kubernetes YAML",
}

func fixture(t testing.TB, name string) []byte {
	t.Helper()
	data, err := os.ReadFile(fixtures.Path(name))
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// read saves data under the name, reads it, and checks that the file is unchanged.
func read(t testing.TB, name string, data []byte) (*kube.Objects, string, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	objects, format, readErr := export.Read(t.Context(), f, kube.Request{File: name})
	if after, err := os.ReadFile(path); err != nil || !bytes.Equal(after, data) {
		t.Fatalf("the file was changed (%v)", err)
	}
	return objects, format, readErr
}

func document(t testing.TB, name string, data []byte) *services.Document {
	t.Helper()
	objects, _, err := read(t, name, data)
	if err != nil {
		t.Fatal(err)
	}
	return kube.Join([]*kube.Objects{objects})[0]
}

func revision(d *services.Document) string {
	return services.NewCatalog(d.Services, d.Cluster).Revision()
}

func asTOML(t testing.TB, d *services.Document) string {
	t.Helper()
	var text strings.Builder
	if err := tomlfile.Write(&text, d.Services, d.Cluster); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func TestEveryFormatOfOneClusterGivesTheSameServices(t *testing.T) {
	want, problems := tomlfile.Parse("shop.toml", mustRead(t, "testdata/shop.toml"))
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	// The exports also record each node's IPv6 address.
	for i, n := range want.Cluster.Nodes {
		want.Cluster.Nodes[i].SecondAddress = netip.MustParseAddr(fmt.Sprintf("fd00:62::%d", n.Address.As4()[3]))
	}
	for name, wantFormat := range shopFiles {
		t.Run(name, func(t *testing.T) {
			data := fixture(t, "shop/"+name)
			// The bytes tell the kind, whatever the name says.
			for _, saved := range []string{name, "snapshot", "wrong.toml", "wrong.yaml"} {
				if !export.Recognise(saved, data[:4096]) {
					t.Fatalf("%s is taken for TOML", saved)
				}
				objects, format, err := read(t, saved, data)
				if err != nil || format != wantFormat {
					t.Fatalf("as %s: format %q, error %v", saved, format, err)
				}
				got := kube.Join([]*kube.Objects{objects})[0]
				if revision(got) != revision(want) || len(got.Warnings) > 0 {
					t.Fatalf("as %s: warnings %v, services:\n%s", saved, got.Warnings, asTOML(t, got))
				}
				if !strings.HasPrefix(name, "kubectl") && !reflect.DeepEqual(got.Cluster, want.Cluster) {
					t.Fatalf("cluster %v, want %v", got.Cluster, want.Cluster)
				}
			}
		})
	}
}

func mustRead(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestStoredObjectsGiveTheSameServicesAndHoldNoSecret(t *testing.T) {
	objects, _, err := read(t, "snapshot.db", fixture(t, "shop/snapshot.db"))
	if err != nil {
		t.Fatal(err)
	}
	stored, err := json.Marshal(objects)
	if err != nil || bytes.Contains(stored, []byte(canary)) {
		t.Fatalf("error %v, stored %s", err, stored)
	}
	var restored kube.Objects
	if err := json.Unmarshal(stored, &restored); err != nil {
		t.Fatal(err)
	}
	if got, want := kube.Join([]*kube.Objects{&restored}), kube.Join([]*kube.Objects{objects}); !reflect.DeepEqual(got, want) {
		t.Errorf("restored:\n%s\nwant:\n%s", asTOML(t, got[0]), asTOML(t, want[0]))
	}
}

func TestEtcdV2Dumps(t *testing.T) {
	for name, want := range map[string]string{
		"kubernetes-1.1.json": `
			cluster.service_cidr = "172.21.0.0/16"
			[services]
			kubernetes = { cluster_ip = "172.21.0.1", ports = [{ port = 443, target_port = 9443 }], endpoints = ["10.62.66.254"] }
			idle = { cluster_ip = "172.21.7.7", ports = [{ port = 80, target_port = 8080 }] }
			[services.nc-service]
			cluster_ip = "172.21.145.28"
			ports = [{ port = 5000, target_port = 9000 }]
			endpoints = ["172.20.10.130", { address = "172.20.10.131", state = "down" }]`,
		"openshift-3.1.json": `
			cluster.service_cidr = "172.30.0.0/16"
			[services.kubernetes]
			cluster_ip = "172.30.0.1"
			ports = [
				{ name = "https", port = 443, target_port = 8443 },
				{ name = "dns", protocol = "UDP", port = 53, target_port = 8053 },
				{ name = "dns-tcp", port = 53, target_port = 8053 },
			]
			endpoints = ["10.62.66.224", "10.62.66.254"]
			[services."demo/sinatra"]
			cluster_ip = "172.30.44.9"
			ports = [{ name = "8080-tcp", port = 8080 }]
			endpoints = ["172.20.10.67", "172.20.10.130"]
			session_affinity = "ClientIP"`,
	} {
		expected, problems := tomlfile.Parse("want.toml", []byte(want))
		got := document(t, name, fixture(t, "etcd2/"+name))
		if len(problems)+len(got.Warnings) > 0 || asTOML(t, got) != asTOML(t, expected) {
			t.Errorf("%s: %v %v\n%s", name, problems, got.Warnings, asTOML(t, got))
		}
	}
}

func inUTF16(text []byte, bigEndian bool) []byte {
	var out []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + string(text))) {
		if bigEndian {
			unit = unit>>8 | unit<<8
		}
		out = append(out, byte(unit), byte(unit>>8))
	}
	return out
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	crlf := func(text []byte) []byte { return bytes.ReplaceAll(text, []byte("\n"), []byte("\r\n")) }
	ways := map[string]func([]byte) []byte{
		"byte order mark":   func(text []byte) []byte { return append([]byte("\ufeff"), text...) },
		"CRLF":              crlf,
		"PowerShell":        func(text []byte) []byte { return inUTF16(crlf(text), false) },
		"UTF-16 big endian": func(text []byte) []byte { return inUTF16(text, true) },
		"blank lines":       func(text []byte) []byte { return fmt.Appendf(nil, "\n \n%s\n\n", text) },
		"trailing spaces":   func(text []byte) []byte { return bytes.ReplaceAll(text, []byte("\n"), []byte("  \n")) },
		"twice over":        func(text []byte) []byte { return fmt.Appendf(nil, "%s%s%[1]s", text, separatorFor(text)) },
	}
	for _, name := range []string{"shop/kubectl.json", "shop/kubectl.yaml", "shop/etcdctl-get.json", "etcd2/openshift-3.1.json"} {
		clean := fixture(t, name)
		want := revision(document(t, "export", clean))
		for way, change := range ways {
			if got := document(t, "Expört"+strings.ToUpper(filepath.Ext(name)), change(clean)); revision(got) != want || len(got.Warnings) > 0 {
				t.Errorf("%s, %s: another revision, or warnings %v", name, way, got.Warnings)
			}
		}
	}
	yaml := fixture(t, "shop/kubectl.yaml")
	if revision(document(t, "a.yml", append([]byte("# caf\xe9, in Latin-1\n"), yaml...))) != revision(document(t, "a.yml", yaml)) {
		t.Error("a comment changed the revision")
	}
}

func separatorFor(text []byte) string {
	if text[0] == '{' {
		return ""
	}
	return "---\n"
}

func TestRefusalsNameTheCauseAndQuoteNothing(t *testing.T) {
	dump, kubectl, yaml := fixture(t, "shop/etcdctl-get.json"), fixture(t, "shop/kubectl.json"), fixture(t, "shop/kubectl.yaml")
	zipped := fixture(t, "shop/snapshot.zip")
	for _, test := range []struct{ name, data, want string }{
		{"cut.json", string(fixture(t, "shop/etcdctl-get-cut.json")), "incomplete"},
		{"get.txt", string(fixture(t, "shop/etcdctl-get.txt")), "add -w json"},
		{"get.json", string(fixture(t, "shop/etcdctl-get.txt")), "add -w json"},
		{"encrypted.db", string(fixture(t, "shop/encrypted.db")), "encrypted at rest, and only the API server has the key: export them with kubectl"},
		{"half.json", string(dump[:len(dump)/2]), "cut short"},
		{"half.json", string(kubectl[:len(kubectl)/2]), "cut short"},
		{"half.yaml", string(yaml[:bytes.Index(yaml, []byte("- addressType"))]), "the list has no kind"},
		{"old.json", `{"resourceVersion":"41","Items":[{"name":"shop","Spec":{"ClusterIP":"172.21.3.3"}}]}`, "holds no Kubernetes object"},
		{"old.yaml", "items:\n- name: shop\n", "holds no Kubernetes object"},
		{"half.zip", string(zipped[:len(zipped)/2]), "cut short"},
		{"empty.db", "", "empty"},
		{"blank.json", " \n", "holds no JSON"},
		{"text.db", strings.Repeat(canary+" ", 5000), "not an etcd database"},
		{"text.zip", canary, "zip file"},
		{"count.json", `{"header":{},"count":12}`, "incomplete"},
		{"keys.json", `{"header":{},"kvs":[{"key":"L3JlZ2lzdHJ5L3NlcnZpY2VzL3NwZWNzL2EvYg=="}],"count":1}`, "--keys-only"},
		{"v2.json", `{"errorCode":100,"message":"Key not found","cause":"/` + canary + `","index":7}`, "an error from etcd"},
		{"v2.json", `{"action":"get","node":{"dir":true,"nodes":[{"key":"/registry","dir":true}]}}`, "recursive=true"},
		{"v2.json", `{"action":"delete","node":{"key":"/registry"}}`, "other than a get"},
		{"v3.json", `{"error":"etcdserver: permission denied","code":7}`, "an error from etcd"},
		{"status.json", `{"kind":"Status","apiVersion":"v1","status":"Failure","message":"` + canary + `"}`, "an error from the API server"},
		{"page.json", `{"kind":"ServiceList","metadata":{"continue":"x"},"items":[]}`, "incomplete"},
		{"other.json", `{"password":"` + canary + `"}`, "holds no Kubernetes object"},
		{"other.json", `{"apiVersion":"v1","metadata":{"name":"a"}}`, "has no kind"},
		{"other.json", `null`, "holds no Kubernetes object"},
		{"other.json", `"` + canary + `"`, "holds no Kubernetes object"},
		{"other.yaml", "password: " + canary, "holds no Kubernetes object"},
		{"error.json", "<html><body>502 Bad Gateway</body></html>", "web page"},
		{"error.json", "Error: " + canary, "holds no Kubernetes object"},
		{"table.yaml", "NAMESPACE   NAME   TYPE\ndefault   a   ClusterIP\n", "holds no Kubernetes object"},
		{"state.db", "SQLite format 3\x00" + canary, "kubectl"},
		{"snapshot.db", "\x1f\x8b\x08" + canary, "unpack it"},
		{"deep.json", `{"kind":"List","items":` + strings.Repeat("[", 3<<20), "limit of 100 levels"},
		{"deep.json", `{"action":"get","node":` + strings.Repeat(`{"nodes":[`, 1<<10), "limit of 100 levels"},
		{"deep.yaml", "kind: " + strings.Repeat("[", 3<<20), "limit of 100 levels"},
	} {
		_, _, err := read(t, test.name, []byte(test.data))
		problem, ok := errors.AsType[conditions.Condition](err)
		if !ok || problem.File != test.name || !strings.Contains(problem.Message, test.want) || strings.Contains(problem.Message, canary) {
			t.Errorf("%s %.40q: got %v, want a problem with %q", test.name, test.data, err, test.want)
		}
	}
}

func TestFilesPastASizeLimitAreRefused(t *testing.T) {
	for _, test := range []struct {
		name, head string
		size       int64
		want       string
	}{
		{"a.yaml", "apiVersion: v1\n", 32<<20 + 1, "limit of 32 MiB"},
		{"a.json", `{"kind":`, 2<<30 + 1, "limit of 2 GiB"},
		{"a.json", `{"header":`, 2<<30 + 1, "limit of 2 GiB"},
		{"a.db", "", 16<<30 + 1, "limit of 16 GiB"},
		{"a.zip", "", 16<<30 + 1, "limit of 16 GiB"},
	} {
		f, err := os.Create(filepath.Join(t.TempDir(), test.name))
		if err != nil {
			t.Fatal(err)
		}
		_, err = f.WriteString(test.head)
		if err := errors.Join(err, f.Truncate(test.size)); err != nil {
			t.Fatal(err)
		}
		if _, _, err := export.Read(t.Context(), f, kube.Request{File: test.name}); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", test.name, err, test.want)
		}
		f.Close()
	}
}

func TestTOMLIsLeftToItsOwnReader(t *testing.T) {
	for _, test := range []struct{ name, head string }{
		{"web.toml", ""},
		{"web.TOML", "# only a comment"},
		{"web.toml", "cluster_ip: a slip\n"},
		{"web.toml", "// a slip\n"},
		{"web", "\ufeff# web\r\n\r\n[services.web]\r\n"},
		{"web.json", `["services".web]`},
		{"web.yaml", "services.web.ports = [80]"},
		{"web", string(inUTF16([]byte("[cluster]\n"), false))},
	} {
		if export.Recognise(test.name, []byte(test.head)) {
			t.Errorf("%s with %q is taken for an export", test.name, test.head)
		}
	}
}

func TestTheRevisionIsFoundInEveryFormat(t *testing.T) {
	const node = `{"kind":"Node","metadata":{"name":"a","resourceVersion":"%d"}}`
	for text, want := range map[string]int64{
		`{"header":{"revision":9}} {"header":{"revision":"7"}} {"header":{"revision":8}}`:                    7,
		`{"action":"get","node":{"modifiedIndex":3,"nodes":[{"modifiedIndex":12},{"modifiedIndex":5}]}}`:     12,
		fmt.Sprintf(`{"kind":"List","metadata":{"resourceVersion":""},"items":[`+node+","+node+"]}", 41, 40): 41,
		fmt.Sprintf(`{"kind":"NodeList","metadata":{"resourceVersion":"50"},"items":[`+node+"]}", 41):        50,
		"kind: Secret\nmetadata:\n  resourceVersion: 123456789\n":                                            123456789,
		"kind: Secret\n": 0,
	} {
		if objects, _, err := read(t, "a", []byte(text)); err != nil || objects.Revision != want {
			t.Errorf("%s: got %+v, %v, want %d", text, objects, err, want)
		}
	}
}

func TestProgressRisesToItsTotal(t *testing.T) {
	for name := range shopFiles {
		f, err := os.Open(fixtures.Path("shop/" + name))
		if err != nil {
			t.Fatal(err)
		}
		var last, end int64
		_, _, err = export.Read(t.Context(), f, kube.Request{File: name, Progress: func(done, total int64) {
			if done < last || done > total {
				t.Errorf("%s: %d of %d after %d", name, done, total, last)
			}
			last, end = done, total
		}})
		if err != nil || last == 0 || last != end {
			t.Errorf("%s: ended at %d of %d, error %v", name, last, end, err)
		}
		f.Close()
	}
}

func TestACancelledReadSaysSo(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for name := range shopFiles {
		f, err := os.Open(fixtures.Path("shop/" + name))
		if err != nil {
			t.Fatal(err)
		}
		if _, _, err := export.Read(ctx, f, kube.Request{File: name}); !errors.Is(err, context.Canceled) {
			t.Errorf("%s: %v", name, err)
		}
		f.Close()
	}
}
