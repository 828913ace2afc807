package reloads

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait. A flag on the command line still wins.
	if err := flag.Set("test.parallel", "4"); err != nil {
		panic(err)
	}
	labtest.Main(m)
}

const (
	webFile = "services.d/web.toml"
	pause   = 5 * time.Millisecond
	typo    = "[services.web]\ncluster_ip = 172.21.1.1\n"
	// moveLimit is how long a service may be in no file without a gap.
	moveLimit = 200 * time.Millisecond
	// noPolls leaves file events as the only way to notice a change.
	noPolls = "sync_period = \"1h\"\n"
)

// node is node-a of a lab, whose pod a1 is the client. Service n is at 172.21.1.n:8080.
type node struct {
	*lab.Host
	t      *testing.T
	lab    *lab.Lab
	daemon *lab.Daemon
}

func eachNode(t *testing.T, test func(t *testing.T, n *node)) {
	t.Helper()
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) { test(t, newNode(t, backend)) })
}

func newNode(t *testing.T, backend lab.Backend) *node {
	t.Helper()
	l := labtest.New(t, lab.Options{Backend: backend})
	n := &node{Host: l.NodeA, t: t, lab: l}
	n.set(noPolls)
	return n
}

func (n *node) check(errs ...error) {
	n.t.Helper()
	labtest.Check(n.t, errs...)
}

func (n *node) set(settings string) {
	n.t.Helper()
	n.check(n.WriteSettings(lab.Ranges + settings))
}

// service writes service number i, with a pod as its endpoint, or none.
func (n *node) service(i int, pod string) string { return n.named(fmt.Sprint("s", i), i, pod) }

func (n *node) named(name string, i int, pod string) string {
	endpoint := ""
	if pod != "" {
		endpoint = `"` + n.lab.Host(pod).IP.String() + `"`
	}
	return fmt.Sprintf("[services.%s]\ncluster_ip = \"172.21.1.%d\"\nports = [8080, \"8080/udp\"]\nendpoints = [%s]\n", name, i, endpoint)
}

func (n *node) services(first, last int, pod string) string {
	var text strings.Builder
	for i := first; i <= last; i++ {
		text.WriteString(n.service(i, pod))
	}
	return text.String()
}

// write saves a file of the node's directory in place.
func (n *node) write(name, text string) {
	n.t.Helper()
	n.check(os.MkdirAll(filepath.Dir(n.Path(name)), 0o755), os.WriteFile(n.Path(name), []byte(text), 0o600))
}

func (n *node) replace(name, text string) {
	n.t.Helper()
	n.write(name+".tmp", text)
	n.rename(name+".tmp", name)
}

func (n *node) rename(from, to string) {
	n.t.Helper()
	n.check(os.Rename(n.Path(from), n.Path(to)))
}

func (n *node) remove(name string) {
	n.t.Helper()
	n.check(os.RemoveAll(n.Path(name)))
}

// shell runs a script in the node's directory.
func (n *node) shell(script string) string {
	n.t.Helper()
	return labtest.Shell(n.t, n.Host, "cd '"+n.Path()+"'\n"+script)
}

func (n *node) start() {
	n.t.Helper()
	n.daemon = labtest.Start(n.t, n.Host)
}

func (n *node) stop() {
	n.t.Helper()
	n.check(n.daemon.Stop())
}

// wrapDaemon runs the daemon through a shell command, which ends in `exec "$@"`.
func (n *node) wrapDaemon(binary, command string) {
	n.t.Helper()
	script := fmt.Sprintf("#!/bin/sh -e\nset -- '%s' \"$@\"\n[ \"$2\" = run ] || exec \"$@\"\n%s\n", binary, command)
	n.check(lab.WriteProgram(n.Path("wrapper"), []byte(script)))
	n.UseBinary(n.Path("wrapper"))
}

func flow(i int) lab.Flow { return lab.TCP(fmt.Sprintf("172.21.1.%d:8080", i)) }

// reaches waits until service i gives an outcome, such as "b1" or "refused".
func (n *node) reaches(i int, want string) {
	n.t.Helper()
	labtest.Await(n.t, n.lab.A1, flow(i), want)
}

// stillReaches does not wait.
func (n *node) stillReaches(i int, want string) {
	n.t.Helper()
	labtest.Expect(n.t, n.lab.A1, flow(i), want)
}

// steady keeps new TCP connections and an open one going to each of the services. The function
// that it returns ends them, and fails the test if one request was lost.
func (n *node) steady(services ...int) (stop func()) {
	n.t.Helper()
	return n.stopper(n.streams(services))
}

// promptly is steady for steps that must follow each other within moveLimit. Where a busy machine
// stretches them further, nothing is promised, so the files are prepared and the steps taken again.
func (n *node) promptly(prepare, steps func(), services ...int) (stop func()) {
	n.t.Helper()
	labtest.Eventually(n.t, func() error {
		prepare()
		labtest.Stillproxy(n.t, n.Host, "reload", "--force")
		streams, began := n.streams(services), time.Now()
		steps()
		if took := time.Since(began); took > moveLimit {
			for _, stream := range streams {
				stream.Stop()
			}
			return fmt.Errorf("this machine needs %s for the steps", took)
		}
		stop = n.stopper(streams)
		return nil
	})
	return stop
}

func (n *node) streams(services []int) (streams []*lab.Traffic) {
	n.t.Helper()
	for _, i := range services {
		streams = append(streams, n.lab.A1.StartTraffic(flow(i), pause), labtest.Hold(n.t, n.lab.A1, flow(i)).StartTraffic(10*pause))
	}
	return streams
}

// untouched is steady with UDP as well, for services that keep their endpoint. When a UDP flow is
// moved, an answer that is on its way from the old endpoint is lost.
func (n *node) untouched(services ...int) (stop func()) {
	n.t.Helper()
	var streams []*lab.Traffic
	for _, i := range services {
		streams = append(streams, n.lab.A1.StartTraffic(lab.UDP(flow(i).To.String()), 10*pause))
	}
	stopTCP, stopUDP := n.steady(services...), n.stopper(streams)
	return func() {
		n.t.Helper()
		stopTCP()
		stopUDP()
	}
}

func (n *node) stopper(streams []*lab.Traffic) func() {
	return func() {
		n.t.Helper()
		for _, stream := range streams {
			if err := stream.Stop().Err(); err != nil {
				n.t.Error(err)
			}
		}
	}
}

// reports waits for the state "ok" or, given texts, for "degraded" with a problem that holds each.
func (n *node) reports(texts ...string) lab.Status {
	n.t.Helper()
	want := "ok"
	if len(texts) > 0 {
		want = "degraded"
	}
	var status lab.Status
	labtest.Eventually(n.t, func() (err error) {
		if status, err = n.Status(); err != nil {
			return err
		}
		var said strings.Builder
		for _, p := range status.Problems {
			fmt.Fprintf(&said, "%s:%d: %s\n", p.File, p.Line, p.Message)
		}
		if status.State != want || slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(said.String(), text) }) {
			return fmt.Errorf("the state is %s, want %s with %q; problems:\n%s", status.State, want, texts, &said)
		}
		return nil
	})
	return status
}

func (n *node) reloadFails(text string) {
	n.t.Helper()
	if r := n.Stillproxy("reload"); r.Code != 1 || !strings.Contains(r.Stderr, text) {
		n.t.Fatalf("reload gave status %d, want 1 with %q:\n%s", r.Code, text, r.Stderr)
	}
}

// recordWrites returns a function that gives the input of each iptables-restore since its last call,
// or in nftables mode the log line of each write.
func (n *node) recordWrites() func() []string {
	n.t.Helper()
	if n.Backend == lab.Native {
		seen := map[*lab.Daemon]int{n.daemon: len(n.daemon.Log())}
		return func() []string {
			fresh := n.daemon.Log()[seen[n.daemon]:]
			seen[n.daemon] += len(fresh)
			return regexp.MustCompile(` synced .*`).FindAllString(fresh, -1)
		}
	}
	log := n.Path("restores")
	n.check(n.ReplaceTool("iptables-restore", fmt.Sprintf(`case "$*" in *--noflush*) ;; *) exec "$REAL" "$@" ;; esac
echo RESTORE >>'%[1]s'; tee -a '%[1]s' | "$REAL" "$@"`, log)))
	seen := 0
	return func() []string {
		data, _ := os.ReadFile(log)
		fresh := string(data[seen:])
		seen = len(data)
		return strings.Split(fresh, "RESTORE\n")[1:]
	}
}
