package faults

import (
	"testing"

	"stillproxy/internal/lab"
	"stillproxy/internal/lab/labtest"
)

func TestRulesAreKeptUpWhileANewRangeIsRefused(t *testing.T) {
	const settings = rarelySync + `
		[overrides."default/sticky"]
		session_affinity = "None"
		health_check = { type = "tcp", interval = "200ms", timeout = "10s", fall = 1 }`
	eachScene(t, settings, func(t *testing.T, s *scene) {
		want := s.rules()
		// Every service is valid in this range, but it covers the bridge.
		labtest.Check(t, s.node.WriteSettings(`
			service_cidr = ["172.16.0.0/12", "fd00:21::/112"]
			cluster_cidr = ["172.20.0.0/16", "fd00:20::/32"]
			`+settings))
		s.expectProblem(s.awaitState("failing"), "service range 172.16.0.0/12 overlaps")
		s.move(s.B2)

		labtest.Shell(t, s.node, "iptables -w -t nat -F; ip route del 172.21.0.0/16")
		s.awaitRules(want)
		s.B2.Echo.Stop()
		labtest.Await(t, s.A1, sticky, "a2 b1")
		labtest.Expect(t, s.A1, moving, "b1")
		s.expectProblem(s.awaitState("failing"), "service range 172.16.0.0/12 overlaps")

		labtest.Check(t, s.B2.Echo.Start(), s.node.WriteSettings(lab.Ranges+settings))
		s.awaitState("ok")
		labtest.Await(t, s.A1, moving, "b2")
	})
}
