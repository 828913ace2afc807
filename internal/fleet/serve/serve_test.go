package serve

import (
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func text(revision int) []byte {
	return fmt.Appendf(nil, "# Published by stillproxy. Source checked at 2026-01-02T15:04:05Z.\n[cluster]\nsource_revision = %d\n# End\n", revision)
}

func start(t *testing.T, o Options) *Server {
	o.Listen = "127.0.0.1:0"
	s, err := Start(o, slog.New(slog.DiscardHandler))
	labtest.Check(t, err)
	t.Cleanup(func() { _ = s.Close() })
	s.Set(text(1))
	return s
}

// get fetches the file over a new connection.
func get(s *Server, config *tls.Config) error {
	client := http.Client{Timeout: lab.Patience, Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	response, err := client.Get(s.URL)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); string(body) != string(text(1)) || !response.Uncompressed {
		return fmt.Errorf("got %q (%w), with gzip: %v", body, err, response.Uncompressed)
	}
	return nil
}

func TestAnswers(t *testing.T) {
	old := "If-None-Match: " + tagOf(text(1)).String()
	// The file changes after 3 s.
	for _, c := range []struct {
		request         string
		status, seconds int
		body            []byte
	}{
		{"GET /services.toml", 200, 0, text(1)},
		{"GET /services.toml\nAccept-Encoding: gzip;q=0", 200, 0, text(1)},
		{"GET /services.toml\nPrefer: wait=9", 200, 0, text(1)},
		{"GET /services.toml\n" + old, 304, 0, nil},
		{"GET /services.toml\nPrefer: wait=2\n" + old, 304, 2, nil},
		{"GET /services.toml\nPrefer: wait=-1\n" + old, 304, 0, nil},
		{"GET /services.toml\nPrefer: respond-async, WAIT = 99999999999999999999\n" + old, 200, 3, text(2)},
		{"GET /", 404, 0, nil},
		{"GET /services.toml/x", 404, 0, nil},
		{"GET /debug/pprof/", 404, 0, nil},
		{"PUT /services.toml", 405, 0, nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			s, lines := New(), strings.Split(c.request, "\n")
			s.Set(text(1))
			defer time.AfterFunc(3*time.Second, func() { s.Set(text(2)) }).Stop()
			method, target, _ := strings.Cut(lines[0], " ")
			r, w, began := httptest.NewRequest(method, target, nil), httptest.NewRecorder(), time.Now()
			for _, line := range lines[1:] {
				name, value, _ := strings.Cut(line, ": ")
				r.Header.Set(name, value)
			}
			s.ServeHTTP(w, r)
			if w.Code != c.status || int(time.Since(began).Seconds()) != c.seconds || c.body != nil && w.Body.String() != string(c.body) {
				t.Errorf("%s: %d after %v: %s", c.request, w.Code, time.Since(began), w.Body)
			}
		})
	}
}

func TestThereIsNoFileBeforeTheFirstAndEachIsCompressedOnce(t *testing.T) {
	s, w := New(), httptest.NewRecorder()
	s.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	if w.Code != http.StatusServiceUnavailable {
		t.Errorf("the answer is %d", w.Code)
	}
	s.Set(text(1))
	if v := s.current.Load(); &v.gzipped()[0] != &v.gzipped()[0] { //nolint:staticcheck // two calls
		t.Error("it is compressed twice")
	}
}

// All are refused before anything listens.
func TestBadOptions(t *testing.T) {
	for o, want := range map[Options]string{
		{Listen: ":0"}:                               "--allow-http",
		{Listen: "0.0.0.0:0"}:                        "--allow-http",
		{Listen: "[::]:0"}:                           "--allow-http",
		{Listen: "8008"}:                             "such as :8008",
		{Listen: "127.0.0.1:0", Cert: "a"}:           "give both",
		{Listen: "127.0.0.1:0", ClientCACert: "a"}:   "needs TLS",
		{Listen: "127.0.0.1:0", Cert: "a", Key: "b"}: "no such file",
	} {
		if _, err := Start(o, slog.Default()); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%+v: %v", o, err)
		}
	}
}

// issue makes a new authority, and returns its directory and a node's configuration.
func issue(t *testing.T) (string, *tls.Config) {
	labtest.NeedTools(t, "openssl")
	cmd := exec.Command("bash", labtest.Root("examples/fleet/make-certificates.sh"), "127.0.0.1")
	cmd.Dir = t.TempDir()
	labtest.Check(t, cmd.Run())
	directory := filepath.Join(cmd.Dir, "certificates")
	pair, err := tls.LoadX509KeyPair(directory+"/node.crt", directory+"/node.key")
	labtest.Check(t, err)
	pool, err := ReadAuthorities(directory + "/ca.crt")
	labtest.Check(t, err)
	return directory, &tls.Config{RootCAs: pool, Certificates: []tls.Certificate{pair}}
}

func TestOnlyNodesAreServedAndRenewedCertificatesAreTakenUp(t *testing.T) {
	directory, node := issue(t)
	renewed, renewedNode := issue(t)
	s := start(t, Options{Cert: directory + "/master.crt", Key: directory + "/master.key", ClientCACert: directory + "/ca.crt"})
	labtest.Check(t, get(s, node))
	if get(s, &tls.Config{RootCAs: node.RootCAs}) == nil || get(s, &tls.Config{RootCAs: node.RootCAs, Certificates: renewedNode.Certificates}) == nil {
		t.Error("a stranger got the file")
	}
	renew := func(name string) { labtest.Check(t, os.Rename(renewed+name, directory+name)) }
	renew("/master.crt")
	labtest.Check(t, get(s, node))
	renew("/master.key")
	renew("/ca.crt")
	labtest.Check(t, get(s, renewedNode))
	if get(s, &tls.Config{RootCAs: renewedNode.RootCAs, Certificates: node.Certificates}) == nil {
		t.Error("the old authority still counts")
	}
}

func TestIdleClientsShutOutNobody(t *testing.T) {
	defer func(n uint64) { maxConnections = n }(maxConnections)
	maxConnections = 8
	s := start(t, Options{})
	u, err := url.Parse(s.URL)
	labtest.Check(t, err)
	dial := func(from byte) net.Conn {
		conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, from)}}).Dial("tcp", u.Host)
		labtest.Check(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	node, firstIdle := dial(2), dial(3)
	_, err = fmt.Fprintf(node, "GET %s HTTP/1.0\r\nPrefer: wait=60\r\nIf-None-Match: %s\r\n\r\n", path, tagOf(text(1)))
	labtest.Check(t, err)
	for range 30 {
		_, _ = io.WriteString(dial(3), "GET /serv")
	}
	labtest.Check(t, get(s, nil))
	// It was closed before that answer, and long before its time was up.
	labtest.Check(t, firstIdle.SetReadDeadline(time.Now().Add(5*time.Second)))
	if _, err := firstIdle.Read(make([]byte, 1)); os.IsTimeout(err) {
		t.Error("the limit was passed")
	}
	s.Set(text(2))
	if answer, err := io.ReadAll(node); !strings.HasSuffix(string(answer), string(text(2))) {
		t.Errorf("the node that waited got %q (%v)", answer, err)
	}
}
