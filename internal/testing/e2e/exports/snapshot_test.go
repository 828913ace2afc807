package exports_test

import (
	"encoding/base64"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func awaitProblem(t *testing.T, h *lab.Host, want string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		status, err := h.Status()
		if err != nil || status.State != "degraded" || len(status.Problems) != 1 || !strings.Contains(status.Problems[0].Message, want) {
			return fmt.Errorf("want a problem with %q, got %+v (%v)", want, status, err)
		}
		return nil
	})
}

func TestABadSnapshotKeepsTheLastGoodOneAndShowsNoSecret(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node, scratch := l.NodeA, t.TempDir()
		node.Setenv("TMPDIR", scratch)
		fixture := func(name string) string { return contentOf(t, fixtures.Path("shop/"+name)) }
		snapshot, member, zipped := fixture("snapshot.db"), fixture("member.db"), fixture("snapshot.zip")
		path, moved := filepath.Join(node.SourceDir(), "cluster.db"), lab.TCP("172.21.1.13:80")

		labtest.Check(t, node.WriteSource("cluster.db", zipped))
		daemon := labtest.Start(t, node, "--v=4")
		labtest.Expect(t, l.A1, moved, "b2")
		good, err := daemon.WaitState("ok")
		labtest.Check(t, err)
		traffic := l.A1.StartTraffic(moved, 10*time.Millisecond)

		for _, bad := range []struct{ content, want string }{
			{snapshot[:len(snapshot)/2], "snapshot is cut short"},
			{strings.Replace(snapshot, canary+"-not", canary+"-NOT", 1), "checksum"},
			{member[:8192] + strings.Repeat(canary+"--", (len(member)-8192)/8), "database is damaged"},
			{zipped[:len(zipped)-100], "zip file is cut short"},
			{fixture("encrypted.db"), "encrypted at rest"},
			{fixture("etcdctl-get.txt"), "-w json"},
		} {
			labtest.Check(t, node.WriteSource("cluster.db", bad.content))
			awaitProblem(t, node, bad.want)
		}

		// cp and scp rewrite a file in place, here while the daemon is reading it.
		for i := range 200 {
			labtest.Check(t, os.WriteFile(path, []byte([]string{snapshot, member}[i%2]), 0o600))
			time.Sleep(time.Duration(i%25) * time.Millisecond)
		}
		if status, err := daemon.WaitState("ok"); err != nil || status.Revision != good.Revision {
			t.Errorf("revision %s, want %s (%v)", status.Revision, good.Revision, err)
		}

		// With the rules gone too, a restart has only state_dir to go by.
		labtest.Check(t, node.WriteSource("cluster.db", snapshot[:len(snapshot)/2]))
		awaitProblem(t, node, "cut short")
		labtest.Check(t, traffic.Stop().Err(), daemon.Stop())
		labtest.Stillproxy(t, node, "cleanup")
		restarted := labtest.Start(t, node, "--v=4")
		labtest.Expect(t, l.A1, moved, "b2")
		awaitProblem(t, node, "cut short")

		shown := node.Stillproxy("status", "--json").Stdout
		labtest.Check(t, restarted.Stop()) // Its first save may still be renaming files.
		shown += daemon.Log() + restarted.Log()
		labtest.Check(t, filepath.WalkDir(node.StateDir(), func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				shown += contentOf(t, path)
			}
			return err
		}))
		if !strings.Contains(shown, "172.21.1.13") {
			t.Error("the services are not among what was searched")
		}
		if strings.Contains(shown, canary) || strings.Contains(shown, base64.StdEncoding.EncodeToString([]byte(canary))) {
			t.Error("the Secret shows in the log, the status or state_dir")
		}
		if left, err := os.ReadDir(scratch); err != nil || len(left) > 0 {
			t.Errorf("temporary files: %v (%v)", left, err)
		}
	})
}

func TestARunningEtcdsDatabaseIsRefusedAndItsSnapshotRead(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	members, endpoints := startEtcd(t, h)
	etcdctl(t, h, endpoints, "put", "/gone.toml", "services.gone.cluster_ip = 'None'")
	etcdctl(t, h, endpoints, "put", "/web.toml", webAt("172.20.0.1"))
	// Unlike the others, this request fails when it is repeated after a time-out.
	etcdctl(t, h, endpoints, "--command-timeout=1m", "compact", "3")
	etcdctl(t, h, endpoints, "del", "/gone.toml")
	etcdctl(t, h, endpoints, "snapshot", "save", h.Path("snapshot"))

	database := h.Path("etcd", "member", "snap", "db")
	if r := h.Stillproxy("check", database); r.Code != 1 || !strings.Contains(r.Stderr, "running etcd") || !strings.Contains(r.Stderr, "snapshot save") {
		t.Errorf("status %d, %s", r.Code, r.Stderr)
	}
	members[0].kill()
	for _, path := range []string{h.Path("snapshot"), database} {
		if text := labtest.Stillproxy(t, h, "convert", path); !strings.Contains(text, "172.20.0.1") || strings.Contains(text, "gone") {
			t.Errorf("%s holds:\n%s", path, text)
		}
	}
}
