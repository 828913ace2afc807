package packets

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab/labtest"
)

// checkedServices each make the daemon listen on a health check node port.
func checkedServices(n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, "[services.checked%d]\ncluster_ip = '172.21.%d.%d'\nports = [{ port = 80, node_port = %d }]\n"+
			"external_traffic_policy = 'Local'\nhealth_check_node_port = %d\n", i, 10+i/250, 1+i%250, 20000+i, 30000+i)
	}
	return text.String()
}

func TestModeChangesWithMoreThan1024Descriptors(t *testing.T) {
	nftablesCluster(t, func(t *testing.T, c cluster) {
		many := checkedServices(1100)
		c.set(c.NodeA, "proxy_mode = 'iptables'")
		c.serve(c.NodeA, many)
		labtest.Eventually(t, func() error {
			conn, err := c.Outside.Dial("tcp", c.NodeA.IP.String()+":31099")
			if err == nil {
				err = conn.Close()
			}
			return err
		})
		for _, step := range []struct{ mode, endpoint string }{{"nftables", "b1"}, {"iptables", "b2"}} {
			c.set(c.NodeA, "proxy_mode = '"+step.mode+"'")
			c.change(c.NodeA, many+plain(1, "$"+step.endpoint))
			c.expect(path{c.A1, "$1:8080", step.endpoint})
			if tables := c.shell(c.NodeA, "nft list tables"); strings.Contains(tables, "stillproxy") != (step.mode == "nftables") {
				t.Errorf("in %s mode the tables are\n%s", step.mode, tables)
			}
		}
	})
}

func TestMoreNodePortsThanDescriptorsStopNoSync(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		daemon := c.serve(c.NodeA, "")
		labtest.Check(t, unix.Prlimit(daemon.PID(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 200, Max: 200}, nil))
		many := checkedServices(220)
		c.change(c.NodeA, many)
		labtest.Check(t, daemon.WaitLog("too many open files"))
		c.write(c.NodeA, many+plain(1, "$b1"))
		c.await(path{c.A1, "$1:8080", "b1"})
		c.expectText("the status", c.NodeA.Stillproxy("status").Stdout, "raise LimitNOFILE")
	})
}
