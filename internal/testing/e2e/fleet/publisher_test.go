package fleet

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestThePublisherReadsOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	f := newFleet(t, labtest.NewHost(t, lab.NFT))
	m := f.masters[0]
	f.write(putService("a", "172.21.1.1"), putService("b", "172.21.1.2"), putSlice("a", "172.20.0.1"), putService("bad", "nonsense"))
	startPublisher(t, m, "STILLPROXY_PUBLISH_INTERVAL=0.3")
	awaitText(t, m.published(), "172.20.0.1")
	reads := func() float64 { return m.metric(t, `grpc_server_started_total{grpc_method="Range"`) }
	withoutReads := func(commands ...string) string {
		t.Helper()
		before := reads()
		awaitText(t, m.published(), fmt.Sprintf("source_revision = %d\n", f.write(commands...)))
		if got := reads() - before; got != 0 {
			t.Errorf("%s: %v reads", commands, got)
		}
		return read(t, m.published())
	}
	if text := withoutReads(putSlice("a", "172.20.0.2")); !strings.Contains(text, "172.20.0.2") {
		t.Errorf("after a change:\n%s", text)
	}
	if text := withoutReads("del /registry/services/specs/default/b"); strings.Contains(text, "default/b\"") {
		t.Errorf("after a deletion:\n%s", text)
	}
	// This one arrives with the renewal.
	withoutReads("put /registry/leases/a 1")
	labtest.Eventually(t, func() error {
		if unpacked, err := m.Output("gzip", "-dc", m.published()+".gz"); unpacked != read(t, m.published()) {
			return errors.Join(err, fmt.Errorf("the compressed copy differs:\n%s", unpacked))
		}
		return nil
	})
	if info, err := os.Stat(m.published()); err != nil || info.Mode() != 0o644 {
		t.Errorf("a web server cannot read the file: %v, %v", info, err)
	}
	if log := read(t, m.publisher.log); strings.Count(log, "\n") != 2 || !strings.Contains(log, "default/bad") {
		t.Errorf("want a line for the start and one for the bad service:\n%s", log)
	}
}

func TestThePublisherOutlastsAFailingAPIServer(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "flock", "timeout", "gzip")
	m := &master{Host: labtest.NewHost(t, lab.NFT)}
	// It fails the second and third time that it is asked for the revision.
	labtest.Check(t, lab.WriteProgram(m.Path("kubectl"), fmt.Appendf(nil, `#!/bin/sh
[ "$2" = --raw ] || exec cat '%s'
echo >>'%[2]s'
round=$(wc -l <'%[2]s')
case $round in
2|3) echo "dial tcp 127.0.0.1:4000$round: connection refused" >&2; exit 1 ;;
1) echo '{"kind":"ServiceList","metadata":{"resourceVersion":"500"},"items":[{"metadata":{"resourceVersion":"7"}}]}' ;;
*) echo '{"kind":"ServiceList","metadata":{"resourceVersion":"600"},"items":[]}' ;;
esac
`, labtest.Root("internal/testing/fixtures/testdata/shop/kubectl.json"), m.Path("rounds"))))
	startPublisher(t, m, "STILLPROXY_EXPORT_FROM=kubectl", "STILLPROXY_EXPORT_COMMAND="+m.Path("kubectl"), "STILLPROXY_PUBLISH_INTERVAL=0.5")
	awaitText(t, m.published(), "source_revision = 600\n")
	if log := read(t, m.publisher.log); strings.Count(log, "connection refused") != 1 || strings.Count(log, "is left as it was") != 1 {
		t.Errorf("want the failure once:\n%s", log)
	}
}

func TestACheckPasswordIsPublicOnlyForAWebServer(t *testing.T) {
	t.Parallel()
	for listen, want := range map[string]os.FileMode{"": 0o644, "127.0.0.1:8008": 0o640} {
		f := newFleet(t, labtest.NewHost(t, lab.NFT))
		m := f.masters[0]
		f.write(`put /stillproxy/db.toml "[services.db]\ncluster_ip = '172.21.1.1'\nports = [6379]\n` +
			`health_check = { type = 'tcp', send = 'AUTH hunter2' }"`)
		startPublisher(t, m, "STILLPROXY_PUBLISH_LISTEN="+listen)
		for _, path := range []string{m.published(), m.published() + ".gz"} {
			awaitText(t, m.published(), "hunter2")
			labtest.Eventually(t, func() error { _, err := os.Stat(path); return err })
			if info, err := os.Stat(path); err != nil || info.Mode() != want {
				t.Errorf("listening at %q, want mode %v: %v, %v", listen, want, info, err)
			}
		}
	}
}

func TestASourceDirectoryThatThePublisherMakesIsNotForAWebServer(t *testing.T) {
	t.Parallel()
	f := newFleet(t, labtest.NewHost(t, lab.NFT))
	m := f.masters[0]
	f.write(`put /stillproxy/db.toml "[services.db]\ncluster_ip = '172.21.1.1'\nports = [6379]\n` +
		`health_check = { type = 'tcp', send = 'AUTH hunter2' }"`)
	labtest.Check(t, os.Remove(m.SourceDir()))
	file := filepath.Join(m.SourceDir(), "cluster.toml")
	start(t, m.Host, "publisher", m.Command("env", "STILLPROXY_PUBLISH_STATE_DIR="+m.Path("publish"),
		labtest.Binary(t), "export", "--config", m.Config(), "--publish", "--to", file))
	awaitText(t, file, "hunter2")
	// By the second file, a compressed copy of the first would be there.
	f.write(`put /stillproxy/web.toml "[services.web]\ncluster_ip = '172.21.1.2'\nports = [80]"`)
	awaitText(t, file, "172.21.1.2")
	if info, err := os.Stat(file); err != nil || info.Mode() != 0o640 {
		t.Errorf("want the password kept from other users: %v, %v", info.Mode(), err)
	}
	if _, err := os.Stat(file + ".gz"); err == nil {
		t.Error("the source directory has a compressed copy")
	}
}
