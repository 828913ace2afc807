package explain

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"stillproxy/internal/inspect/explain"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// cluster is a lab for one test on one back end.
type cluster struct {
	*lab.Lab
	t *testing.T
}

func eachCluster(t *testing.T, test func(t *testing.T, c cluster)) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		labtest.NeedTools(t, "ip")
		test(t, cluster{labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true}), t})
	})
}

// inMode picks what fits the proxy mode.
func (c cluster) inMode(iptables, nftables string) string {
	if c.NodeA.Backend == lab.Native {
		return nftables
	}
	return iptables
}

// write gives node-a its services.
func (c cluster) write(services string) {
	c.t.Helper()
	labtest.Check(c.t, c.NodeA.WriteSource("services.toml", services))
}

func (c cluster) apply(services string) {
	c.t.Helper()
	c.write(services)
	labtest.Stillproxy(c.t, c.NodeA, "apply")
}

func (c cluster) shell(script string) string {
	c.t.Helper()
	return labtest.Shell(c.t, c.NodeA, script)
}

func (c cluster) pid(h *lab.Host) string {
	c.t.Helper()
	pid, err := h.PID()
	labtest.Check(c.t, err)
	return strconv.Itoa(pid)
}

var spaces = regexp.MustCompile(` +`)

// run gives a command to node-a, and returns all that it printed, without the alignment.
func (c cluster) run(command string) (output string, status int) {
	c.t.Helper()
	result := c.NodeA.Stillproxy(strings.Fields(command)...)
	c.t.Logf("$ stillproxy %s\n%s%s", command, result.Stderr, result.Stdout)
	return spaces.ReplaceAllString(result.Stderr+result.Stdout, " "), result.Code
}

// says checks that a command prints each text, and none of those that start with "!".
func (c cluster) says(status int, command string, texts ...string) {
	c.t.Helper()
	if err := c.check(status, command, texts); err != nil {
		c.t.Error(err)
	}
}

// comesToSay is says for a command that races with a daemon, or has a time-out
// so short that a busy machine can miss it.
func (c cluster) comesToSay(status int, command string, texts ...string) {
	c.t.Helper()
	labtest.Eventually(c.t, func() error { return c.check(status, command, texts) })
}

func (c cluster) check(status int, command string, texts []string) (err error) {
	c.t.Helper()
	output, got := c.run(command)
	if got != status {
		err = fmt.Errorf("%s: exit status %d, want %d", command, got, status)
	}
	for _, text := range texts {
		if bare, banned := strings.CutPrefix(text, "!"); strings.Contains(output, bare) == banned {
			err = errors.Join(err, fmt.Errorf("%s: want %q", command, text))
		}
	}
	return err
}

// explain asks a node about a client's flow. A pod is named by its namespace or by its address.
func (c cluster) explain(node, client *lab.Host, f lab.Flow, byNamespace bool) explain.Flow {
	c.t.Helper()
	args := []string{"explain", "--json", f.To.String() + "/" + f.Network}
	switch {
	case f.Source.Addr().IsValid():
		args = append(args, "--from", f.Source.Addr().String())
	case client == node:
	case byNamespace && client != c.Outside:
		args = append(args, "--netns", c.pid(client))
	default:
		args = append(args, "--from", addressOf(client, f.To.Addr().Is6()).String())
	}
	var answer struct{ Flows []explain.Flow }
	labtest.Check(c.t, json.Unmarshal([]byte(labtest.Stillproxy(c.t, node, args...)), &answer))
	return answer.Flows[0]
}

func addressOf(h *lab.Host, ipv6 bool) netip.Addr {
	if ipv6 {
		return h.IP6
	}
	return h.IP
}

// nameOf names the host that has an address.
func (c cluster) nameOf(addr netip.Addr) string {
	for _, h := range c.Hosts() {
		if h.IP == addr || h.IP6 == addr {
			return h.Name
		}
	}
	return addr.String()
}
