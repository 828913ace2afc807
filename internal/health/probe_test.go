package health

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const (
	ample = 30 * time.Second
	brief = 30 * time.Millisecond
)

func planFor(kind services.ProbeType, address fmt.Stringer, path string, timeout time.Duration) plan {
	return plan{subject: subject{kind, netip.MustParseAddrPort(address.String()), path, "", ""}, pace: pace{timeout: timeout}}
}

func expectProbe(t *testing.T, p plan, want string) {
	t.Helper()
	got := "good"
	if err := probe(t.Context(), p, new(sourcePort)); err != nil {
		got = err.Error()
	}
	if !strings.Contains(got, want) || len(got) > 600 {
		t.Errorf("%s probe of %s%s: %q, want %q", p.kind, p.address, p.path, got, want)
	}
}

func TestHTTPProbes(t *testing.T) {
	t.Setenv("HTTP_PROXY", "http://127.0.0.1:1")
	t.Setenv("HTTPS_PROXY", "http://127.0.0.1:1")
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.RequestURI {
		case "/healthz?full=1", "/gr%C3%BC%C3%9F":
		case "/moved":
			http.Redirect(w, r, "/missing", http.StatusFound)
		case "/hints":
			w.WriteHeader(http.StatusEarlyHints)
			w.WriteHeader(http.StatusServiceUnavailable)
		case "/large":
			_, _ = w.Write(make([]byte, 16*maxResponse))
		case "/headers":
			w.Header().Set("Large", strings.Repeat("x", 2*maxResponse))
		case "/hang":
			<-r.Context().Done()
		default:
			http.NotFound(w, r)
		}
	})
	for _, kind := range []services.ProbeType{services.ProbeHTTP, services.ProbeHTTPS} {
		server := httptest.NewUnstartedServer(handler)
		server.Config.ErrorLog = log.New(io.Discard, "", 0)
		if kind == services.ProbeHTTPS {
			server.StartTLS()
		} else {
			server.Start()
		}
		address := server.Listener.Addr()
		for path, want := range map[string]string{
			"/healthz?full=1": "good", "/grüß": "good", "/moved": "good", "/large": "good",
			"/": "HTTP status 404", "/hints": "HTTP status 503", "/headers": "longer than 64 KiB",
		} {
			expectProbe(t, planFor(kind, address, path, ample), want)
		}
		expectProbe(t, planFor(kind, address, "/hang", brief), "no answer within 30ms")
		expectProbe(t, planFor(services.ProbeTCP, address, "", ample), "good")
		server.Close()
		expectProbe(t, planFor(kind, address, "/", ample), "connection refused")
	}
}

func TestEndpointsWordsStayPlainText(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	labtest.Check(t, err)
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\x1b[2J%s\r\n\r\n", strings.Repeat("x", 5000))
			_, _ = io.Copy(io.Discard, conn)
		}
	}()
	expectProbe(t, planFor(services.ProbeHTTP, listener.Addr(), "/", ample), `x1b[2J`)
}

func TestDNSProbes(t *testing.T) {
	for _, c := range []struct {
		want    string
		timeout time.Duration
		edit    func(*dns.Msg)
	}{
		{"good", ample, func(*dns.Msg) {}},
		{"good", ample, func(m *dns.Msg) { m.Rcode = dns.RcodeRefused }},
		{"good", ample, func(m *dns.Msg) { m.SetEdns0(1232, false).Rcode = dns.RcodeBadVers }},
		{"SERVFAIL", ample, func(m *dns.Msg) { m.Rcode = dns.RcodeServerFailure }},
		{"not a DNS reply", ample, func(m *dns.Msg) { m.Response = false }},
		{"no answer", brief, func(m *dns.Msg) { m.Id++ }},
	} {
		// Not at the probe's own address, where it might get the closed port and hear itself.
		conn, err := net.ListenPacket("udp", "127.0.0.2:0")
		labtest.Check(t, err)
		go func() {
			_ = dns.ActivateAndServe(nil, conn, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
				reply := new(dns.Msg).SetReply(query)
				c.edit(reply)
				_ = w.WriteMsg(reply)
			}))
		}()
		expectProbe(t, planFor(services.ProbeDNS, conn.LocalAddr(), "", c.timeout), c.want)
		conn.Close()
		expectProbe(t, planFor(services.ProbeDNS, conn.LocalAddr(), "", ample), "connection refused")
	}
}

func TestRunningOutOfDescriptorsIsAShortage(t *testing.T) {
	var limit syscall.Rlimit
	labtest.Check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	labtest.Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
	err := probe(t.Context(), planFor(services.ProbeTCP, netip.MustParseAddrPort("127.0.0.1:1"), "", ample), new(sourcePort))
	labtest.Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
	if !errors.Is(err, errShortage) {
		t.Errorf("got %v", err)
	}
}

func TestProbesLeaveLittleInConntrack(t *testing.T) {
	labtest.NeedTools(t, "conntrack")
	labtest.EachBackendInside(t, func(t *testing.T, _ lab.Backend) {
		run := func(name string, args ...string) string {
			out, err := exec.Command(name, args...).Output()
			labtest.Check(t, err)
			return string(out)
		}
		for _, tool := range []string{"iptables", "ip6tables"} {
			for _, protocol := range []string{"tcp", "udp"} {
				run(tool, "-A", "INPUT", "-p", protocol, "--dport", "81", "-m", "conntrack", "--ctstate", "NEW", "-j", "DROP")
			}
		}
		listener, err := net.Listen("tcp", ":80")
		labtest.Check(t, err)
		defer listener.Close()
		repeat := func(kind services.ProbeType, host string, number uint16, timeout time.Duration, want error) {
			p, port := planFor(kind, netip.AddrPortFrom(netip.MustParseAddr(host), number), "", timeout), new(sourcePort)
			for range 10 {
				if err := probe(t.Context(), p, port); !errors.Is(err, want) {
					t.Fatalf("probe of %s: %v", p.address, err)
				}
			}
		}
		for family, host := range map[string]string{"ipv4": "127.0.0.1", "ipv6": "::1"} {
			repeat(services.ProbeTCP, host, 80, ample, nil)
			repeat(services.ProbeTCP, host, 81, brief, errSilent)
			repeat(services.ProbeDNS, host, 81, brief, errSilent)
			table := run("conntrack", "-L", "-f", family)
			if strings.Count(table, " SYN_SENT ") > 2 || strings.Count(table, "udp ") != 1 || strings.Contains(table, "_WAIT ") {
				t.Errorf("conntrack holds:\n%s", table)
			}
		}
	})
}

func TestSendAndExpect(t *testing.T) {
	const password = "AUTH hunter2\r\n"
	for name, c := range map[string]struct {
		send, expect string
		reply        []string // segments, after which the connection stays open
		want         string
	}{
		"a banner":                {"", "220 ", []string{"220 ready"}, "good"},
		"send alone":              {password, "", nil, "good"},
		"several segments":        {password, "role:master", []string{"+OK\r\nro", "le:", "master"}, "good"},
		"a wrong reply, held":     {password, "role:master", []string{"role:slave"}, `wrong reply of 10 bytes, expected "role:master"`},
		"a quoted password":       {password, "+OK", []string{"-ERR " + password}, "wrong reply of 19 bytes"},
		"a reply stays text":      {"", "220 ", []string{"\x1b[2J\n\xff"}, `wrong reply "\x1b[2J\n\xff", expected "220 "`},
		"expect is no pattern":    {"", "a.c", []string{"abc"}, "wrong reply"},
		"the read is bounded":     {"", "end", []string{strings.Repeat("x", maxResponse), "end"}, `wrong reply "xxx`},
		"silence is no bad reply": {password, "+OK", nil, "no answer within"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			labtest.Check(t, err)
			defer listener.Close()
			got := make(chan string, 1)
			go func() {
				conn, err := listener.Accept()
				if err != nil {
					return
				}
				defer conn.Close()
				request := make([]byte, len(c.send))
				_, _ = io.ReadFull(conn, request)
				got <- string(request)
				for _, segment := range c.reply {
					_, _ = io.WriteString(conn, segment)
					time.Sleep(brief)
				}
				<-t.Context().Done()
			}()
			p := planFor(services.ProbeTCP, listener.Addr(), "", ample)
			p.send, p.want = services.Secret(c.send), c.expect
			if c.want != "good" {
				p.timeout = 2 * time.Second
			}
			expectProbe(t, p, c.want)
			if request := <-got; request != c.send {
				t.Errorf("the server got %q", request)
			}
		})
	}
}

func TestUDPProbes(t *testing.T) {
	server, err := net.ListenPacket("udp", "127.0.0.1:0")
	labtest.Check(t, err)
	defer server.Close()
	go func() {
		for request := make([]byte, 100); ; {
			n, client, err := server.ReadFrom(request)
			if err != nil {
				return
			}
			if string(request[:n]) != "hush" {
				_, _ = server.WriteTo(request[:n], client)
			}
		}
	}()
	ask := func(send services.Secret, expect string, timeout time.Duration, want string) {
		p := planFor(services.ProbeUDP, server.LocalAddr(), "", timeout)
		p.send, p.want = send, expect
		expectProbe(t, p, want)
	}
	ask("", "", ample, "good")
	ask("ping", "", ample, "good")
	ask("ping", "in", ample, "good")
	ask("ping", "pong", time.Second, "wrong reply")
	ask("hush", "", brief, "no answer within")
	server.Close()
	ask("ping", "", ample, "connection refused")
}
