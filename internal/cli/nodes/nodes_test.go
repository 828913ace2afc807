package nodes

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const ample = 30 * time.Second

func serve(t *testing.T, handler http.HandlerFunc) Target {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return Target{Address: server.Listener.Addr().String()}
}

// saying is a node whose clock is years behind, and which synced 7 s ago.
func saying(name string, state control.State, revision string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		clock := time.Date(2016, 1, 12, 8, 0, 0, 0, time.UTC)
		w.Header().Set("Date", clock.Format(http.TimeFormat))
		_ = json.NewEncoder(w).Encode(control.Node{Node: name, Version: "1.0", State: state, Revision: revision, LastSync: clock.Add(-7 * time.Second)})
	}
}

func printed(t *testing.T, report *Report) string {
	var text strings.Builder
	out := screen.New(&text)
	report.Print(out, func(control.State) screen.Style { return screen.Plain })
	labtest.Check(t, out.Flush())
	return text.String()
}

func TestAddresses(t *testing.T) {
	targets, err := Parse([]string{" Node-A ", "node-a:10256", "10.0.0.1", "10.0.0.1:80", "fd00::1", "[FD00::1]", "[fd00::1]:80"})
	if got, want := fmt.Sprint(targets), "[{ node-a:10256} { 10.0.0.1:10256} { 10.0.0.1:80} { [fd00::1]:10256} { [fd00::1]:80}]"; got != want || err != nil {
		t.Errorf("got %s, %v", got, err)
	}
	for _, bad := range []string{"", ":80", "a:0", "a:65536", "a:http", "http://a", "a/b", "me@a", "a b", "10.0.0.0/24"} {
		if _, err := Parse([]string{bad}); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestWhichNodesHaveAProblem(t *testing.T) {
	a, b := serve(t, saying("a", control.OK, "new")), serve(t, saying("b", control.OK, "new"))
	behind, degraded := serve(t, saying("c", control.OK, "old")), serve(t, saying("d", control.Degraded, "new"))
	foreign := serve(t, http.NotFound)
	for _, c := range []struct {
		targets      []Target
		expect, want string
		ok           bool
	}{
		{[]Target{a, b}, "", "7s ago\n\n2 of 2 ok, at revision new\n", true},
		{[]Target{a, b}, "new", "2 of 2 ok", true},
		{[]Target{behind, a, b}, "", "\n\nc: revision old differs from new, which most nodes have\n3 nodes, 2 different revisions\n", false},
		{[]Target{behind, a, b}, "old", "\n\na, b: revision new differs from the expected old\n3 nodes, 2 without the expected revision\n", false},
		{[]Target{a, behind}, "", "a: revision new differs from that of other nodes\nc: revision old", false},
		{[]Target{a, degraded}, "", "d: its state is degraded", false},
		{[]Target{a, foreign}, "", "not stillproxy's (HTTP status 404)", false},
	} {
		report := Survey(t.Context(), c.targets, Options{Expect: c.expect, Timeout: ample})
		if text := printed(t, report); report.OK != c.ok || !strings.Contains(text, c.want) {
			t.Errorf("ok: %t\n%swant %q", report.OK, text, c.want)
		}
	}
}

func TestSourceRevisionsAndSettings(t *testing.T) {
	node := func(name string, source int64, settings map[string]string) Target {
		return serve(t, func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(control.Node{Node: name, State: control.OK, Revision: name, SourceRevision: source, Settings: settings})
		})
	}
	a := node("a", 10, map[string]string{"masquerade_all": "true", "stale_after": "off"})
	b := node("b", 12, map[string]string{"masquerade_all": "false\x1b", "stale_after": "off"})
	earlierRelease := node("c", 0, nil)
	for _, c := range []struct {
		targets []Target
		options Options
		want    string
		ok      bool
	}{
		{[]Target{a, b}, Options{AtLeast: 10}, " 12\n\nwarning: masquerade_all differs: false? on b; true on a\n2 of 2 ok, at source revision 10 or later\n", true},
		{[]Target{a, b}, Options{AtLeast: 11}, "\na: source revision 10 is below 11; on the node, run: journalctl -u stillproxy-pull\n2 nodes, 1 behind\n", false},
		{[]Target{a, b}, Options{AtLeast: 10, Expect: "b"}, "a: revision a differs from the expected b", false},
		{[]Target{a, earlierRelease}, Options{AtLeast: 1}, "\n\nc: it has no source revision", false},
	} {
		c.options.Timeout = ample
		report := Survey(t.Context(), c.targets, c.options)
		if text := printed(t, report); report.OK != c.ok || !strings.Contains(text, c.want) {
			t.Errorf("ok: %t\n%swant %q", report.OK, text, c.want)
		}
	}
}

func TestAnswersAreUntrusted(t *testing.T) {
	good := serve(t, saying("good", control.OK, "new"))
	report := Survey(t.Context(), []Target{
		serve(t, saying("a\x1b[2J\n\tb\u202e"+strings.Repeat("x", 1000), "o\rk", "\x9b")),
		serve(t, saying(strings.Repeat("x", 4*maxAnswer), control.OK, "new")),
		serve(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "{}") }),
		serve(t, http.RedirectHandler("http://"+good.Address+"/node", http.StatusFound).ServeHTTP),
	}, Options{Timeout: ample})
	if text := printed(t, report); strings.ContainsAny(text, "\x1b\r\t\u202e") || len(text) > 2000 {
		t.Errorf("got %q", text)
	}
	for _, row := range report.Nodes[1:] {
		if row.State != Down {
			t.Errorf("got %+v", row)
		}
	}
}

func TestWaitEndsWhenAllIsWell(t *testing.T) {
	var rounds atomic.Int32
	late := serve(t, func(w http.ResponseWriter, r *http.Request) {
		saying("a", control.OK, fmt.Sprint("r", rounds.Add(1)))(w, r)
	})
	if report := Survey(t.Context(), []Target{late}, Options{Expect: "r2", Wait: ample, Timeout: ample}); !report.OK || rounds.Load() != 2 {
		t.Errorf("after %d rounds:\n%s", rounds.Load(), printed(t, report))
	}
}

func TestNodeIsNotShownByWhatItLastSaid(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var rounds atomic.Int32
		dying := func(context.Context, string, string) (net.Conn, error) {
			if rounds.Add(1) > 1 {
				return nil, syscall.ECONNREFUSED
			}
			client, server := net.Pipe()
			go func() {
				defer server.Close()
				_, _ = http.ReadRequest(bufio.NewReader(server))
				fmt.Fprint(server, "HTTP/1.0 200 OK\r\n\r\n", `{"node": "a", "state": "ok", "revision": "old"}`)
			}()
			return client, nil
		}
		targets, options := []Target{{Address: "a:10256"}}, Options{Expect: "new", Timeout: ample, dial: dying}
		if row := Survey(t.Context(), targets, options).Nodes[0]; row.Revision != "old" {
			t.Fatalf("alive, it is %+v", row)
		}
		rounds.Store(0)
		options.Wait = 2 * time.Second
		if row := Survey(t.Context(), targets, options).Nodes[0]; row.State != Down || row.Revision != "" {
			t.Errorf("got %+v", row)
		}
	})
}

func TestThousandSilentNodesTakeTwoTimeouts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		targets := make([]Target, 1000)
		for i := range targets {
			targets[i].Address = fmt.Sprintf("127.0.%d.%d:10256", i/250, i%250+1)
		}
		start := time.Now()
		report := Survey(t.Context(), targets, Options{Timeout: 2 * time.Second, dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}})
		if text := printed(t, report); time.Since(start) != 4*time.Second || !strings.Contains(text, "and 990 more: no answer within 2s") {
			t.Errorf("after %s: %s", time.Since(start), text[len(text)-400:])
		}
	})
}

func TestFirewallIsToldFromStoppedDaemonAndDeadHost(t *testing.T) {
	labtest.EachBackendInside(t, func(t *testing.T, _ lab.Backend) {
		for i, c := range []struct {
			host, rule string
			state      control.State
			problem    string
		}{
			{"127.0.0.1", "ACCEPT", Down, "daemon is not running"},
			{"127.0.0.1", "DROP", Down, "no answer within"},
			{"127.0.0.1", "REJECT --reject-with icmp-host-unreachable", Down, "cannot be reached"},
			{"127.0.0.1", "REJECT --reject-with icmp-host-prohibited", Firewalled, "--add-port=10003/tcp"},
			{"127.0.0.1", "REJECT --reject-with icmp-admin-prohibited", Firewalled, " iptables -I INPUT"},
			{"127.0.0.1", "REJECT", Firewalled, "firewall"},
			{"[::1]", "ACCEPT", Down, "daemon is not running"},
			{"[::1]", "REJECT --reject-with icmp6-adm-prohibited", Firewalled, " ip6tables -I INPUT"},
			{"[::1]", "REJECT", Firewalled, "firewall"},
		} {
			address, timeout := fmt.Sprintf("%s:%d", c.host, 10000+i), ample
			for _, protocol := range []string{"tcp", "udp"} {
				rule := fmt.Sprintf("-A INPUT -p %s --dport %d -j %s", protocol, 10000+i, c.rule)
				labtest.Check(t, exec.Command(firewallTool(address), strings.Fields(rule)...).Run())
			}
			if c.rule == "DROP" {
				timeout = 100 * time.Millisecond
			}
			row := Survey(t.Context(), []Target{{Address: address}}, Options{Timeout: timeout}).Nodes[0]
			if row.State != c.state || !strings.Contains(row.Problem, c.problem) {
				t.Errorf("%s with %s: %s: %s", c.host, c.rule, row.State, row.Problem)
			}
			if got := prohibitsUDP(t.Context(), address); got != strings.HasSuffix(c.rule, "prohibited") {
				t.Errorf("%s with %s: by datagram, prohibited is %t", c.host, c.rule, got)
			}
		}
	})
}

func TestEachProblemHasACode(t *testing.T) {
	targets := []Target{serve(t, saying("a", control.Degraded, "old")), serve(t, http.NotFound)}
	report := Survey(t.Context(), targets, Options{Expect: "new", AtLeast: 1, Timeout: ample})
	text, err := json.Marshal(report)
	labtest.Check(t, err)
	for _, want := range []string{`["revision-differs","no-source-revision","not-ok"]`, `["down"]`} {
		if !strings.Contains(string(text), `"problem_codes":`+want) {
			t.Errorf("%s lacks %s", text, want)
		}
	}
}
