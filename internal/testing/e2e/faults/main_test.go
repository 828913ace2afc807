package faults

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

var (
	web    = lab.TCP("172.21.1.1:80")
	web6   = lab.TCP("[fd00:21::1]:80")
	webUDP = lab.UDP("172.21.1.1:80")
	moving = lab.TCP("172.21.1.2:80")
	sticky = lab.TCP("172.21.1.3:80")
)

const steadyServices = `
[services.web]
cluster_ip = ["172.21.1.1", "fd00:21::1"]
ports = [{ name = "tcp", port = 80, target_port = 8080, node_port = 30080 }, { name = "udp", port = 80, target_port = 8080, protocol = "udp" }]
endpoints = ["172.20.10.130", "fd00:20:128::130"]

[services.sticky]
cluster_ip = "172.21.1.3"
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["172.20.10.67", "172.20.10.130", "172.20.10.131"]
session_affinity = "ClientIP"
`

// scene is node-a with a running daemon. The service "moving" starts at b1.
type scene struct {
	*lab.Lab
	t      *testing.T
	node   *lab.Host
	daemon *lab.Daemon
}

func eachScene(t *testing.T, settings string, test func(t *testing.T, s *scene)) {
	scenes(t, labtest.EachBackend, settings, test)
}

// eachIPTablesScene is for what concerns only the iptables programs and chains.
func eachIPTablesScene(t *testing.T, settings string, test func(t *testing.T, s *scene)) {
	scenes(t, labtest.EachVariant, settings, test)
}

func nftablesScene(t *testing.T, settings string, test func(t *testing.T, s *scene)) {
	scenes(t, func(t *testing.T, test func(*testing.T, lab.Backend)) { test(t, lab.Native) }, settings, test)
}

func scenes(t *testing.T, each func(*testing.T, func(*testing.T, lab.Backend)), settings string, test func(t *testing.T, s *scene)) {
	t.Parallel()
	each(t, func(t *testing.T, backend lab.Backend) {
		labtest.NeedTools(t, "ip", "nft")
		l := labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true})
		s := &scene{Lab: l, t: t, node: l.NodeA}
		labtest.Check(t, s.node.WriteSettings(lab.Ranges+settings), s.node.WriteSource("steady.toml", steadyServices))
		s.move(l.B1)
		s.daemon = labtest.Start(t, s.node)
		test(t, s)
	})
}

func (s *scene) move(to *lab.Host) {
	text := fmt.Sprintf("[services.moving]\ncluster_ip = '172.21.1.2'\nports = [{ port = 80, target_port = 8080 }]\nendpoints = '%s'\n", to.IP)
	labtest.Check(s.t, s.node.WriteSource("moving.toml", text))
}

// traffic runs new and open flows from a pod, the node and outside. Its result
// stops them, and fails the test if any request failed.
func (s *scene) traffic() (expectNoLoss func()) {
	const pause = 10 * time.Millisecond
	streams := map[string]*lab.Traffic{
		"new TCP from a pod":       s.A1.StartTraffic(web, pause),
		"new IPv6 from a pod":      s.A1.StartTraffic(web6, pause),
		"new TCP from the node":    s.node.StartTraffic(web, pause),
		"new TCP to a node port":   s.Outside.StartTraffic(lab.TCP("10.62.66.223:30080"), pause),
		"new TCP to a changed one": s.A1.StartTraffic(moving, pause),
		"open TCP":                 labtest.Hold(s.t, s.A1, web).StartTraffic(pause),
		"one UDP socket":           labtest.Hold(s.t, s.A1, webUDP).StartTraffic(pause),
	}
	return func() {
		s.t.Helper()
		for name, stream := range streams {
			labtest.Eventually(s.t, func() error {
				if tally := stream.Tally(); tally.Answered+len(tally.Failures) == 0 {
					return fmt.Errorf("%s: no request yet", name)
				}
				return nil
			})
			if err := stream.Stop().Err(); err != nil {
				s.t.Errorf("%s: %v", name, err)
			}
		}
	}
}

// rules returns what of the node's rules is ours, and our routes.
func (s *scene) rules() string {
	return labtest.Shell(s.t, s.node, `
		{ iptables-save; ip6tables-save; } | grep STILL | sed 's/ \[.*\]$//' | sort
		for family in ip ip6; do nft --stateless list table $family stillproxy 2>/dev/null || true; done |
			sed 's/elements = //; s/[{},]//g; s/^\s*//; s/\s*$//' | grep -v 'expires\|timeout 3h$\|timeout 1s$' | grep . | sort
		ip route show proto 115`)
}

func (s *scene) awaitRules(want string) {
	s.t.Helper()
	labtest.Eventually(s.t, func() error {
		if got := s.rules(); got != want {
			return fmt.Errorf("the kernel has\n%s\nand should have\n%s", got, want)
		}
		return nil
	})
}

// admitLocalEndpoint lets other nodes reach a2. Behind a firewall that stops them, the state is rightly degraded.
func (s *scene) admitLocalEndpoint() {
	labtest.Shell(s.t, s.node, "iptables -w -A FORWARD -d 172.20.10.67 -j ACCEPT; iptables -w -A FORWARD -s 172.20.10.67 -j ACCEPT")
}

func (s *scene) awaitState(state string) lab.Status {
	s.t.Helper()
	status, err := s.daemon.WaitState(state)
	labtest.Check(s.t, err)
	return status
}

func (s *scene) expectProblem(status lab.Status, text string) {
	s.t.Helper()
	if len(status.Problems) == 0 || !strings.Contains(status.Problems[0].Message, text) {
		s.t.Errorf("the first problem lacks %q: %+v", text, status.Problems)
	}
}
