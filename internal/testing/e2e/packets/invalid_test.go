package packets

import (
	"fmt"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestInvalidServiceChangesNothing(t *testing.T) {
	bad := func(keys string) string { return "[services.bad]\n" + keys + "\n" }
	cases := map[string]string{ // by what the message must name
		"172.22.0.1": bad("cluster_ip = \"172.22.0.1\"\nports = [80]"),
		"fd00:22::1": bad("cluster_ip = \"fd00:22::1\"\nports = [80]"),
		"172.21.1.1": bad("cluster_ip = \"172.21.1.1\"\nports = [\"70-90\"]"),
		"192.0.2.1":  bad("cluster_ip = [$2]\nports = [80]\nexternal_ips = \"192.0.2.1\""),
		"30080":      bad("cluster_ip = [$2]\nports = [{ port = 81, node_port = 30080 }]"),
		"protected":  bad("cluster_ip = [$2]\nports = [{ port = 81, node_port = 22 }]"),
	}
	for _, address := range []string{"127.0.0.1", "::1", "169.254.7.7", "fe80::1", "224.0.0.5", "ff02::5", "0.0.0.0", "::"} {
		for _, key := range []string{"endpoints", "external_ips"} {
			cases[fmt.Sprintf("%s %s", address, key)] = bad(fmt.Sprintf("cluster_ip = [$2]\nports = [80]\n%s = [%q]", key, address))
		}
	}
	eachCluster(t, func(t *testing.T, c cluster) {
		c.write(c.NodeA, web("$b1"))
		labtest.Stillproxy(t, c.NodeA, "apply")
		before := c.kernel(c.NodeA)
		c.write(c.NodeA, web("$b2")) // Not even this valid change may be applied.
		for name, service := range cases {
			labtest.Check(t, c.NodeA.WriteSource("wrong.toml", c.expand(service)))
			result := c.NodeA.Stillproxy("apply")
			if result.Code != 1 {
				t.Errorf("%s: exit status %d, want 1\n%s", name, result.Code, result.Stderr)
			}
			c.expectText("the error", result.Stderr, "wrong.toml:", strings.Fields(name)[0])
		}
		if after := c.kernel(c.NodeA); after != before {
			t.Errorf("before:\n%s\nafter:\n%s", before, after)
		}
		c.expect(path{c.A1, "$1:80", "b1"})
	})
}

func TestRangeThatWouldCutTheHostOffIsRefused(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		before := c.kernel(c.NodeA)
		for _, overlap := range []struct{ serviceRange, clusterIP, link string }{
			{"10.0.0.0/8", "10.1.1.1", "eth0"}, // It covers the host's address.
			{"fd00:62::/48", "fd00:62:0:1::1", "eth0"},
		} {
			labtest.Check(t, c.NodeA.WriteSettings(fmt.Sprintf(
				"service_cidr = %q\n[services.web]\ncluster_ip = %q\nports = [80]", overlap.serviceRange, overlap.clusterIP)))
			result := c.NodeA.Stillproxy("apply")
			if result.Code != 1 {
				t.Errorf("%s: exit status %d, want 1", overlap.serviceRange, result.Code)
			}
			c.expectText("the error", result.Stderr, overlap.serviceRange, overlap.link)
		}
		if after := c.kernel(c.NodeA); after != before {
			t.Errorf("before:\n%s\nafter:\n%s", before, after)
		}
		c.expectSysctl(c.NodeA, "net.ipv4.conf.all.send_redirects", "1")

		// kube-proxy's IPVS mode leaves every cluster IP on this link.
		c.shell(c.NodeA, "ip link add kube-ipvs0 type bridge; ip address add 172.21.1.1/32 dev kube-ipvs0")
		c.set(c.NodeA, "")
		c.serve(c.NodeA, web("$b1"))
		c.expect(path{c.A1, "$1:80", "b1"}, path{c.NodeA, "$1:80", "b1"})
	})
}
