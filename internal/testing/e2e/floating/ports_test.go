package floating

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func ping(h *lab.Host, addr netip.Addr) error {
	output, err := h.Shell("ping -n -c 2 -i 0.05 -w 10 " + addr.String())
	if err == nil && (strings.Count(output, "bytes from "+addr.String()) < 2 || strings.Contains(output, "From") || strings.Contains(output, "DUP")) {
		err = fmt.Errorf("ping from %s:\n%s", h.Name, output)
	}
	return err
}

func TestAnAddressServesAnswersPingAndRefusesTheRest(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "ping")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		c := newCluster(t, backend, 2)
		labtest.Check(t, c.NodeA.Echo.Serve(22, 8080), c.NodeA.SetSysctls("net.ipv6.icmp.ratelimit=0"))
		c.write(service(1, onLAN, both...) + "[services.other]\ncluster_ip = ['172.21.1.2', 'fd00:21::2']\nports = [{ port = 8080, node_port = 30080 }]\n" + onLAN)
		c.startInTurn()
		expect := func(clients ...*lab.Host) {
			t.Helper()
			for _, addr := range both {
				at := func(port uint16) string { return netip.AddrPortFrom(addr, port).String() }
				for _, client := range clients {
					labtest.Expect(t, client, http(addr), "web")
					labtest.Expect(t, client, lab.UDP(at(53)), "web")
					labtest.Check(t, ping(client, addr))
					for _, closed := range []lab.Flow{lab.TCP(at(22)), lab.TCP(at(8080)), lab.TCP(at(30080)), lab.TCP(at(7956)), lab.UDP(at(8080))} {
						labtest.Expect(t, client, closed, "refused")
					}
				}
			}
		}
		expect(c.Outside, c.NodeA, c.NodeB)
		labtest.Check(t, ping(c.A1, both[0]), ping(c.A1, both[1]))
		labtest.Stillproxy(t, c.NodeA, "diff")
		labtest.Stillproxy(t, c.NodeA, "reload")
		if log := daemon(c.NodeA).Log(); strings.Contains(log, "repaired rules") {
			t.Errorf("the kernel spells the rules otherwise:\n%s", log)
		}

		labtest.Check(t, daemon(c.NodeA).Stop())
		expect(c.Outside)

		labtest.Stillproxy(t, c.NodeA, "cleanup")
		left := labtest.Shell(t, c.NodeA, "iptables-save; ip6tables-save; nft list ruleset; ip address; ip maddress; ip route show table all; ip -6 route show table all")
		if strings.Contains(left, "10.62.66.100") || strings.Contains(left, "fd00:62::100") || strings.Contains(left, "ff00:100") {
			t.Errorf("cleanup left:\n%s", left)
		}
	})
}
