package packets

import (
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestSourceRangesCloseTheFamilyThatHasNone(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		const v4, v6 = "192.0.2.2:80", "[2001:db8::2]:80"
		service := web("$b1") + "load_balancer_ips = [$x2]\n"
		c.serve(c.NodeA, service)
		for _, step := range []struct{ ranges, open, closed string }{{"172.20.0.0/16", v4, v6}, {"::/0", v6, v4}} {
			c.change(c.NodeA, service)
			held := labtest.Hold(t, c.A1, lab.UDP(step.closed))
			c.change(c.NodeA, service+"load_balancer_source_ranges = '"+step.ranges+"'")
			c.expect(
				path{c.A1, step.open, "b1"},
				path{c.A1, step.closed, "timeout"},
				path{c.A1, "$1:80", "b1"},
				path{c.A1, "$x1:80", "b1"},
			)
			if answer := held.Ask(); answer.Err == nil {
				t.Errorf("an open connection to %s still gets %s", step.closed, answer)
			}
			client := c.A1.IP
			if step.closed == v6 {
				client = c.A1.IP6
			}
			explained := c.NodeA.Stillproxy("explain", step.closed, "--from", client.String())
			c.expectText("explain", explained.Stdout, "not in the service's load_balancer_source_ranges")
			labtest.Stillproxy(t, c.NodeA, "diff")
		}
	})
}

func TestExportWithOnlyRangesOfAFamilyThatItLacksIsClosed(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		labtest.Check(t, c.NodeA.WriteSource("web.yaml", `
{kind: Service, apiVersion: v1, metadata: {name: web},
  spec: {type: LoadBalancer, clusterIP: "fd00:21::1", ports: [{port: 8080}], loadBalancerSourceRanges: [10.0.0.0/8]},
  status: {loadBalancer: {ingress: [{ip: "2001:db8::2"}]}}}
---
{kind: Endpoints, apiVersion: v1, metadata: {name: web},
  subsets: [{addresses: [{ip: "fd00:20:128::130"}], ports: [{port: 8080}]}]}
`))
		labtest.Start(t, c.NodeA)
		c.expect(path{c.A1, "[fd00:21::1]:8080", "b1"}, path{c.A1, "[2001:db8::2]:8080", "timeout"})
	})
}
