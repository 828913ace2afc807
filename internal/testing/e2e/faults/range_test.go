package faults

import (
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestARangeOverTheDefaultRouteIsRejected(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		for ranges, want := range map[string]string{
			`"172.21.0.0/16", "fd00:21::/112", "10.62.66.0/30"`:   "the default route's gateway",
			`"172.21.0.0/16", "fd00:21::/112", "10.62.66.192/27"`: "the default route's source address",
			`"172.21.0.0/16", "fd00:21::/112", "fd00:62::/64"`:    "fd00:62::/64 covers",
		} {
			text := "service_cidr = [" + ranges + "]\n" + rarelySync
			labtest.Check(t, s.node.WriteSettings(text))
			if r := s.node.Stillproxy("reload"); r.Code != 1 || !strings.Contains(r.Stderr, want) {
				t.Errorf("reload: %+v", r)
			}
		}
		settings, draft := s.node.Path("stillproxy.toml"), s.node.Path("draft")
		labtest.Check(t, os.Link(settings, draft))
		if r := s.node.Stillproxy("check"); r.Code != 0 || !strings.Contains(r.Stderr, "cut this host off") {
			t.Errorf("check: %+v", r)
		}
		if r := s.node.Stillproxy("check", "--as", settings, draft); r.Code != 1 || !strings.Contains(r.Stderr, "cut this host off") {
			t.Errorf("check --as: %+v", r)
		}

		labtest.Check(t, s.daemon.Stop())
		labtest.Shell(t, s.node, "iptables -w -t nat -F")
		s.daemon = labtest.Start(t, s.node)
		s.expectProblem(s.awaitState("degraded"), "cut this host off")
		s.move(s.B2)
		labtest.Await(t, s.A1, moving, "b2")
		labtest.Check(t, s.node.WriteSettings(lab.Ranges+rarelySync))
		s.awaitState("ok")
	})
}
