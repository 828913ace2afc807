package source

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stillproxy/internal/fleet/export"
	"stillproxy/internal/source/files"
	"stillproxy/internal/testing/fixtures"
	"stillproxy/services/kube"
)

// cluster is what an etcd holds at one time.
type cluster struct {
	uid       string
	revision  int
	services  string // a summary, of the namespace ci
	noSlices  bool
	files     string // a summary, of a service file in etcd
	namespace bool   // kube-system has a service
}

// each visits the cluster's objects, with their keys in etcd.
func (c cluster) each(visit func(key, object string)) {
	add := func(namespace, summary string) {
		eachInSummary(summary, func(name, address, endpoint string) {
			metadata := fmt.Sprintf(`"metadata":{"name":%q,"namespace":%q,"uid":%q,"labels":{"kubernetes.io/service-name":%[1]q}}`, name, namespace, c.uid)
			visit("/registry/services/specs/"+namespace+"/"+name,
				fmt.Sprintf(`{"kind":"Service",%s,"spec":{"clusterIP":%q,"ports":[{"port":80}]}}`, metadata, address))
			if !c.noSlices && endpoint != "" {
				visit("/registry/endpointslices/"+namespace+"/"+name,
					fmt.Sprintf(`{"kind":"EndpointSlice",%s,"ports":[{"port":80}],"endpoints":[{"addresses":[%s]}]}`, metadata, endpoint))
			}
		})
	}
	add("default", "kubernetes@200>1")
	add("ci", c.services)
	if c.namespace {
		add("kube-system", "kube-dns@201>1")
	}
}

func (c cluster) list(version string) string {
	var items []string
	c.each(func(_, object string) { items = append(items, object) })
	return fmt.Sprintf(`{"kind":"List","metadata":{"resourceVersion":%q},"items":[%s]}`, version, strings.Join(items, ","))
}

func (c cluster) kubectl() string { return c.list("") }

func (c cluster) dump() string {
	var kvs []string
	add := func(key, value string) {
		encode := base64.StdEncoding.EncodeToString
		kvs = append(kvs, fmt.Sprintf(`{"key":%q,"value":%q}`, encode([]byte(key)), encode([]byte(value))))
	}
	c.each(add)
	if c.files != "" {
		add("/stillproxy/own.toml", toml(c.files))
	}
	return fmt.Sprintf(`{"header":{"revision":%d},"kvs":[%s]}`, c.revision, strings.Join(kvs, ","))
}

func (c cluster) dumpV2() string {
	var nodes []string
	c.each(func(key, object string) {
		nodes = append(nodes, fmt.Sprintf(`{"key":%q,"value":%q,"modifiedIndex":%d}`, key, object, c.revision))
	})
	return `{"action":"get","node":{"dir":true,"nodes":[` + strings.Join(nodes, ",") + "]}}"
}

func byExporter(text string) string {
	return strings.TrimSuffix(text, "}") + `,"exportedBy":"stillproxy-export"}` + "\n"
}

func publishedFrom(t *testing.T, content string, revision int) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "export.json")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	text, _, err := export.Convert(t.Context(), []string{path}, export.Options{Revision: int64(revision)})
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func byOlderPublisher(text string) string { return strings.Replace(text, "# lineage", "#", 1) }

const exportFile = "services.d/cluster.json"

// judge gives a daemon one export after the other, and reports whether the second is blocked.
// It must make no difference whether the daemon was running at the time.
func judge(t *testing.T, first, second string) (blocked bool) {
	t.Helper()
	s := newHost(t, "", exportFile, first)
	s.watch()
	before := s.Catalog.Revision()
	s.replace(exportFile, second)
	s.reload()
	blocked = s.held()
	if (s.Catalog.Revision() == before) != blocked || (len(s.allProblems()) > 0) != blocked {
		t.Errorf("blocked is %v with %s; problems: %v", blocked, summary(s.Catalog), s.allProblems())
	}
	s = newHost(t, "", exportFile, first)
	s.watch()
	s.stop()
	s.replace(exportFile, second)
	if s.watch(); s.held() != blocked {
		t.Errorf("blocked is %v, but %v after a restart", blocked, s.held())
	}
	return blocked
}

func TestOnlyTheNextExportOfTheSameClusterGoesPastTheGuard(t *testing.T) {
	first := cluster{uid: "a", revision: 10, services: many(1, 30, ">1"), namespace: true}
	const byHand, withoutRevision, withoutUID = 1, 2, 4
	ways := map[string]struct {
		write  func(cluster) string
		traits int
	}{
		"kubectl":           {cluster.kubectl, byHand | withoutRevision},
		"YAML":              {func(c cluster) string { return "---\n" + c.kubectl() }, byHand | withoutRevision},
		"the API's list":    {func(c cluster) string { return c.list(fmt.Sprint(c.revision)) }, byHand},
		"v3 dump":           {cluster.dump, byHand},
		"v2 dump":           {cluster.dumpV2, byHand | withoutRevision},
		"exporter, kubectl": {func(c cluster) string { return byExporter(c.kubectl()) }, withoutRevision},
		"exporter, etcdctl": {func(c cluster) string { return byExporter(c.dump()) }, 0},
		"published":         {func(c cluster) string { return publishedFrom(t, byExporter(c.kubectl()), c.revision) }, 0},
		"published by hand": {func(c cluster) string { return publishedFrom(t, c.dump(), 0) }, byHand},
		"published v2 dump": {func(c cluster) string { return publishedFrom(t, c.dumpV2(), 0) }, byHand | withoutRevision},
		"older publisher":   {func(c cluster) string { return byOlderPublisher(publishedFrom(t, c.dump(), 0)) }, withoutUID},
	}
	for name, way := range ways {
		for what, c := range map[string]struct {
			next    cluster
			blocked bool
		}{
			"namespace deleted": {cluster{uid: "a", revision: 11, namespace: true}, false},
			"scaled to zero":    {cluster{uid: "a", revision: 11, namespace: true, services: many(1, 30, "")}, false},
			"another cluster":   {cluster{uid: "b", revision: 11, namespace: true}, way.traits&withoutUID == 0},
			"restored":          {cluster{uid: "a", revision: 9, namespace: true}, way.traits&withoutRevision == 0},
			"only default":      {cluster{uid: "a", revision: 11}, way.traits&byHand != 0},
			"no slices":         {cluster{uid: "a", revision: 11, namespace: true, services: first.services, noSlices: true}, way.traits&byHand != 0},
		} {
			t.Run(name+"/"+what, func(t *testing.T) {
				t.Parallel()
				if got := judge(t, way.write(first), way.write(c.next)); got != c.blocked {
					t.Errorf("blocked is %v", got)
				}
			})
		}
	}
}

func TestMastersOfTwoReleasesPublishOneCluster(t *testing.T) {
	full := publishedFrom(t, cluster{uid: "a", revision: 10, services: many(1, 30, ">1")}.dump(), 0)
	empty := publishedFrom(t, byExporter(cluster{uid: "a", revision: 11}.dump()), 0)
	if judge(t, full, byOlderPublisher(empty)) || judge(t, byOlderPublisher(full), empty) {
		t.Error("the cluster's next file is blocked")
	}
	if !judge(t, byOlderPublisher(full), published(11, "")) {
		t.Error("a file without default/kubernetes counts as the cluster's")
	}
}

func TestEveryFormatOfOneClusterHasOneUID(t *testing.T) {
	s := newHost(t, "")
	var uid string
	for _, name := range []string{"snapshot.db", "snapshot.zip", "member.db", "etcdctl-get.json", "kubectl.json", "kubectl.yaml"} {
		s.load(func(o *Options) { o.Sources = []string{fixtures.Path("shop/" + name)} })
		l := s.outcome.Files[1].Good.Lineage()
		if uid == "" {
			uid = l.UID
		}
		isDatabase := !strings.Contains(name, "ctl")
		if l.UID == "" || l.UID != uid || l.Whole != isDatabase || (l.Revision == 0) != strings.HasPrefix(name, "kubectl") {
			t.Errorf("%s: %+v", name, l)
		}
		var stored kube.Objects
		data, err := json.Marshal(s.outcome.Files[1].Good.Objects)
		if s.check(err, json.Unmarshal(data, &stored)); stored.Lineage().UID != uid {
			t.Errorf("%s: the UID is not stored", name)
		}
	}
}

func TestServiceFilesInEtcdStayGuarded(t *testing.T) {
	for name, write := range map[string]func(cluster) string{
		"dump":      func(c cluster) string { return byExporter(c.dump()) },
		"published": func(c cluster) string { return publishedFrom(t, byExporter(c.dump()), 0) },
	} {
		t.Run(name, func(t *testing.T) {
			files := many(1, 20, ">1")
			s := newHost(t, "", exportFile, write(cluster{uid: "a", revision: 10, services: "web@100>1", files: files}))
			s.watch()
			// The cluster's own services go on following it.
			for i := 2; i < 5; i++ {
				web := fmt.Sprint("web@100>", i)
				s.replace(exportFile, write(cluster{uid: "a", revision: 10 + i, services: web}))
				s.reload()
				s.is(web+" kubernetes@200>1 "+files, "20 of 22")
				s.stop()
				s.watch()
			}
			s.replace(exportFile, write(cluster{uid: "a", revision: 20, files: files}))
			s.reload()
			s.is("kubernetes@200>1 " + files)

			if !judge(t, write(cluster{revision: 1, files: files}), write(cluster{revision: 2})) {
				t.Error("without a cluster, they are not guarded")
			}
		})
	}
}

func clusterWorld(t *testing.T) (w *world, empty string) {
	t.Helper()
	w = newWorld(t, "", "a.json", cluster{uid: "a", services: many(1, 30, ">1"), namespace: true}.kubectl())
	return w, cluster{uid: "a", namespace: true}.kubectl()
}

func TestClustersNextExportEndsABlock(t *testing.T) {
	for _, wrong := range []string{"", cluster{uid: "b", namespace: true}.kubectl()} {
		for _, name := range []string{"a.json", "tuesday.json"} {
			w, empty := clusterWorld(t)
			for range 2 {
				w.edit("a.json", wrong)
				w.reload(false)
				w.counts(32)
				w.restart(t.TempDir(), nil)
			}
			w.edit("a.json", "", name, empty)
			w.reload(false)
			w.counts(2)
			w.problems()
		}
	}
}

func TestClustersRemovalsDoNotCountAgainstOthers(t *testing.T) {
	w, empty := clusterWorld(t)
	w.edit("own.toml", toml("x@101>1 y@102>1"))
	w.edit("a.json", empty, "own.toml", toml("x@101>1"))
	w.reload(false)
	w.counts(3)
	w.problems()
}

func TestClustersNextExportLetsNoOverridePastTheGuard(t *testing.T) {
	w, _ := clusterWorld(t)
	w.editSettings("[overrides.\"ci/*\"]\nendpoints = []")
	w.edit("a.json", cluster{uid: "a", services: many(1, 29, ">2"), namespace: true}.kubectl())
	w.reload(false)
	w.serves(many(1, 29, ">2") + " kubernetes@200>1 kube-dns@201>1")
	w.problems("stillproxy.toml*guard blocked")
}

func TestAnotherPublishedFileDoesNotStandInForADeletedOne(t *testing.T) {
	w := newWorld(t, "", "a.toml", published(1, many(1, 30, ">1")), "b.toml", published(2, "x@99>1"))
	w.edit("a.toml", "")
	w.reload(false)
	w.counts(31)
}

// Earlier releases stored the blocked content, and beside it the services that it would remove.
func TestStateWrittenDuringAPartialBlockOpens(t *testing.T) {
	const index = `{"version":1,"held_of":31,"files":[{"path":%q,"kind":"services","format":"published TOML",` +
		`"identity":%[2]q,"content":%[2]q,"held":%[2]q,"kept":%q,"revision":10}]}`
	for revision, next := range map[int]string{11: "x@99>2", 5: many(1, 30, ">1") + " x@99>2"} {
		blocked, kept := published(revision, "x@99>1"), toml(many(1, 30, ">1"))
		blockedSum, keptSum := files.Sum([]byte(blocked)), files.Sum([]byte(kept))
		s := newHost(t, "", web, blocked, "state/content/"+blockedSum, blocked, "state/content/"+keptSum, kept)
		s.write("state/index.json", fmt.Sprintf(index, s.path(web), blockedSum, keptSum))
		s.watch()
		s.is(many(1, 30, ">1")+" x@99>1", "30 of 31")
		s.replace(web, published(revision+1, "x@99>2"))
		s.reload()
		if got := summary(s.Catalog); got != next || s.held() != (revision < 10) {
			t.Errorf("after revision %d: %s; problems: %v", revision, got, s.allProblems())
		}
	}
}
