package history

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const (
	b1 = `"172.20.10.130"`
	b2 = `"172.20.10.131"`
)

// node is node-a of a lab, whose pod a1 is the client.
type node struct {
	*lab.Host
	t      *testing.T
	lab    *lab.Lab
	daemon *lab.Daemon
}

func eachNode(t *testing.T, test func(t *testing.T, n *node)) {
	t.Helper()
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		test(t, &node{Host: l.NodeA, t: t, lab: l})
	})
}

// service is at 172.21.1.i:80. The pods answer at target port 8080.
func service(name string, i, target int, endpoints string, more ...string) string {
	return fmt.Sprintf("[services.%s]\ncluster_ip = \"172.21.1.%d\"\nports = [{ port = 80, target_port = %d }]\nendpoints = [%s]\n%s\n",
		name, i, target, endpoints, strings.Join(more, "\n"))
}

func (n *node) write(name, text string) {
	n.t.Helper()
	labtest.Check(n.t, n.WriteSource(name, text))
}

func (n *node) start() {
	n.t.Helper()
	n.daemon = labtest.Start(n.t, n.Host)
}

func flow(i int) lab.Flow { return lab.TCP(fmt.Sprintf("172.21.1.%d:80", i)) }

func (n *node) reaches(i int, want string) {
	n.t.Helper()
	labtest.Await(n.t, n.lab.A1, flow(i), want)
}

// holds checks that a text has each of the parts, and none of those that start with "!". Runs of spaces count as one.
func holds(text string, parts ...string) error {
	squeezed := strings.Join(strings.Fields(text), " ")
	for _, part := range parts {
		if bare, unwanted := strings.CutPrefix(part, "!"); strings.Contains(squeezed, bare) == unwanted {
			return fmt.Errorf("want %q in:\n%s", part, text)
		}
	}
	return nil
}

// says runs a command once, and checks its status and all that it prints.
func (n *node) says(command string, status int, parts ...string) string {
	n.t.Helper()
	r := n.Stillproxy(strings.Fields(command)...)
	if err := holds(r.Stdout+r.Stderr, parts...); err != nil || r.Code != status {
		n.t.Fatalf("%s: status %d, want %d; %v\n%s%s", command, r.Code, status, err, r.Stdout, r.Stderr)
	}
	return r.Stdout
}

// soon repeats a command until it prints the parts.
func (n *node) soon(command string, parts ...string) {
	n.t.Helper()
	labtest.Eventually(n.t, func() error { return holds(n.Stillproxy(strings.Fields(command)...).Stdout, parts...) })
}

func (n *node) metrics() string {
	n.t.Helper()
	client := http.Client{Transport: &http.Transport{DialContext: n.DialContext, DisableKeepAlives: true}}
	response, err := client.Get("http://127.0.0.1:10249/metrics")
	labtest.Check(n.t, err)
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	labtest.Check(n.t, err)
	return string(text)
}
