package exports_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestANamespaceComesAndGoesButAnotherClusterIsBlocked(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node, last := l.NodeA, lab.TCP("172.21.1.12:8080")
		labtest.Check(t, os.MkdirAll(node.SourceDir(), 0o755))
		_, endpoints := startEtcd(t, node)
		ctl := func(args ...string) { etcdctl(t, node, endpoints, args...) }
		const service = `{"kind":"Service","metadata":{"uid":%q},"spec":{"clusterIP":"172.21.1.%d","ports":[{"port":8080}]}}`
		nameCluster := func(uid string) {
			ctl("put", "/registry/services/specs/default/kubernetes", fmt.Sprintf(service, uid, 99))
		}
		create := func() {
			for i := 1; i <= 12; i++ {
				ctl("put", fmt.Sprint("/registry/services/specs/ci/s", i), fmt.Sprintf(service, "", i))
				ctl("put", fmt.Sprint("/registry/services/endpoints/ci/s", i),
					`{"kind":"Endpoints","subsets":[{"addresses":[{"ip":"172.20.10.130"}],"ports":[{"port":8080}]}]}`)
			}
		}
		remove := func(kind string) { ctl("del", "--prefix", "/registry/services/"+kind+"/ci/") }
		export := func() { labtest.Check(t, exporter(t, node, "ETCDCTL_ENDPOINTS="+endpoints).Run()) }
		follows := func(want string) {
			t.Helper()
			export()
			labtest.Stillproxy(t, node, "reload")
			labtest.Expect(t, l.A1, last, want)
		}

		nameCluster("first")
		create()
		labtest.Start(t, node)
		follows("b1")
		remove("endpoints")
		follows("refused")
		create()
		follows("b1")

		nameCluster("second")
		remove("specs")
		export()
		if r := node.Stillproxy("reload"); r.Code != 1 || !strings.Contains(r.Stderr, "another UID") {
			t.Fatalf("reload gave status %d: %s", r.Code, r.Stderr)
		}
		labtest.Expect(t, l.A1, last, "b1")
		nameCluster("first")
		follows("refused")
	})
}

func TestCompactionDoesNotLowerASnapshotsRevision(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	_, endpoints := startEtcd(t, h)
	for _, command := range []string{"put /a 1", "put /b 1", "del /b", "compaction --physical 4", "snapshot save " + h.Path("etcd.db")} {
		etcdctl(t, h, endpoints, strings.Fields(command)...)
	}
	if text := labtest.Stillproxy(t, h, "convert", "--publish", h.Path("etcd.db")); !strings.Contains(text, "source_revision = 4\n") {
		t.Error(text)
	}
}
