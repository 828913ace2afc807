package packets

import (
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// The mark that wg-quick gives its tunnel has our bit, 14.
func TestOthersConnectionsAreUntouchedWhateverTheirMarks(t *testing.T) {
	for name, rules := range map[string]string{
		"wg-quick": `
			-t mangle -A OUTPUT -m comment --comment tunnel -j MARK --set-mark 51820
			-t mangle -A POSTROUTING -m mark --mark 51820 -j CONNMARK --save-mark
			-t mangle -A PREROUTING -p udp -j CONNMARK --restore-mark`,
		"before translation": `
			-t mangle -A PREROUTING -j CONNMARK --set-mark 51820
			-t mangle -A PREROUTING -j MARK --set-mark 51820
			-t mangle -A OUTPUT -j CONNMARK --set-mark 51820
			-t mangle -A OUTPUT -j MARK --set-mark 51820`,
		"after translation": `
			-t mangle -A FORWARD -j CONNMARK --set-mark 51820
			-t mangle -A FORWARD -j MARK --set-mark 51820
			-t mangle -A INPUT -j CONNMARK --set-mark 51820`,
	} {
		t.Run(name, func(t *testing.T) {
			eachCluster(t, func(t *testing.T, c cluster) {
				labtest.NeedTools(t, "conntrack")
				c.routeFromOutside()
				labtest.Check(t, c.NodeA.Echo.Serve(9001))
				c.iptables(c.NodeA, rules+`
					-A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT
					-A FORWARD -p tcp --dport 9000 -j ACCEPT
					-P FORWARD DROP
					-t nat -A POSTROUTING -p udp --dport 9000 -m mark --mark 51820 -m connmark ! --mark 51820 -m comment --comment changed
					-t nat -A POSTROUTING -p udp --dport 9000 -m mark ! --mark 51820 -m comment --comment changed`)
				c.shell(c.NodeA, `
					iptables -w -t nat -A PREROUTING -p tcp --dport 7000 -j DNAT --to-destination 172.20.10.66:9000
					iptables -w -t nat -A PREROUTING -p tcp --dport 7001 -j DNAT --to-destination 172.20.10.66:9001`)
				c.serve(c.NodeA, web("$a2"))
				c.expect(
					path{c.Outside, "$node-a:9001/udp", "node-a"},
					path{c.Outside, "$a1:9000", "a1:9000/kept"},
					// Another program's published ports are neither masqueraded nor opened.
					path{c.Outside, "10.62.66.223:7000", "a1:9000/kept"},
					path{c.Outside, "10.62.66.223:7001", "timeout"},
					path{c.Outside, "$node-a:30080", "a2:8080/rewritten"},
					path{c.Outside, "$x1:80", "a2:8080/rewritten"},
				)
				if name != "after translation" {
					c.expect(path{c.NodeA, "$master:9000/udp", "master:9000/kept"})
					if n := c.counted(c.NodeA, "changed"); n > 0 {
						t.Errorf("%d connections lost their mark", n)
					}
				}
				tunnel := labtest.Hold(t, c.NodeA, c.to("$master:9000/udp")[0].FromPort(51820))
				labtest.Check(t, tunnel.Ask().Err)
				c.expectText("the tunnel's connection", c.shell(c.NodeA, "conntrack -L -p udp --sport 51820"), "sport=9000 dport=51820")
			})
		})
	}
}

func TestServicesOutliveAnOverwrittenConnectionMark(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.routeFromOutside()
		c.iptables(c.NodeA, "-t mangle -A FORWARD -j CONNMARK --set-mark 5\n-P FORWARD DROP")
		c.serve(c.NodeA, web("$a1"))
		c.expect(
			path{c.Outside, "$node-a:30080", "a1:8080/rewritten"},
			path{c.Outside, "$x1:80", "a1:8080/rewritten"},
			path{c.A1, "$1:80", "a1:8080/rewritten"},
			path{c.A2, "$1:80", "a1:8080/kept"},
		)
	})
}
