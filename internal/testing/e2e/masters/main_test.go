package masters

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"stillproxy/internal/control"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// inLab runs a test in a cluster of its own, on each back end.
func inLab(t *testing.T, test func(t *testing.T, l *lab.Lab)) {
	t.Parallel()
	labtest.NeedTools(t, "dig", "curl", "getent", "unshare")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		test(t, labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true}))
	})
}

// quickly is the pace of checks here: often, yet patient with a busy machine.
const quickly = `interval = "100ms", timeout = "1s"`

// silence makes a host drop all that comes from the network, as a dead machine does.
func silence(t *testing.T, h *lab.Host) (revive func()) {
	labtest.Shell(t, h, "iptables -w -t raw -A PREROUTING -i eth0 -j DROP")
	return func() { labtest.Shell(t, h, "iptables -w -t raw -D PREROUTING -i eth0 -j DROP") }
}

// serveHTTP answers on a port of a host.
func serveHTTP(t testing.TB, h *lab.Host, port int, secure bool, handler http.HandlerFunc) {
	listener, err := h.Listen("tcp", fmt.Sprint(":", port))
	labtest.Check(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)}}
	if secure {
		server.TLS = &tls.Config{Certificates: []tls.Certificate{cheapCertificate(t)}}
		server.StartTLS()
	} else {
		server.Start()
	}
	t.Cleanup(func() { server.Config.Close() })
}

// cheapCertificate lets one core stand in for thousands of servers, which httptest's RSA key does not.
func cheapCertificate(t testing.TB) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	labtest.Check(t, err)
	blank := new(x509.Certificate)
	signed, err := x509.CreateCertificate(rand.Reader, blank, blank, key.Public(), key)
	labtest.Check(t, err)
	return tls.Certificate{Certificate: [][]byte{signed}, PrivateKey: key}
}

func saysName(h *lab.Host) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, h.Name) }
}

// serveDNS answers every name on a port of a host: for A with the host's
// address, and for TXT with its name.
func serveDNS(t *testing.T, h *lab.Host, port int) (stop func()) {
	address := fmt.Sprint(":", port)
	packets, err := h.ListenPacket("udp4", address)
	labtest.Check(t, err)
	listener, err := h.Listen("tcp4", address)
	labtest.Check(t, err)
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply, q := new(dns.Msg).SetReply(query), query.Question[0]
		reply.RecursionAvailable = true
		switch header := (dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: q.Qclass}); q.Qtype {
		case dns.TypeA:
			reply.Answer = []dns.RR{&dns.A{Hdr: header, A: h.IP.AsSlice()}}
		case dns.TypeTXT:
			reply.Answer = []dns.RR{&dns.TXT{Hdr: header, Txt: []string{h.Name}}}
		}
		_ = w.WriteMsg(reply)
	})
	go func() { _ = dns.ActivateAndServe(nil, packets, handler) }()
	go func() { _ = dns.ActivateAndServe(listener, nil, handler) }()
	stop = func() { packets.Close(); listener.Close() }
	t.Cleanup(stop)
	return stop
}

// distinct joins the different lines of a text, in order.
func distinct(text string) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	slices.Sort(lines)
	return strings.Join(slices.Compact(lines), ", ")
}

// dig runs dig +short. The arguments must name the server.
func dig(h *lab.Host, args string) string {
	result := h.Command("dig", strings.Fields("-r +short +time=10 +tries=2 "+args)...).Result()
	if result.Code != 0 {
		return "no answer"
	}
	return distinct(result.Stdout)
}

func same(what, got, want string) error {
	if got != want {
		return fmt.Errorf("%s: %q, want %q", what, got, want)
	}
	return nil
}

func expectDig(t *testing.T, h *lab.Host, args, want string) {
	t.Helper()
	if err := same(h.Name+": dig "+args, dig(h, args), want); err != nil {
		t.Error(err)
	}
}

func awaitDig(t *testing.T, h *lab.Host, args, want string) {
	t.Helper()
	labtest.Eventually(t, func() error { return same(h.Name+": dig "+args, dig(h, args), want) })
}

// withResolvConf returns a script that runs a command in a mount namespace of
// its own, where the file is /etc/resolv.conf.
func withResolvConf(file, command string) string {
	return fmt.Sprintf(`exec unshare --mount --propagation private sh -ec 'mount --bind "$0" /etc/resolv.conf; exec "$@"' %q %s`, file, command)
}

func writeFile(t testing.TB, path, text string) string {
	labtest.Check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func expectIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// report returns what "status --json" says, of one service if it is named.
func report(t testing.TB, h *lab.Host, service ...string) (r control.Report) {
	t.Helper()
	result := h.Stillproxy(append([]string{"status", "--json"}, service...)...)
	if err := json.Unmarshal([]byte(result.Stdout), &r); err != nil {
		t.Fatal(err, result.Err)
	}
	return r
}

// verdicts returns the health of a service's endpoints, in the order of their addresses as text.
func verdicts(t *testing.T, h *lab.Host, service string) string {
	t.Helper()
	endpoints := report(t, h, service).Services[0].Endpoints
	slices.SortFunc(endpoints, func(a, b control.Endpoint) int { return strings.Compare(a.Address, b.Address) })
	var states []string
	for _, e := range endpoints {
		states = append(states, e.Health)
	}
	return strings.TrimSpace(strings.Join(states, " "))
}

func awaitVerdicts(t *testing.T, h *lab.Host, service, want string) {
	t.Helper()
	labtest.Eventually(t, func() error { return same("health of "+service, verdicts(t, h, service), want) })
}
