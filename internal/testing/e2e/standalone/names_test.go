package standalone

import (
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func webAt(endpoints string) string {
	return "[services.web]\ncluster_ip = '172.21.1.1'\nports = [{ port = 80, target_port = 8080 }]\nendpoints = [" + endpoints + "]\n"
}

func TestAHostNameIsFollowedAndItsLastAnswerKept(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node := l.NodeA
		server := newNameServer(t, node, map[string]string{"web.lan": "172.20.10.66 172.20.10.130 fd00:20:64::66"})
		labtest.Check(t, node.WriteSource("web.toml", webAt("'172.20.10.66'")))
		daemon := labtest.Start(t, node)

		traffic := l.A2.StartTraffic(web, time.Millisecond)
		labtest.Check(t, node.WriteSource("web.toml", webAt("'web.lan'")))
		labtest.Await(t, l.A2, web, "a1 b1")
		labtest.Check(t, traffic.Stop().Err())
		before := revision(t, node)
		expect(t, node, "status web", 0, "web.lan", "2 of 2 in use", "!warning")

		await(t, node, "history", 0, "web.lan")

		server.set("web.lan", "172.20.10.131 127.0.1.1")
		labtest.Await(t, l.A2, web, "b2")
		await(t, node, "status", 0, "cannot reach 127.0.1.1")
		await(t, node, "history", 0, "resolved", "web.lan 172.20.10.66, 172.20.10.130", "→ 172.20.10.131")
		labtest.Check(t, daemon.Stop())

		server.set("web.lan", "SERVFAIL")
		labtest.Start(t, node)
		await(t, node, "status", 0, "last valid answer is used", before)
		labtest.Expect(t, l.A2, web, "b2")
		expect(t, node, "diff", 0)
		expect(t, node, "explain web", 0, "172.20.10.131", "!differ")

		labtest.Check(t, node.WriteSource("web.toml", webAt("'wbe.lan'")))
		await(t, node, "status web", 1, "wbe.lan gets no traffic", "no such host")
		labtest.Expect(t, l.A2, web, "b2")
		expect(t, node, "diff", 0)
		expect(t, node, "doctor", 1, "wbe.lan")
	})
}

func TestCommandsLookUpOnceAndCheckNever(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node := l.NodeA
		server := newNameServer(t, node, map[string]string{"web.lan": "172.20.10.130"})
		labtest.Check(t, node.WriteSource("web.toml", webAt("'web.lan:9000', 'gone.lan'")))
		if expect(t, node, "check", 0, "!warning"); server.questions() > 0 {
			t.Error("check asked DNS")
		}
		expect(t, node, "render", 0, "172.20.10.130", "gone.lan gets no traffic")
		expect(t, node, "apply", 0, "gone.lan gets no traffic")
		server.set("web.lan", "")
		expect(t, node, "apply", 0, "last valid answer is used", "up to date")
		labtest.Expect(t, l.A1, web, "b1:9000/kept")
		labtest.Check(t, node.WriteSource("web.toml", webAt("'gone.lan'")))
		expect(t, node, "apply", 1, "error: ", "gone.lan gets no traffic", "keeps its earlier endpoints")
		labtest.Expect(t, l.A1, web, "b1:9000/kept")
	})
}

func TestAServiceNeedsNoClusterIP(t *testing.T) {
	const file = `
[services.web]
external_ips = ["192.0.2.10"]
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.66", "172.20.10.130"]
[services.dual]
ports = [{ name = "a", port = 80, target_port = 8080, node_port = 30080 }, { name = "unserved", port = 81 }]
endpoints = ["172.20.10.130", "fd00:20:128::131"]
[services.empty]
external_ips = ["192.0.2.11"]
ports = [80]
`
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		node := l.NodeA
		labtest.Check(t, node.WriteSource("web.toml", file), node.WriteSettings(lab.Ranges+withDNS), node.LiftICMPLimits())
		daemon := labtest.Start(t, node)
		serves := func() {
			t.Helper()
			labtest.Expect(t, l.Outside, lab.TCP("192.0.2.10:80"), "a1 b1")
			labtest.Expect(t, l.Outside, lab.TCP("10.62.66.223:30080"), "b1")
			labtest.Expect(t, l.Outside, lab.TCP("[fd00:62::223]:30080"), "b2")
			labtest.Expect(t, l.Outside, lab.TCP("192.0.2.11:80"), "refused")
		}
		serves()
		expect(t, node, "status", 0, "192.0.2.10", "node ports only", "port 81/tcp is not served", "!headless")
		expect(t, node, "status web", 0, "2 of 2 in use", "TOTAL")
		expect(t, node, "status dual", 0, "2 of 2 in use", "TOTAL")
		expect(t, node, "explain web", 0, "192.0.2.10:80", "172.20.10.130")
		expect(t, node, "explain dual", 0, ":30080", "172.20.10.130")
		expect(t, node, "diff", 0)
		expect(t, node, "doctor", 0)
		if got := lookUp(t, l.A1, "web"); got != "192.0.2.10" {
			t.Errorf("DNS gives %q", got)
		}
		labtest.Check(t, node.WriteSource("other.toml", "[services.other]\nports = [{ port = 1, node_port = 30080 }]"))
		await(t, node, "status", 1, "already used by default/dual")

		// With the state lost and the file broken, the kernel's rules are all there is.
		labtest.Check(t, daemon.Stop(), os.RemoveAll(node.StateDir()), node.WriteSource("web.toml", "[oops"), node.WriteSource("other.toml", "[services.other]\ncluster_ip = '172.21.1.9'\nports = 80"))
		labtest.Start(t, node)
		serves()
	})
}

// serveAPI answers its health path only under the service's name.
func serveAPI(t *testing.T, h *lab.Host) (status *atomic.Int32) {
	t.Helper()
	h.Echo.Stop()
	status = new(atomic.Int32)
	status.Store(http.StatusNoContent)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path != "/healthz":
			_, _ = io.WriteString(w, h.Name)
		case r.Host != "api.example.org" || r.TLS.ServerName != r.Host:
			w.WriteHeader(http.StatusNotFound)
		default:
			w.WriteHeader(int(status.Load()))
		}
	}))
	listener, err := h.Listen("tcp", ":8443")
	labtest.Check(t, err, server.Listener.Close())
	server.Listener, server.Config.ErrorLog = listener, log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return status
}

func TestAHighlyAvailableServiceFromOneFile(t *testing.T) {
	const file = `
[announce]
addresses = ["10.62.66.100", "10.62.66.112/28"]
peers = ["10.62.66.223", "10.62.66.224"]
key_file = "announce.key"

[services.api]
external_ips = ["10.62.66.100"]
ports = [{ port = 443, target_port = 8443 }]
endpoints = ["api1.lan", "api2.lan"]
health_check = { type = "https", path = "/healthz", host = "api.example.org", expect_status = [200, 204] }
`
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		second, err := l.AddHost("api2", 51)
		labtest.Check(t, err)
		serveAPI(t, l.Master)
		status := serveAPI(t, second)
		for _, node := range []*lab.Host{l.NodeA, l.NodeB} {
			newNameServer(t, node, map[string]string{"api1.lan": "10.62.66.254 fd00:62::254", "api2.lan": "10.62.66.51"})
			labtest.Check(t, os.WriteFile(node.Path("announce.key"), []byte("a secret for the lab\n"), 0o600), node.WriteSettings(file), node.SetSysctls("net.ipv4.ip_forward=0"))
			labtest.Start(t, node)
		}
		client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{
			DialContext: l.Outside.DialContext, DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
		}}
		ask := func() (string, error) {
			response, err := client.Get("https://10.62.66.100/")
			if err != nil {
				return "", err
			}
			defer response.Body.Close()
			name, err := io.ReadAll(response.Body)
			return string(name), err
		}
		sample := func() (names string) {
			for range 30 {
				name, err := ask()
				labtest.Check(t, err)
				names += name + " "
			}
			return names
		}
		labtest.Eventually(t, func() error { _, err := ask(); return err })
		if got := sample(); !strings.Contains(got, "master") || !strings.Contains(got, "api2") {
			t.Errorf("answers came from %s", got)
		}
		await(t, l.NodeA, "status", 0, "!warning")
		expect(t, l.NodeA, "doctor", 0)
		status.Store(http.StatusFound)
		for _, node := range []*lab.Host{l.NodeA, l.NodeB} {
			await(t, node, "status api", 0, "1 of 2 in use", "HTTP status 302, expected 200, 204")
		}
		if got := sample(); strings.Contains(got, "api2") {
			t.Errorf("answers came from %s", got)
		}
	})
}
