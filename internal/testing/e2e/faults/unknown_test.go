package faults

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const everyKind = `
[services.outer]
cluster_ip = "172.21.1.4"
ports = [{ port = 80, target_port = 8080, node_port = 30084 }]
external_ips = ["192.0.2.4"]
external_traffic_policy = "Local"
health_check_node_port = 32004
endpoints = ["172.20.10.67", "172.20.10.130"]

[services.private]
cluster_ip = "172.21.1.5"
ports = ["8080-8081"]
allow_from = ["172.20.10.66/32"]
endpoints = [{ address = "172.20.10.130", weight = 3 }, "172.20.10.131"]
`

const typo = "\n[services.typo\n"

// restartUnknowing starts the daemon again with a typo in steady.toml, and without these directories.
func (s *scene) restartUnknowing(lost ...string) {
	s.node.Stillproxy("reload") // which waits for what is stored
	s.daemon.Kill()
	for _, dir := range lost {
		labtest.Check(s.t, os.RemoveAll(dir))
	}
	labtest.Check(s.t, s.node.WriteSource("steady.toml", steadyServices+everyKind+typo))
	s.daemon = labtest.Start(s.t, s.node)
	s.awaitState("degraded")
}

func (s *scene) expectCode(code string) {
	s.t.Helper()
	if status := s.node.Stillproxy("status", "--json"); !strings.Contains(status.Stdout, `"`+code+`"`) {
		s.t.Errorf("no %s in %+v", code, status)
	}
}

func TestRulesOfAnInvalidFileStayWhenItsContentIsLost(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		labtest.Check(t, s.node.WriteSource("steady.toml", steadyServices+everyKind))
		private, outer := lab.TCP("172.21.1.5:8080"), lab.TCP("10.62.66.223:30084")
		labtest.Await(t, s.A1, private, "b1 b2")
		chosen := s.A1.Ask(sticky).Backend
		expectNoLoss := s.traffic()
		for _, to := range []*lab.Host{s.B2, s.B1} {
			s.restartUnknowing(s.node.StateDir())
			s.move(to)
			labtest.Await(t, s.A1, moving, to.Name)
			labtest.Expect(t, s.A1, private, "b1 b2")
			labtest.Expect(t, s.A2, private, "timeout")
			labtest.Expect(t, s.Outside, outer, "a2:8080/kept")
			labtest.Expect(t, s.A1, lab.TCP("192.0.2.4:80"), "a2 b1")
			labtest.Expect(t, s.node, lab.TCP("172.21.9.9:80"), "refused")
			if got := s.A1.Sample(sticky, 30).Backends(); got != chosen {
				t.Errorf("the client went from %s to %s", chosen, got)
			}
		}
		labtest.NeedTools(t, "curl")
		if got := labtest.Shell(t, s.node, "curl -s --noproxy '*' http://127.0.0.1:32004; ip route show proto 115"); !strings.Contains(got, "outer") || !strings.Contains(got, "172.21.0.0/16") {
			t.Errorf("the health check node port or the route has gone: %s", got)
		}
		labtest.Stillproxy(t, s.node, "diff")

		labtest.Check(t, s.node.WriteSource("steady.toml", steadyServices))
		s.awaitState("ok")
		labtest.Await(t, s.A1, lab.TCP("172.21.1.4:80"), "refused")
		expectNoLoss()
	})
}

func TestForceRemovesTheRulesThatNoFileExplains(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		s.restartUnknowing(s.node.StateDir(), s.node.RunDir())
		s.expectCode("state-lost")
		s.node.Stillproxy("reload")
		labtest.Expect(t, s.A1, web, "b1")
		s.node.Stillproxy("reload", "--force")
		labtest.Expect(t, s.A1, web, "refused")
		labtest.Expect(t, s.A1, moving, "b1")
	})
}

func TestRulesStayWhenTheStateAndTheSourcesAreGone(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		expectNoLoss := s.traffic()
		for _, also := range []string{s.node.StateDir(), s.node.RunDir()} {
			labtest.Check(t, s.daemon.Stop(), os.RemoveAll(s.node.StateDir()), os.RemoveAll(s.node.Path("services.d")), os.RemoveAll(also))
			s.daemon = labtest.Start(t, s.node)
			s.awaitState("degraded")
			labtest.Expect(t, s.A1, web, "b1")
			labtest.Expect(t, s.A1, moving, "b1")
		}
		s.expectCode("state-lost")
		expectNoLoss()
	})
}

func TestUnknownRulesSurviveAChangeOfMode(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		other := "nftables"
		if s.node.Backend == lab.Native {
			other = "iptables"
		}
		s.restartUnknowing(s.node.StateDir())
		s.daemon.Kill()
		s.daemon = labtest.Start(t, s.node, "--proxy-mode", other)
		labtest.Expect(t, s.A1, web6, "b1")
		labtest.Expect(t, s.Outside, lab.TCP("10.62.66.223:30080"), "b1")
		s.node.Stillproxy("reload")
		labtest.Stillproxy(t, s.node, "diff")
	})
}

func TestRulesThatCannotBeReadAreNotReplaced(t *testing.T) {
	eachIPTablesScene(t, "", func(t *testing.T, s *scene) {
		broken := s.node.Path("broken")
		labtest.Check(t, os.WriteFile(broken, nil, 0o600), s.node.ReplaceTool("iptables-save", `[ ! -e `+broken+` ] && exec "$REAL" "$@"`))
		labtest.Check(t, s.daemon.Stop(), os.RemoveAll(s.node.StateDir()), os.RemoveAll(s.node.RunDir()), s.node.WriteSource("steady.toml", typo))
		s.daemon = labtest.Start(t, s.node)
		s.expectCode("state-lost")
		labtest.Check(t, os.Remove(broken))
		s.node.Stillproxy("reload")
		labtest.Expect(t, s.node, web, "b1")
		labtest.Expect(t, s.node, web6, "b1")
	})
}

func TestAStateThatFellBehindRollsNothingBack(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		labtest.Check(t, s.daemon.Stop())
		// A file in the way fails each write, as a full disk does.
		content, aside := s.node.StateDir()+"/content", s.node.Path("aside")
		labtest.Check(t, os.Rename(content, aside), os.WriteFile(content, nil, 0o600))
		s.move(s.B2)
		s.daemon = labtest.Start(t, s.node)
		labtest.Await(t, s.A1, moving, "b2")
		labtest.Check(t, s.daemon.Stop(), os.Remove(content), os.Rename(aside, content), s.node.WriteSource("moving.toml", typo))
		s.daemon = labtest.Start(t, s.node)
		s.awaitState("degraded")
		labtest.Expect(t, s.A1, moving, "b2")
	})
}

func TestADamagedStateAndATypoInTheSettingsRemoveNothing(t *testing.T) {
	eachScene(t, "", func(t *testing.T, s *scene) {
		expectNoLoss := s.traffic()
		labtest.Check(t, s.daemon.Stop(), os.WriteFile(s.node.StateDir()+"/index.json", []byte("{"), 0o600),
			s.node.WriteSettings("service_cidr = [\"172.21.0.0/16\"\n"))
		s.daemon = labtest.Start(t, s.node)
		s.awaitState("degraded")
		labtest.Expect(t, s.node, web, "b1")
		labtest.Expect(t, s.node, lab.TCP("172.21.9.9:80"), "refused")
		expectNoLoss()
	})
}

func TestOnlyTheInvalidServiceOfAnExportStays(t *testing.T) {
	export := func(addresses ...string) string {
		var text string
		for i, address := range addresses {
			text += fmt.Sprintf(`---
{apiVersion: v1, kind: Service, metadata: {name: e%[1]d, namespace: default}, spec: {clusterIP: %[2]s, ports: [{port: 8080}]}}
---
{apiVersion: v1, kind: Endpoints, metadata: {name: e%[1]d, namespace: default}, subsets: [{addresses: [{ip: 172.20.10.130}], ports: [{port: 8080}]}]}
`, i, address)
		}
		return text
	}
	eachScene(t, "", func(t *testing.T, s *scene) {
		invalid, deleted := lab.TCP("172.21.2.1:8080"), lab.TCP("172.21.2.3:8080")
		labtest.Check(t, s.node.WriteSource("export.yaml", export("172.21.2.1", "172.21.2.2", "172.21.2.3")))
		labtest.Await(t, s.A1, deleted, "b1")
		labtest.Check(t, s.daemon.Stop(), os.RemoveAll(s.node.StateDir()), s.node.WriteSource("export.yaml", export("127.0.0.1", "172.21.2.2")))
		for range 2 {
			s.daemon = labtest.Start(t, s.node)
			s.expectCode("skipped")
			labtest.Expect(t, s.A1, invalid, "b1")
			labtest.Expect(t, s.A1, deleted, "refused")
			labtest.Check(t, s.daemon.Stop())
		}
	})
}
