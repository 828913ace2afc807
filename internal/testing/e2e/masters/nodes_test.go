package masters

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/cli/nodes"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const recordedNodes = `[cluster]
nodes = ["10.62.66.223", "10.62.66.224", "10.62.66.254"]
`

func expectNodes(t *testing.T, h *lab.Host, args string, code int, patterns ...string) {
	t.Helper()
	result := h.Stillproxy(strings.Fields("nodes " + args)...)
	for _, pattern := range patterns {
		if output := result.Stdout + result.Stderr; result.Code != code || !regexp.MustCompile("(?m)"+pattern).MatchString(output) {
			t.Errorf("nodes %s: want status %d and %s, got %d and:\n%s", args, code, pattern, result.Code, output)
		}
	}
}

func TestNodesWithOneDownAndOneBehind(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		const unchecked = `type = "tcp", interval = "1h"`
		expectNodes(t, l.NodeA, "", 2, "no nodes")
		daemons := map[*lab.Host]*lab.Daemon{}
		for _, node := range l.Nodes() {
			labtest.Check(t, node.WriteSource("web.toml", recordedNodes+web(b1, unchecked)))
			daemons[node] = labtest.Start(t, node)
		}
		old := report(t, l.NodeA).Revision
		expectNodes(t, l.NodeA, "--timeout 30s", 0, `^NODE +ADDRESS +STATE +REVISION +VERSION +LAST SYNC$`,
			`^node-b +10.62.66.224:10256 +ok +`+old+` +\S+ +\w+ ago$`, "3 of 3 ok")

		next := recordedNodes + web(b1+","+b2, unchecked)
		reload(t, l.NodeA, next)
		revision := report(t, l.NodeA).Revision
		revive := silence(t, l.Master)
		expectNodes(t, l.NodeA, "--timeout 8s --expect "+revision, 1, `10.62.66.254:10256 +down +- +- +-$`, `^10.62.66.254:10256: no answer`,
			`^node-b: revision `+old+` differs from the expected `+revision, "3 nodes, 1 down, 1 without the expected revision")
		var survey nodes.Report
		labtest.Check(t, json.Unmarshal([]byte(l.NodeA.Stillproxy("nodes", "--timeout", "8s", "--json").Stdout), &survey))
		if survey.OK || survey.Nodes[1].Revision != old || survey.Nodes[2].State != nodes.Down || survey.Nodes[2].Revision != "" {
			t.Errorf("got %+v", survey)
		}

		gate, err := l.NodeA.StillproxyCommand("nodes", "--expect", revision, "--wait", "60s")
		labtest.Check(t, err, gate.Start())
		revive()
		reload(t, l.NodeB, next)
		reload(t, l.Master, next)
		labtest.Check(t, gate.Wait(), l.NodeB.WriteSource("broken.toml", "[services"))
		_, err = daemons[l.NodeB].WaitState("degraded")
		labtest.Check(t, err, daemons[l.Master].Stop())
		expectNodes(t, l.NodeA, "--timeout 30s fd00:62::224 10.62.66.254", 1, `^node-b: its state is degraded`, `^10.62.66.254:10256: .*daemon is not running`)
	})
}

func TestNodesGivesTheCureForAFirewall(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab.Lab) {
		labtest.Start(t, l.NodeB)
		labtest.Check(t, l.NodeB.LiftICMPLimits())
		labtest.Shell(t, l.NodeB, "iptables -w -A INPUT -j REJECT --reject-with icmp-host-prohibited")
		// Nobody has the second address, so the error number is the same for both.
		labtest.Check(t, l.NodeA.WriteSettings(`nodes = ["10.62.66.224", "10.62.66.99"]`),
			l.NodeA.SetSysctls("net.ipv4.neigh.eth0.retrans_time_ms=100"))
		expectNodes(t, l.NodeA, "--timeout 30s", 1, `10.62.66.224:10256 +firewalled`, `10.62.66.99:10256 +down`, "cannot be reached")
		cure := regexp.MustCompile(`iptables -I [^)]*`).FindString(l.NodeA.Stillproxy("nodes", "--timeout", "30s").Stdout)
		labtest.Shell(t, l.NodeB, cure)
		expectNodes(t, l.NodeA, "--wait 60s 10.62.66.224", 0, "1 of 1 ok")
	})
}
