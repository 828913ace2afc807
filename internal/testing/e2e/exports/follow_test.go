package exports_test

import (
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func publishedFile(h *lab.Host) string { return filepath.Join(h.SourceDir(), "cluster.toml") }

// startPublisher publishes into the host's sources, until stop is called or the test ends.
func startPublisher(t *testing.T, h *lab.Host, settings ...string) (stop func()) {
	t.Helper()
	args := exporterArgs(t, h, append(settings, "STILLPROXY_PUBLISH_FILE="+publishedFile(h), "STILLPROXY_PUBLISH_STATE_DIR="+h.Path("publish"))...)
	log, err := os.Create(h.Path("publisher.log"))
	labtest.Check(t, err)
	defer log.Close()
	cmd := h.Command("env", append(args, "--publish")...)
	cmd.Stderr = log
	labtest.Check(t, cmd.Start())
	stop = func() {
		if cmd.ProcessState == nil {
			labtest.Check(t, cmd.Process.Signal(os.Interrupt), cmd.Wait())
		}
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(contentOf(t, log.Name()))
		}
		stop()
	})
	return stop
}

func awaitText(t *testing.T, path, want string) (text string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		data, _ := os.ReadFile(path)
		if text = string(data); !strings.Contains(text, want) {
			return fmt.Errorf("no %q in %s:\n%.2000s", want, path, text)
		}
		return nil
	})
	return text
}

func TestASingleHostFollowsEtcdThroughARestore(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		node, web := labtest.New(t, lab.Options{Backend: backend}).NodeA, lab.TCP("172.21.1.1:80")
		members, endpoints := startEtcd(t, node)
		put := func(pod string) { etcdctl(t, node, endpoints, "put", "/stillproxy/web.toml", webAt(pod)) }
		put("172.20.10.130")
		etcdctl(t, node, endpoints, "snapshot", "save", node.Path("backup.db"))
		stop := startPublisher(t, node, "ETCDCTL_ENDPOINTS="+endpoints)
		awaitText(t, publishedFile(node), "172.20.10.130")
		labtest.Start(t, node)
		labtest.Await(t, node, web, "b1")
		put("172.20.10.131")
		labtest.Await(t, node, web, "b2")
		etcdctl(t, node, endpoints, "compaction", "3")
		put("172.20.10.66")
		labtest.Await(t, node, web, "a1")

		members[0].kill()
		labtest.Check(t, os.RemoveAll(node.Path("etcd")), node.Run("etcdctl", "snapshot", "restore", node.Path("backup.db"), "--name", node.Name,
			"--data-dir", node.Path("etcd"), "--initial-cluster", members[0].initial, "--initial-advertise-peer-urls", url(node, 2380)))
		members[0].start(t)
		labtest.Await(t, node, web, "b1")
		awaitText(t, publishedFile(node), "source_revision = 2\n")
		if _, err := os.Stat(publishedFile(node) + ".gz"); err == nil {
			t.Error("a compressed copy stands among the sources")
		}

		// The last good definition outlasts the publisher.
		stop()
		put("172.20.10.666")
		startPublisher(t, node, "ETCDCTL_ENDPOINTS="+endpoints)
		if text := awaitText(t, publishedFile(node), "source_revision = 3\n"); !strings.Contains(text, "172.20.10.130") {
			t.Error(text)
		}
	})
}

func TestAMemberWithoutALeaderIsLeft(t *testing.T) {
	t.Parallel()
	l := labtest.New(t, lab.Options{Backend: lab.NFT})
	h, log := l.Master, l.Master.Path("publisher.log")
	members, endpoints := startEtcd(t, l.Nodes()...)
	etcdctl(t, h, endpoints, "put", "/stillproxy/web.toml", webAt("172.20.0.1"))
	startPublisher(t, h, "ETCDCTL_ENDPOINTS="+endpoints)
	_, started, _ := strings.Cut(awaitText(t, log, "publishing to"), "publishing to")
	used := slices.IndexFunc(members, func(m *member) bool { return strings.Contains(started, url(m.host, 2379)) })
	if used < 0 {
		t.Fatal("the log names no member")
	}
	cut, other := members[used].host, url(members[(used+1)%3].host, 2379)

	labtest.Shell(t, cut, "iptables -I INPUT -p tcp -m multiport --ports 2380 -j DROP")
	etcdctl(t, h, other, "put", "/stillproxy/web.toml", webAt("172.20.0.2"))
	awaitText(t, publishedFile(h), "172.20.0.2")
	before := strings.Count(contentOf(t, log), url(cut, 2379))
	for i := 3; i <= 12; i++ {
		pod := fmt.Sprint("172.20.0.", i)
		etcdctl(t, h, other, "put", "/stillproxy/web.toml", webAt(pod))
		labtest.Check(t, exporter(t, h, "ETCDCTL_ENDPOINTS="+url(cut, 2379)+","+endpoints).Run())
		awaitText(t, exportFile(h), base64.StdEncoding.EncodeToString([]byte(webAt(pod))))
		awaitText(t, publishedFile(h), pod)
	}
	if strings.Count(contentOf(t, log), url(cut, 2379)) > before {
		t.Error("the publisher went back to the member")
	}
}

func TestHeartbeatsOfNodesPublishNothing(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	_, endpoints := startEtcd(t, h)
	const node = `{"kind":"Node","metadata":{"name":"n%d"},"status":{"conditions":[{"message":"%d"}],"addresses":[{"type":"InternalIP","address":"10.%d.%d.%d"}]}}`
	// More nodes than one page of a list holds.
	renew := func(beat, network int) {
		for batch := range 11 {
			txn := "\n"
			for i := range 100 {
				n := 100*batch + i
				txn += fmt.Sprintf("put /registry/minions/n%d %q\n", n, fmt.Sprintf(node, n, beat, network, batch, i+1))
			}
			labtest.Eventually(t, func() error { return h.Feed(txn+"\n\n", "etcdctl", "--endpoints", endpoints, "txn") })
		}
	}
	renew(0, 1)
	began := time.Now()
	startPublisher(t, h, "ETCDCTL_ENDPOINTS="+endpoints)
	text := awaitText(t, publishedFile(h), "source_revision")
	if got := strings.Count(text, "{ name = "); got != 1100 {
		t.Errorf("%d nodes are published", got)
	}
	reads := func() string {
		return labtest.Shell(t, h, "curl -s --noproxy '*' "+endpoints+`/metrics | grep '^grpc_server_started_total{grpc_method="Range"'`)
	}
	before, files := reads(), map[string]bool{text: true}
	for beat := 1; beat <= 3; beat++ {
		renew(beat, 1)
		files[contentOf(t, publishedFile(h))] = true
	}
	if renewals := int(time.Since(began) / (9 * time.Second)); len(files) > 1+renewals {
		t.Errorf("%d files were published, with %d renewals due", len(files), renewals)
	}
	renew(4, 2)
	awaitText(t, publishedFile(h), `"10.2.10.100"`)
	if after := reads(); after != before {
		t.Errorf("etcd was read again: from %s to %s", before, after)
	}
}

func TestAPublisherThatFellBehindACompactionCatchesUp(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	_, endpoints := startEtcd(t, h)
	etcdctl(t, h, endpoints, "put", "/stillproxy/web.toml", webAt("172.20.0.1"))
	log, err := os.Create(h.Path("publisher.log"))
	labtest.Check(t, err)
	defer log.Close()
	args := exporterArgs(t, h, "STILLPROXY_PUBLISH_FILE="+publishedFile(h), "STILLPROXY_PUBLISH_STATE_DIR="+h.Path("publish"))
	cmd := h.Command("env", append(args, "--publish")...)
	cmd.Stderr = log
	labtest.Check(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	awaitText(t, publishedFile(h), "172.20.0.1")

	// These writes are more than the connection and etcd's queue for it hold.
	labtest.Check(t, cmd.Process.Signal(syscall.SIGSTOP))
	encode := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
	put := fmt.Sprintf(`{"key":%q,"value":%q}`, encode("/stillproxy/filler"), encode(strings.Repeat("x", 16<<10)))
	labtest.Check(t, h.Run("curl", "-sf", "--noproxy", "*", "-d", put, endpoints+"/v3/kv/put?[1-1500]"))
	etcdctl(t, h, endpoints, "put", "/stillproxy/web.toml", webAt("172.20.0.2"))
	etcdctl(t, h, endpoints, "put", "/other", "x")
	etcdctl(t, h, endpoints, "compaction", "1504")
	labtest.Check(t, cmd.Process.Signal(syscall.SIGCONT))
	if text := awaitText(t, publishedFile(h), "source_revision = 1504\n"); !strings.Contains(text, "172.20.0.2") {
		t.Error(text)
	}
	t.Log(contentOf(t, log.Name()))
}

func TestAFullEtcdIsStillRead(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	members, endpoints := startEtcd(t, h)
	etcdctl(t, h, endpoints, "put", "/stillproxy/web.toml", webAt("172.20.0.1"))
	members[0].kill()
	h.Setenv("ETCD_QUOTA_BACKEND_BYTES", "1")
	members[0].start(t)
	etcdctl(t, h, endpoints, "get", "/a")
	labtest.Check(t, os.MkdirAll(h.SourceDir(), 0o755), exporter(t, h).Run())
}

func TestThePublisherLogsInServesAndTellsSystemd(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	members, endpoints := startEtcd(t, h)
	etcdctl(t, h, endpoints, "put", "/web.toml", webAt("172.20.0.1"))
	etcdctl(t, h, endpoints, "put", "/registry/secrets/default/db.toml", canary)
	// This user may read all but the Secrets, so asking for one would fail.
	for _, command := range []string{
		"user add root:r", "user grant-role root root", "user add reader:p", "role add reader", "user grant-role reader reader",
		"role grant-permission reader read / /registry/secrets/", "role grant-permission reader read /registry/secrets0 0", "auth enable",
	} {
		etcdctl(t, h, endpoints, strings.Fields(command)...)
	}
	// The path of a socket must be short.
	socket, err := h.ListenPacket("unixgram", "@notices")
	labtest.Check(t, err)
	defer socket.Close()
	awaitNotice := func(socket net.PacketConn, want string) {
		t.Helper()
		labtest.Check(t, socket.SetReadDeadline(time.Now().Add(time.Minute)))
		for notice, n := make([]byte, 4096), 0; !strings.Contains(string(notice[:n]), want); {
			if n, _, err = socket.ReadFrom(notice); err != nil {
				t.Fatalf("no %s: %v", want, err)
			}
		}
	}
	startPublisher(t, h, "NOTIFY_SOCKET=@notices", "ETCDCTL_USER=reader:p", "STILLPROXY_EXPORT_TOML_PREFIX=/", "STILLPROXY_PUBLISH_LISTEN=127.0.0.1:8008")
	awaitNotice(socket, "READY=1")
	awaitNotice(socket, "STATUS=ok: 1 service from 127.0.0.1:2379")
	if text := labtest.Shell(t, h, "curl -s --noproxy '*' http://127.0.0.1:8008/services.toml"); !strings.Contains(text, "172.20.0.1") {
		t.Errorf("it serves:\n%s", text)
	}
	// A renewal names the revision of a write that no watch saw.
	etcdctl(t, h, endpoints, "--user=root:r", "put", "/registry/secrets/default/db.toml", canary)
	awaitNotice(socket, "source revision 4")
	members[0].kill()
	awaitNotice(socket, "STATUS=failing: etcd failed")
	awaitNotice(socket, "WATCHDOG=1")
	members[0].start(t)
	awaitNotice(socket, "STATUS=ok")
}
