package explain

import "testing"

const ranged = `[services.ranged]
cluster_ip = "172.21.7.7"
ports = ["7000-7010"]
endpoints = ["172.20.10.67"]
`

func TestExplainSaysThatTheHostAnswers(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(ranged)
		c.shell(`ip address add 172.21.7.7/32 dev lo
			for chain in PREROUTING OUTPUT; do iptables -t raw -A $chain -d 172.21.7.7 -p tcp --dport 7000 -j NOTRACK; done`)
		if err := c.NodeA.Echo.Serve(7000); err != nil {
			t.Fatal(err)
		}
		for _, from := range []string{"", " --from 172.20.10.66"} {
			c.says(0, "explain 172.21.7.7:7000"+from, "the host answers in place of the service", "the host answers at this address", "!stillproxy diff")
			c.says(0, "explain 172.21.7.7:7001"+from, "sent to 172.20.10.67:7001")
		}
	})
}

func TestPortRangeIsKnownFromTheReceiptAlone(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(ranged)
		c.write("# none")
		c.says(0, "explain ranged:7005", "sent to 172.20.10.67:7005")
		c.says(1, "diff", "7000-7010/tcp")
	})
}
