package exports_test

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func webAt(endpoint string) string {
	return fmt.Sprintf("[services.web]\ncluster_ip = '172.21.1.1'\nports = [{ port = 80, target_port = 8080 }]\nendpoints = ['%s']\n", endpoint)
}

func TestThreeNodesFollowEtcdAndOutliveIt(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		nodes, web := l.Nodes(), lab.TCP("172.21.1.1:80")
		members, endpoints := startEtcd(t, nodes...)
		setting := "STILLPROXY_EXPORT_OPTIONS=--endpoints " + endpoints
		publish := func(text string) {
			etcdctl(t, l.Master, endpoints, "put", "/stillproxy/web.toml", text)
			for _, node := range nodes {
				labtest.Eventually(t, func() error { return exporter(t, node, setting).Run() })
			}
		}
		awaitAll := func(pod string) {
			for _, node := range nodes {
				labtest.Await(t, node, web, pod)
			}
		}
		for _, node := range nodes {
			labtest.Check(t, os.MkdirAll(node.SourceDir(), 0o755))
			labtest.Start(t, node)
		}
		publish(webAt("172.20.10.130"))
		awaitAll("b1")
		var traffic []*lab.Traffic
		for _, node := range nodes {
			traffic = append(traffic, node.StartTraffic(web, 20*time.Millisecond))
		}

		members[0].kill()
		publish(webAt("172.20.10.131"))
		awaitAll("b2")

		members[1].kill()
		members[2].kill()
		for _, node := range nodes {
			before := stat(t, exportFile(node))
			if r := exporter(t, node, setting, "STILLPROXY_EXPORT_TIMEOUT=1").Result(); r.Code != 1 || !strings.Contains(r.Stderr, "is left as it was") {
				t.Errorf("with etcd down: status %d, %s", r.Code, r.Stderr)
			}
			if after := stat(t, exportFile(node)); !os.SameFile(before, after) || !after.ModTime().Equal(before.ModTime()) {
				t.Error("a failed export touched the file")
			}
			expectOnlyTheExport(t, node)
			labtest.Expect(t, node, web, "b2")
		}

		for _, m := range members {
			m.start(t)
		}
		publish(webAt("172.20.10.66"))
		awaitAll("a1")

		// A slip in one value costs only that value's change.
		etcdctl(t, l.Master, endpoints, "put", "/stillproxy/other.toml", strings.NewReplacer("web", "other", ".1.1", ".1.2").Replace(webAt("172.20.10.67")))
		publish(webAt("172.20.10.666"))
		for _, node := range nodes {
			labtest.Await(t, node, lab.TCP("172.21.1.2:80"), "a2")
			labtest.Expect(t, node, web, "a1")
		}
		for _, stream := range traffic {
			labtest.Check(t, stream.Stop().Err())
		}
	})
}

func TestTheScriptFetchesOnlyWhatIsNeededAtOneRevision(t *testing.T) {
	t.Parallel()
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, os.MkdirAll(h.SourceDir(), 0o755))
	_, endpoints := startEtcd(t, h)
	put := func(key, value string) { etcdctl(t, h, endpoints, "put", key, value) }
	const slice = `{"kind":"EndpointSlice","metadata":{"labels":{"kubernetes.io/service-name":"web"}},"ports":[{"port":80}],"endpoints":[{"addresses":["%s"]}]}`
	put("/k/services/specs/default/web", `{"kind":"Service","spec":{"clusterIP":"172.21.1.1","ports":[{"port":80}]}}`)
	put("/k/endpointslices/default/web-x", fmt.Sprintf(slice, "172.20.0.1"))
	put("/k/minions/a", `{"kind":"Node","metadata":{"name":"a"},"status":{"addresses":[{"type":"InternalIP","address":"10.62.66.9"}]}}`)
	put("/k/ranges/serviceips", `{"kind":"RangeAllocation","range":"172.21.0.0/16"}`)
	put("/k/secrets/default/db", canary)
	settings := []string{"ETCDCTL_ENDPOINTS=" + endpoints, "STILLPROXY_EXPORT_PREFIX=/k/"}
	expectConverted := func(wanted ...string) {
		t.Helper()
		text := labtest.Stillproxy(t, h, "convert", exportFile(h))
		for _, want := range wanted {
			if !strings.Contains(text, want) {
				t.Errorf("no %s in:\n%s", want, text)
			}
		}
	}

	// This etcdctl changes the slice after each of the script's requests.
	meddler := h.Path("meddler")
	labtest.Check(t, lab.WriteProgram(meddler, fmt.Appendf(nil,
		"#!/bin/sh\netcdctl \"$@\" && etcdctl put /k/endpointslices/default/web-x '"+slice+"' >/dev/null\n", "172.20.0.2")))
	labtest.Check(t, exporter(t, h, append(settings, "STILLPROXY_EXPORT_COMMAND="+meddler)...).Run())
	expectConverted("172.20.0.1", "10.62.66.9", "172.21.0.0/16")
	if strings.Contains(contentOf(t, exportFile(h)), base64.StdEncoding.EncodeToString([]byte(canary))) {
		t.Error("the Secret was fetched")
	}

	labtest.Check(t, os.Chmod(exportFile(h), 0o640), exporter(t, h, settings...).Run())
	expectConverted("172.20.0.2")

	// A write to another key only makes the file young again.
	put("/k/leases/a", "1")
	labtest.Check(t, os.Chtimes(exportFile(h), time.Time{}, time.Unix(1, 0)))
	before := stat(t, exportFile(h))
	labtest.Check(t, exporter(t, h, settings...).Run())
	if after := stat(t, exportFile(h)); !os.SameFile(before, after) || !after.ModTime().After(before.ModTime()) || after.Mode() != 0o640 {
		t.Errorf("same file: %t, modified %v, mode %v", os.SameFile(before, after), after.ModTime(), after.Mode())
	}
	expectOnlyTheExport(t, h)
}

func TestOnlyAWholeValidExportReplacesTheFile(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "flock", "timeout")
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, os.MkdirAll(h.SourceDir(), 0o755))
	objects, asked := fixtures.Path("shop/kubectl.json"), h.Path("asked")
	standIns := 0
	kubectl := func(script string, settings ...string) *lab.Cmd {
		standIns++
		path := h.Path(fmt.Sprint("kubectl", standIns))
		labtest.Check(t, lab.WriteProgram(path, []byte("#!/bin/sh\n"+script+"\n")))
		return exporter(t, h, append([]string{"STILLPROXY_EXPORT_FROM=kubectl", "STILLPROXY_EXPORT_COMMAND=" + path}, settings...)...)
	}
	good := fmt.Sprintf("echo \"$*\" >'%s'; cat '%s'", asked, objects)
	labtest.Check(t, kubectl(good, "STILLPROXY_EXPORT_OPTIONS=--context *").Run())
	if got := contentOf(t, asked); got != "--context * get services,endpointslices,nodes,servicecidrs --all-namespaces --output=json\n" {
		t.Errorf("kubectl was asked: %s", got)
	}
	before, marked := stat(t, exportFile(h)), strings.TrimSuffix(contentOf(t, objects), "}\n")+`,"exportedBy":"stillproxy-export"}`+"\n"
	expectUntouched := func() {
		t.Helper()
		if after := stat(t, exportFile(h)); !after.ModTime().Equal(before.ModTime()) || contentOf(t, exportFile(h)) != marked {
			t.Error("the file was changed")
		}
		expectOnlyTheExport(t, h)
	}

	for _, test := range []struct {
		script, setting, want string
		status                int
	}{
		{script: `echo '{"kind":"List","items":[]}'; exit 1`, want: "kubectl failed", status: 1},
		{script: "head -c 9000 '" + objects + "'", want: "cut short", status: 1},
		{script: "echo '<html>Bad Gateway</html>'", want: "web page", status: 1},
		{script: "true", want: "zero bytes", status: 1},
		{script: "sleep 600", setting: "TIMEOUT=1", want: "not done within 1 s", status: 1},
		{setting: "TIMEOUT=soon", want: "a number of seconds", status: 2},
		{setting: "FROM=curl", want: "use etcdctl or kubectl", status: 2},
		{setting: "COMMAND=no-such-kubectl", want: "is not installed", status: 2},
	} {
		r := kubectl(test.script, "STILLPROXY_EXPORT_"+cmp.Or(test.setting, "OPTIONS=")).Result()
		if r.Code != test.status || !strings.Contains(r.Stderr, test.want) {
			t.Errorf("%s%s: status %d, %s", test.script, test.setting, r.Code, r.Stderr)
		}
		expectUntouched()
	}

	// A run that is stopped cleans up, and after one that is killed the next does.
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		hanging := kubectl("echo '{'; sleep 600")
		labtest.Check(t, hanging.Start())
		labtest.Eventually(t, func() error {
			if draft, _ := os.ReadFile(filepath.Join(h.SourceDir(), ".export.json.tmp")); len(draft) == 0 {
				return os.ErrNotExist
			}
			return nil
		})
		labtest.Check(t, hanging.Process.Signal(signal))
		_ = hanging.Wait()
		if signal == syscall.SIGKILL {
			_ = kubectl("false").Run()
		}
		expectUntouched()
	}
}

func TestNoOtherUserCanHoldUpAnExport(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "flock", "timeout")
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, os.MkdirAll(h.SourceDir(), 0o755))
	// Whoever can read the directory can do this.
	directory, err := os.Open(h.SourceDir())
	labtest.Check(t, err)
	defer directory.Close()
	labtest.Check(t, syscall.Flock(int(directory.Fd()), syscall.LOCK_EX))

	// Runs that overlap take turns, behind a file that only their user can open.
	kubectl := h.Path("kubectl")
	labtest.Check(t, lab.WriteProgram(kubectl, fmt.Appendf(nil, `#!/bin/sh -e
mkdir '%[1]s'
test "$(stat -c %%a:%%u '%[2]s/.export.json.lock')" = 600:0
cat '%[3]s'
rmdir '%[1]s'
`, h.Path("running"), h.SourceDir(), fixtures.Path("shop/kubectl.json"))))
	var runs []*lab.Cmd
	for range 4 {
		run := exporter(t, h, "STILLPROXY_EXPORT_FROM=kubectl", "STILLPROXY_EXPORT_COMMAND="+kubectl)
		labtest.Check(t, run.Start())
		runs = append(runs, run)
	}
	for _, run := range runs {
		labtest.Check(t, run.Wait())
	}
	expectOnlyTheExport(t, h)
}
