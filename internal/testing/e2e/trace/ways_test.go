package trace_test

import (
	"encoding/json"
	"strings"
	"testing"

	"stillproxy/internal/inspect/trace"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestAServiceIsTracedAtEveryFrontendAndOnTheEndpointsNode(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		a, b := start(t, l.NodeA, "shop/web"), start(t, l.NodeB, "shop/web:http")
		for _, f := range []lab.Flow{web, web6, lab.UDP("172.21.1.1:53"), lab.UDP("[fd00:21::1]:53")} {
			answered(t, l.A1, f)
		}
		answered(t, l.Outside, lab.TCP("10.62.66.223:30080"))
		answered(t, l.Outside, lab.TCP("192.0.2.10:80"))
		answered(t, l.NodeA, web)
		answered(t, l.A1, lab.TCP("172.21.1.2:80"))         // another service
		answered(t, l.NodeB, lab.TCP("172.20.10.130:8080")) // as a health check would
		out := a.end(t, 0,
			"tcp 172.20.10.66:* → 172.21.1.1:80: answered in docker0 destination translated to 172.20.10.130:8080 out flannel.1 reply in flannel.1, out docker0",
			"tcp [fd00:20:64::66]:* → [fd00:21::1]:80: answered in docker0 destination translated to [fd00:20:128::130]:8080 out eth0 reply in eth0, out docker0",
			"udp 172.20.10.66:* → 172.21.1.1:53: answered", "→ [fd00:21::1]:53: answered",
			"→ 10.62.66.223:30080: answered in eth0 destination translated to 172.20.10.130:8080 source translated to 172.20.10.64:* out flannel.1 reply in flannel.1, out eth0",
			"→ 192.0.2.10:80: answered",
			"in from this host destination translated to 172.20.10.130:8080 * out flannel.1 reply in flannel.1, to this host",
			"7 connections: 7 answered")
		if legacy := l.NodeA.Backend == lab.Legacy; strings.Contains(out, "iptables-legacy rules, which give no trace events") != legacy {
			t.Errorf("the note on iptables-legacy should be there: %v", legacy)
		}
		b.end(t, 0, "tcp 172.20.10.66:* → 172.20.10.130:8080: answered in flannel.1 out docker0 reply in docker0, out flannel.1", "(and 2 more like it)", "5 connections: 5 answered")
	})
}

func TestWaysThatStayOnTheNode(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		r := start(t, l.NodeA, "near")
		answered(t, l.A1, lab.TCP("172.21.1.2:80"))
		answered(t, l.A2, lab.TCP("172.21.1.2:80"))
		r.end(t, 0, "in docker0 destination translated to 172.20.10.67:8080 out docker0 reply in docker0, out docker0", "source translated to 172.20.10.65:", "2 connections: 2 answered")

		labtest.Check(t, l.NodeA.Echo.Serve(8080))
		r = start(t, l.NodeA, "own")
		answered(t, l.A1, lab.TCP("172.21.1.3:80"))
		answered(t, l.NodeA, lab.TCP("172.21.1.3:80"))
		r.end(t, 0, "out to this host reply from this host, out docker0", "out to this host reply from this host, to this host", "2 connections: 2 answered")
	})
}

func TestWhatComesBackInPlaceOfAnAnswer(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		r := start(t, l.NodeA, "closed")
		for _, f := range []lab.Flow{lab.TCP("172.21.1.4:81"), lab.UDP("172.21.1.4:81"), lab.UDP("[fd00:21::4]:81")} {
			if answer := l.A1.Ask(f); answer.Outcome != lab.Refused {
				t.Errorf("%s: %s", f, answer)
			}
		}
		r.end(t, 0, "reply TCP reset, in flannel.1, out docker0", "reply ICMP port unreachable from 172.20.10.130", "reply ICMP port unreachable from fd00:20:128::130", "3 refused")

		labtest.Shell(t, l.NodeA, "iptables -t raw -A PREROUTING -i flannel.1 -j NOTRACK")
		r = start(t, l.NodeA, "172.21.1.1:80")
		fails(t, l.A1, web)
		r.end(t, 0, "the reply was not translated back", "1 unanswered")
		labtest.Shell(t, l.NodeA, "iptables -t raw -F PREROUTING")

		labtest.Check(t, l.B1.Echo.Silence())
		r = start(t, l.NodeA, "172.21.1.1:80")
		fails(t, l.A1, web)
		r.end(t, 0, "out flannel.1 reply none", "1 unanswered")

		r = start(t, l.NodeA, "gone")
		fails(t, l.A1, lab.TCP("172.21.1.5:80"))
		r.end(t, 1, "172.20.10.99 does not answer ARP")
	})
}

func TestFiltersJSONAndAnOpenConnection(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		held := labtest.Hold(t, l.A2, web)
		r := start(t, l.NodeA, "172.21.1.1:80 --from 172.20.10.67 --json")
		answered(t, l.A1, web)
		answered(t, l.A2, lab.UDP("172.21.1.1:53"))
		labtest.Check(t, held.Ask().Err)
		var report trace.Report
		labtest.Check(t, json.Unmarshal([]byte(r.end(t, 0, `"outcome": "answered"`, `"translated_to": "172.20.10.130:8080"`)), &report))
		if len(report.Connections) != 1 || report.Connections[0].Request.From != held.Source() {
			t.Errorf("want only the connection from %s", held.Source())
		}

		// An empty datagram, and one in fragments.
		r = start(t, l.NodeA, "shop/web --udp")
		for _, to := range []string{"172.21.1.1:53", "[fd00:21::1]:53"} {
			for _, size := range []int{0, 1800} {
				conn, err := l.A1.Dial("udp", to)
				labtest.Check(t, err)
				_, err = conn.Write([]byte(strings.Repeat("x", size)))
				labtest.Check(t, err)
				defer conn.Close()
			}
		}
		r.end(t, 0, "4 connections: 4 answered")
	})
}

func TestABusyServiceIsSampled(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		r := start(t, l.NodeA, "shop/web --json")
		if got := l.A1.Sample(web, 1500).Backends(); got != "b1" {
			t.Errorf("beside a trace, connections met %s", got)
		}
		r.quiet = true
		var report trace.Report
		labtest.Check(t, json.Unmarshal([]byte(r.end(t, 0, "new connections a second are traced")), &report))
		if n := len(report.Connections); n < 100 || n >= 1500 || report.Count(trace.Answered) != n || report.Skipped == 0 {
			t.Errorf("%d connections, %d answered, %d packets skipped; %v", n, report.Count(trace.Answered), report.Skipped, report.Notes)
		}
	})
}
