package pull

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services/tomlfile"
)

func text(revision int, checked time.Time) string {
	return fmt.Sprintf("# Published by stillproxy. Source checked at %s.\n[cluster]\nsource_revision = %d\n"+
		"[services.web]\ncluster_ip = \"10.0.0.1\"\nports = [80]\n# End of the published file.\n", checked.UTC().Format(time.RFC3339), revision)
}

// master serves a file as nginx does, with an ETag of its second and its size.
type master struct {
	sync.Mutex
	skew             time.Duration // of its clock
	text             string
	modified         time.Time
	broken           http.HandlerFunc
	requests, bodies int
}

func (m *master) change(change func()) { m.Lock(); defer m.Unlock(); change() }

func (m *master) publish(revision int) {
	m.change(func() { m.modified = time.Now().Add(m.skew); m.text = text(revision, m.modified) })
}

func (m *master) counts() (requests, bodies int) {
	m.change(func() { requests, bodies = m.requests, m.bodies })
	return requests, bodies
}

func (m *master) fail(h http.HandlerFunc) { m.change(func() { m.broken = h }) }

func (m *master) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.Lock()
	m.requests++
	if broken := m.broken; broken != nil {
		m.Unlock()
		broken(w, r)
		return
	}
	defer m.Unlock()
	tag := fmt.Sprintf(`"%x-%x"`, m.modified.Unix(), len(m.text))
	w.Header().Set("Date", time.Now().Add(m.skew).UTC().Format(http.TimeFormat))
	w.Header().Set("Last-Modified", m.modified.UTC().Format(http.TimeFormat))
	w.Header().Set("ETag", tag)
	if r.Header.Get("If-None-Match") == tag {
		w.WriteHeader(http.StatusNotModified)
		return
	}
	m.bodies++
	_, _ = io.WriteString(w, m.text)
}

// pipes is a listener in memory, so that a test runs on synctest's clock.
type pipes chan net.Conn

func (p pipes) Addr() net.Addr { return &net.TCPAddr{} }
func (p pipes) Close() error   { close(p); return nil }
func (p pipes) Accept() (net.Conn, error) {
	if conn, open := <-p; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

type node struct {
	t    *testing.T
	path string
	stop func()

	sync.Mutex
	log bytes.Buffer
}

func (n *node) Write(p []byte) (int, error) { n.Lock(); defer n.Unlock(); return n.log.Write(p) }
func (n *node) logged() string              { n.Lock(); defer n.Unlock(); return n.log.String() }

func startNode(t *testing.T, path string, masters ...*master) *node {
	n, o := &node{t: t, path: path}, Options{To: path, Interval: time.Second, Timeout: 20 * time.Second, AllowHTTP: true}
	mux, listener := http.NewServeMux(), make(pipes)
	for i, m := range masters {
		o.URLs = append(o.URLs, fmt.Sprintf("http://me:SECRET@master.invalid/%d?token=SECRET", i))
		mux.Handle(fmt.Sprint("/", i), m)
	}
	p, err := New(o, slog.New(slog.NewTextHandler(n, nil)))
	labtest.Check(t, err)
	p.client.Transport.(*http.Transport).DialContext = func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		listener <- far
		return near, nil
	}
	server := &http.Server{Handler: mux}
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { _ = server.Serve(listener) }()
	go func() { done <- p.Run(ctx) }()
	n.stop = sync.OnceFunc(func() {
		cancel()
		labtest.Check(t, <-done)
		synctest.Wait()
		labtest.Check(t, server.Close())
		if strings.Contains(n.logged(), "SECRET") {
			t.Errorf("the log holds the password:\n%s", n.logged())
		}
	})
	t.Cleanup(n.stop)
	return n
}

// expect lets synctest's time pass, and checks the file.
func (n *node) expect(after time.Duration, revision int) {
	n.t.Helper()
	time.Sleep(after)
	synctest.Wait()
	if got, err := os.ReadFile(n.path); !bytes.Contains(got, fmt.Appendf(nil, "source_revision = %d\n", revision)) {
		n.t.Fatalf("want revision %d, got %.200s (%v)\n%s", revision, got, err, n.logged())
	}
}

func (n *node) expectWarnings(want ...string) {
	n.t.Helper()
	for _, w := range want {
		if !strings.Contains(n.logged(), w) || strings.Count(n.logged(), "level=WARN") != len(want) {
			n.t.Errorf("want only the warnings %q, got\n%s", want, n.logged())
		}
	}
}

func scratch(t *testing.T) string { return filepath.Join(t.TempDir(), "services.toml") }

func TestTwoExportsWithOneETagAreBothSeen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &master{}
		m.publish(10)
		n := startNode(t, scratch(t), m)
		n.expect(100*time.Millisecond, 10)
		m.publish(11)
		n.expect(time.Second, 11)
		n.expect(time.Minute, 11)
		if requests, bodies := m.counts(); requests < 60 || requests > 83 || bodies > 6 {
			t.Errorf("a quiet minute took %d requests and %d downloads", requests, bodies)
		}
		labtest.Check(t, os.Remove(n.path))
		n.expect(time.Second, 11)
		// A third export of that second, which a copy with its time brings late.
		m.change(func() { m.text = text(12, m.modified) })
		n.expect(31*time.Second, 12)
	})
}

func TestABadAnswerLeavesTheFileAndIsLoggedOnce(t *testing.T) {
	saying := func(body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) }
	}
	newer := text(2, time.Now())
	var bomb bytes.Buffer
	packer, _ := gzip.NewWriterLevel(&bomb, gzip.BestSpeed)
	_, err := packer.Write(make([]byte, tomlfile.MaxSize+1))
	labtest.Check(t, err, packer.Close())
	for want, broken := range map[string]http.HandlerFunc{
		"404 Not Found":        http.NotFound,
		"302 Found":            http.RedirectHandler("/elsewhere", http.StatusFound).ServeHTTP,
		"not a published file": saying("<html>Please log in</html>"),
		"convert --publish":    saying("[services.web]\ncluster_ip = 'None'\n"),
		"cut short":            saying(newer[:strings.Index(newer, "[services")]),
		"is not valid":         saying(strings.Replace(newer, "[80]", "[80", 1)),
		"cut off": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", "9999")
			saying(newer)(w, r)
		},
		"past the limit": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", r.Header.Get("Accept-Encoding"))
			_, _ = w.Write(bomb.Bytes())
		},
		"no complete answer within 20s": func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			m := &master{}
			m.publish(1)
			n := startNode(t, scratch(t), m)
			n.expect(time.Millisecond, 1)
			m.fail(broken)
			n.expect(30*time.Second, 1)
			n.expectWarnings(want)
			if requests, _ := m.counts(); requests > 8 {
				t.Errorf("%s: %d requests", want, requests)
			}
			m.publish(3)
			m.fail(nil)
			n.expect(30*time.Second, 3)
			if entries, _ := os.ReadDir(filepath.Dir(n.path)); len(entries) != 1 || !strings.Contains(n.logged(), "works again") {
				t.Errorf("%s: files %v, log\n%s", want, entries, n.logged())
			}
		})
	}
}

func stall(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func TestAStalledMasterCostsNothingAndAStoppedOneTakesNoNodeBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := &master{skew: -time.Hour}, &master{skew: time.Hour}
		a.publish(10)
		b.fail(stall)
		n := startNode(t, scratch(t), b, a)
		n.expect(time.Millisecond, 10)
		a.publish(11)
		n.expect(time.Second, 11)
		b.fail(nil)
		b.publish(12)
		n.expect(25*time.Second, 12)

		// b's export stops, and a dies so soon after that b's file still looks new.
		b.publish(12)
		a.publish(13)
		n.expect(time.Second, 13)
		a.fail(stall)
		n.expect(2*time.Second, 13)
		n.stop()
		n = startNode(t, n.path, a, b)
		n.expect(time.Hour, 13)
	})
}

func TestAfterARestoreTheRenewedFileWins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stopped, restored := &master{skew: time.Hour}, &master{}
		stopped.publish(900)
		restored.publish(900)
		n := startNode(t, scratch(t), stopped, restored)
		for range 3 {
			n.expect(11*time.Second, 900)
			restored.publish(50)
		}
		n.expect(time.Second, 50)
		n.expect(time.Hour, 50)
		n.expectWarnings("as after an etcd restore", "no longer being renewed")
	})
}

func TestTheFileIsAsOldAsItsExportWhateverTheServerSays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &master{skew: 24 * time.Hour}
		m.publish(1)
		exported := time.Now()
		time.Sleep(time.Hour)
		n := startNode(t, scratch(t), m)
		expectTime := func(want time.Time) {
			t.Helper()
			n.expect(time.Minute, 1)
			if info, _ := os.Stat(n.path); info.ModTime().Sub(want).Abs() > time.Second {
				t.Errorf("the file's time is %v, want %v", info.ModTime(), want)
			}
		}
		expectTime(exported)
		// Someone copies the old file onto the server again.
		m.change(func() { m.modified = time.Now().Add(m.skew) })
		expectTime(exported)
		m.publish(1)
		expectTime(time.Now())
		// Another program's file has only the time that the server gives it.
		for range 2 {
			m.change(func() { m.text, m.modified = "cluster.source_revision = 1\n", time.Now().Add(m.skew) })
			expectTime(time.Now())
		}
	})
}

func TestOnceVerifiesTheCertificate(t *testing.T) {
	var password atomic.Value
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, given, _ := r.BasicAuth()
		password.Store(given)
		_, _ = io.WriteString(w, text(5, time.Now()))
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	n, authority := &node{t: t, path: scratch(t)}, filepath.Join(t.TempDir(), "ca.crt")
	labtest.Check(t, os.WriteFile(authority, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	once := func(authority string) error {
		url := strings.Replace(server.URL, "//", "//me:SECRET@", 1)
		p, err := New(Options{URLs: []string{url}, To: n.path, Once: true, Timeout: time.Minute, CACert: authority}, slog.New(slog.NewTextHandler(n, nil)))
		labtest.Check(t, err)
		return p.Run(t.Context())
	}
	if err := once(""); err == nil || password.Load() != nil {
		t.Errorf("an unknown server was asked: %v", err)
	}
	n.expectWarnings("--cacert")
	labtest.Check(t, once(authority))
	if _, err := os.Stat(n.path); err != nil || password.Load() != "SECRET" || strings.Contains(n.logged(), "SECRET") {
		t.Errorf("%v, password %v, log\n%s", err, password.Load(), n.logged())
	}
}

// No request is made.
func TestWhichURLsAreTaken(t *testing.T) {
	for url, want := range map[string]string{
		"https://master.invalid/a":              "",
		"http://127.0.0.1:8008/a":               "",
		"HTTP://[::1]/a":                        "",
		"http://localhost/a":                    "",
		"http://me:SECRET@master.invalid/a":     "--allow-http",
		"http://127.0.0.1.invalid/a":            "--allow-http",
		"ftp://me:SECRET@master.invalid/a":      "not valid",
		"me:SECRET@master.invalid/a":            "not valid",
		"https://me:SECRET/x@master.invalid/a":  "percent-encoded",
		"https://me:12/SECRET@master.invalid/a": "percent-encoded",
	} {
		_, err := newServer(1, url, false)
		if got := fmt.Sprint(err); (err == nil) != (want == "") || !strings.Contains(got, want) || strings.Contains(got, "SECRET") {
			t.Errorf("%s: %v", url, err)
		}
	}
}

func TestURLsMayBeJoinedByCommasAsEtcdctlsAre(t *testing.T) {
	p, err := New(Options{URLs: []string{"https://a/x,y,https://b/x,", "https://c/x"}, To: filepath.Join(t.TempDir(), "a.toml")}, slog.Default())
	if err != nil {
		t.Fatal(err)
	}
	var urls []string
	for _, s := range p.servers {
		urls = append(urls, s.url)
	}
	if got := strings.Join(urls, " "); got != "https://a/x,y https://b/x https://c/x" {
		t.Errorf("the servers are %s", got)
	}
}

func TestACheckPasswordIsKeptFromOtherUsers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &master{}
		m.publish(10)
		n := startNode(t, scratch(t), m)
		n.expect(time.Second, 10)
		const check = "[80]\nhealth_check = { type = \"tcp\", send = \"AUTH hunter2\" }\n"
		m.change(func() { m.modified = time.Now(); m.text = strings.Replace(text(11, m.modified), "[80]\n", check, 1) })
		n.expect(2*time.Second, 11)
		if info, err := os.Stat(n.path); err != nil || info.Mode() != 0o640 {
			t.Errorf("got %v, %v", info, err)
		}
	})
}
