package passive

import (
	"flag"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for SYNs that are sent again, and for probes.
	_ = flag.Set("test.parallel", "6")
	labtest.Main(m)
}

const (
	addresses = `cluster_ip = "172.21.1.1"` + "\n"
	onePort   = addresses + "ports = [{ port = 80, target_port = 8080 }]\n"
	// four are a2, b1, b2 and b3.
	four = `endpoints = ["172.20.10.67", "172.20.10.130", "172.20.10.131", "172.20.10.132"]` + "\n"
	two  = `endpoints = ["172.20.10.130", "172.20.10.131"]` + "\n"
)

var web = lab.TCP("172.21.1.1:80").Within(lab.Patience)

// withService runs a test on each back end, with node-a serving shop/web.
func withService(t *testing.T, keys string, test func(t *testing.T, l *lab.Lab)) {
	t.Parallel()
	labtest.NeedTools(t, "curl", "iptables")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		_, err := l.AddPod(l.NodeB, "b3", 132)
		labtest.Check(t, err, l.NodeA.WriteSource("web.toml", `[services."shop/web"]`+"\n"+keys))
		labtest.Start(t, l.NodeA)
		test(t, l)
	})
}

// connect opens 20 connections a second, whatever becomes of the earlier ones, until stop is called.
func connect(t *testing.T, client *lab.Host, flow lab.Flow) (stop func() lab.Sample) {
	var (
		mu      sync.Mutex
		answers lab.Sample
		running sync.WaitGroup
	)
	stopped := make(chan struct{})
	running.Go(func() {
		for range 20 * 5 * 60 {
			running.Go(func() {
				answer := client.Ask(flow)
				mu.Lock()
				defer mu.Unlock()
				answers = append(answers, answer)
			})
			select {
			case <-stopped:
				return
			case <-time.After(time.Second / 20):
			}
		}
	})
	end := sync.OnceFunc(func() { close(stopped) })
	t.Cleanup(end)
	return func() lab.Sample {
		end()
		running.Wait()
		return answers
	}
}

// holdAtB1 returns an open connection that b1 has answered.
func holdAtB1(t *testing.T, client *lab.Host, flow lab.Flow) (conn *lab.Conn) {
	labtest.Eventually(t, func() error {
		conn = labtest.Hold(t, client, flow)
		if answer := conn.Ask(); answer.Backend != "b1" {
			return fmt.Errorf("the connection met %s", answer)
		}
		return nil
	})
	return conn
}

func failures(answers lab.Sample) int { return answers.Count("") }

func metrics(t *testing.T, l *lab.Lab) string {
	return labtest.Shell(t, l.NodeA, "curl -s --noproxy '*' http://127.0.0.1:10249/metrics")
}

// awaitLog waits for the nth time that the daemon logs a text, and reports how long that took.
func awaitLog(t *testing.T, l *lab.Lab, text string, n int) {
	t.Helper()
	began, daemons := time.Now(), l.NodeA.Daemons()
	labtest.Eventually(t, func() error {
		if strings.Count(daemons[len(daemons)-1].Log(), text) < n {
			return fmt.Errorf("the log lacks %q", text)
		}
		return nil
	})
	t.Logf("%q after %s", text, time.Since(began).Round(10*time.Millisecond))
}

func expectIn(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

// countSYNs counts those that reach an endpoint and fit a match.
func countSYNs(t *testing.T, endpoint *lab.Host, match string) (count func() int) {
	labtest.Shell(t, endpoint, "iptables -w -t raw -I PREROUTING -p tcp --syn "+match)
	return func() int {
		text := labtest.Shell(t, endpoint, "iptables -w -t raw -nvxL PREROUTING | awk 'NR == 3 { print $1 }'")
		n, err := strconv.Atoi(strings.TrimSpace(text))
		labtest.Check(t, err)
		return n
	}
}

// fromNode matches node-a's probes of a pod of node-b.
const fromNode = "! -s 172.20.10.66/31"

// expectKept waits until so many SYNs have come that a verdict must have been reached, and
// requires that nothing was ever taken out.
func expectKept(t *testing.T, l *lab.Lab, count func() int, enough int) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if n := count(); n < enough && !strings.Contains(l.NodeA.Daemons()[0].Log(), "endpoint is down") {
			time.Sleep(time.Second / 2)
			return fmt.Errorf("only %d of %d SYNs came", n, enough)
		}
		return nil
	})
	if !strings.Contains(metrics(t, l), "\nstillproxy_passive_check_removals_total 0\n") {
		t.Error("an endpoint was taken out")
	}
}

// secondExam is the number of the probe that begins the second examination of an endpoint that fails.
const secondExam = 3
