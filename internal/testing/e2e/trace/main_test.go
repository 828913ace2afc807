// Package trace_test runs "stillproxy trace" beside real packets.
package trace_test

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const services = `
[services."shop/web"]
cluster_ip = ["172.21.1.1", "fd00:21::1"]
ports = [{ name = "http", port = 80, target_port = 8080, node_port = 30080 }, { name = "dns", protocol = "UDP", port = 53, target_port = 8053 }]
endpoints = ["172.20.10.130", "fd00:20:128::130"]
external_ips = ["192.0.2.10"]

[services.near]
cluster_ip = "172.21.1.2"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.67"]

[services.own]
cluster_ip = "172.21.1.3"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["10.62.66.223"]

[services.closed]
cluster_ip = ["172.21.1.4", "fd00:21::4"]
ports = [{ name = "tcp", port = 81 }, { name = "udp", protocol = "UDP", port = 81 }]
endpoints = ["172.20.10.130", "fd00:20:128::130"]

[services.gone]
cluster_ip = "172.21.1.5"
ports = [80]
endpoints = ["172.20.10.99"]

[services.empty]
cluster_ip = "172.21.1.6"
ports = [80]
`

var (
	web  = lab.TCP("172.21.1.1:80")
	web6 = lab.TCP("[fd00:21::1]:80")
)

// eachCluster gives both nodes the services, with no daemon.
func eachCluster(t *testing.T, test func(t *testing.T, l *lab.Lab)) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		for _, node := range []*lab.Host{l.NodeA, l.NodeB} {
			labtest.Check(t, node.WriteSource("shop.toml", services))
			labtest.Stillproxy(t, node, "apply")
		}
		labtest.Await(t, l.A1, web, "b1")
		labtest.Await(t, l.A1, web6, "b1")
		test(t, l)
	})
}

type running struct {
	*lab.Cmd
	stdout bytes.Buffer
	quiet  bool // the output is too long to log
}

// start returns once the trace is in the kernel.
func start(t *testing.T, h *lab.Host, args string) *running {
	t.Helper()
	r := &running{Cmd: h.Command(labtest.Binary(t), append([]string{"trace", "--for", "2m", "--config", h.Config()}, strings.Fields(args)...)...)}
	stderr, w, err := os.Pipe()
	labtest.Check(t, err)
	t.Cleanup(func() { stderr.Close() })
	r.Stdout, r.Stderr = &r.stdout, w
	labtest.Check(t, r.Start(), w.Close())
	lines := bufio.NewReader(stderr)
	if line, _ := lines.ReadString('\n'); !strings.HasPrefix(line, "tracing for") {
		rest, _ := io.ReadAll(lines)
		t.Fatalf("trace %s: %s%s", args, line, rest)
	}
	return r
}

// end presses Ctrl-C, and requires an exit status and texts. In a text, * stands for part of a line, and a space for any white space.
func (r *running) end(t *testing.T, status int, texts ...string) string {
	t.Helper()
	labtest.Check(t, r.Process.Signal(os.Interrupt))
	_ = r.Wait()
	out := r.stdout.String()
	if !r.quiet {
		t.Log("\n" + out)
	}
	if got := r.ProcessState.ExitCode(); got != status {
		t.Errorf("exit status %d, want %d", got, status)
	}
	for _, text := range texts {
		if !regexp.MustCompile(strings.NewReplacer(`\*`, `.*`, " ", `\s+`).Replace(regexp.QuoteMeta(text))).MatchString(out) {
			t.Errorf("the output lacks %q", text)
		}
	}
	return out
}

func answered(t *testing.T, h *lab.Host, f lab.Flow) {
	t.Helper()
	if answer := h.Ask(f); answer.Err != nil {
		t.Errorf("%s to %s: %v", h.Name, f, answer.Err)
	}
}

// brief is the wait for an answer that will not come.
const brief = 300 * time.Millisecond

func fails(t *testing.T, h *lab.Host, f lab.Flow) {
	t.Helper()
	if answer := h.Ask(f.Within(brief)); answer.Err == nil {
		t.Errorf("%s to %s: answered by %s", h.Name, f, answer)
	}
}
