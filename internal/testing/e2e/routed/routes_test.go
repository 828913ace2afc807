package routed

import (
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const (
	vip, vip6 = "192.0.2.10", "2001:db8:100::10"
	announce  = "[announce]\naddresses = [\"192.0.2.0/24\", \"2001:db8:100::/64\", \"10.62.66.100\"]\n"
	routed    = announce + "route_table = 115\n"
	// web is served by the master, which does not run stillproxy.
	web = `[services.web]
external_ips = ["192.0.2.10", "2001:db8:100::10"]
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["10.62.66.254", "fd00:62::254"]
`
	both = vip + ":1 " + vip6 + ":1"
)

func set(t *testing.T, node *lab.Host, settings string) {
	t.Helper()
	labtest.Check(t, node.WriteSettings(lab.Ranges+settings))
}

// start runs node-a, to which the outside host routes the addresses whatever it announces.
func start(t *testing.T, backend lab.Backend, settings, source string) (*lab.Lab, *lab.Daemon) {
	t.Helper()
	l := labtest.New(t, lab.Options{Backend: backend})
	labtest.Check(t, l.Outside.AddRoute(netip.MustParsePrefix("2001:db8:100::/64"), l.NodeA.IP6), l.NodeA.WriteSource("web.toml", source))
	set(t, l.NodeA, settings)
	return l, labtest.Start(t, l.NodeA)
}

// routesIn lists stillproxy's routes in a table, as "address:metric".
func routesIn(t *testing.T, node *lab.Host, table int) string {
	t.Helper()
	script := `(ip -4 route show table all; ip -6 route show table all) | sed -n 's/ dev lo table %d proto 115.* metric \([0-9]*\).*/:\1/p'`
	return strings.Join(strings.Fields(labtest.Shell(t, node, fmt.Sprintf(script, table))), " ")
}

func awaitRoutes(t *testing.T, node *lab.Host, table int, want string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if got := routesIn(t, node, table); got != want {
			return fmt.Errorf("table %d has %q, want %q\n%s", table, got, want, node.Stillproxy("status").Stdout)
		}
		return nil
	})
}

func awaitStatus(t *testing.T, node *lab.Host, text string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if got := node.Stillproxy("status").Stdout; !strings.Contains(got, text) {
			return fmt.Errorf("status lacks %q:\n%s", text, got)
		}
		return nil
	})
}

func TestARoutedAddressBehavesAsAFloatingOne(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "ping")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, _ := start(t, backend, routed, strings.Replace(web, `["192`, `["10.62.66.100", "192`, 1))
		awaitRoutes(t, l.NodeA, 115, "10.62.66.100:1 "+both)
		labtest.Check(t, l.NodeA.LiftICMPLimits())
		for _, addr := range []string{vip, "[" + vip6 + "]"} {
			labtest.Expect(t, l.Outside, lab.TCP(addr+":80"), "master")
			labtest.Expect(t, l.Outside, lab.TCP(addr+":81"), "refused")
			labtest.Check(t, l.Outside.Run("ping", "-c1", "-W10", strings.Trim(addr, "[]")))
		}
		if macs, err := l.Outside.WhoHas(netip.MustParseAddr("10.62.66.100")); len(macs) > 0 || err != nil {
			t.Errorf("ARP was answered by %v (%v)", macs, err)
		}
		awaitStatus(t, l.NodeA, "node-a, by a route with metric 1")
		if _, body := get(t, l.NodeA, "127.0.0.1:10249/metrics"); !strings.Contains(body, `stillproxy_route_metric{address="192.0.2.10"} 1`) {
			t.Errorf("the metrics lack the route:\n%s", body)
		}

		// The same daemon changes over to ARP, and back.
		for _, step := range []struct {
			settings, routes string
			answers          int
		}{{announce + `peers = ["10.62.66.223"]`, "", 1}, {routed, "10.62.66.100:1 " + both, 0}} {
			set(t, l.NodeA, step.settings)
			awaitRoutes(t, l.NodeA, 115, step.routes)
			labtest.Eventually(t, func() error {
				if macs, err := l.Outside.WhoHas(netip.MustParseAddr("10.62.66.100")); len(macs) != step.answers {
					return fmt.Errorf("ARP was answered by %v (%w)", macs, err)
				}
				return nil
			})
		}
	})
}

func TestRoutesFollowTheSettingAndOutliveTheDaemon(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, daemon := start(t, backend, routed, web)
		node := l.NodeA
		labtest.Shell(t, node, "ip route add blackhole 192.0.2.77 table 115; ip route add "+vip+" dev lo table 115 metric 50")
		awaitRoutes(t, node, 115, both)
		labtest.Shell(t, node, "ip route flush table 115 proto 115; ip -6 route flush table 115")
		awaitRoutes(t, node, 115, both)

		monitor := node.Command("sh", "-c", "exec ip monitor route >"+node.Path("events"))
		labtest.Check(t, monitor.Start())
		awaitEvent := func(mark string) {
			labtest.Eventually(t, func() error {
				_, err := node.Shell("ip route add blackhole " + mark + " table 7; ip route flush table 7; grep " + mark + " " + node.Path("events"))
				return err
			})
		}
		awaitEvent("198.51.100.1")
		labtest.Check(t, daemon.Stop())
		labtest.Start(t, node).Kill()
		daemon = labtest.Start(t, node)
		awaitStatus(t, node, "by a route with metric 1")
		awaitEvent("198.51.100.2")
		if events := labtest.Shell(t, node, "cat "+node.Path("events")); strings.Contains(events, "table 115") {
			t.Errorf("a restart touched the routes:\n%s", events)
		}

		set(t, node, announce+"route_table = 1000")
		awaitRoutes(t, node, 1000, both)
		awaitRoutes(t, node, 115, "")

		labtest.Check(t, daemon.Stop())
		set(t, node, "")
		daemon = labtest.Start(t, node)
		awaitRoutes(t, node, 1000, "")

		set(t, node, routed)
		awaitRoutes(t, node, 115, both)
		labtest.Check(t, daemon.Stop())
		labtest.Stillproxy(t, node, "cleanup")
		awaitRoutes(t, node, 115, "")
		if left := labtest.Shell(t, node, "ip route show table 115"); strings.Count(left, "\n") != 2 {
			t.Errorf("of two routes of others, these are left:\n%s", left)
		}
	})
}

func TestNoRouteIsKeptWithoutItsRules(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, _ := start(t, backend, routed, web)
		node := l.NodeA
		awaitRoutes(t, node, 115, both)
		_, unblock, err := node.BlockWrites()
		labtest.Check(t, err, node.WriteSource("new.toml", strings.NewReplacer("web", "new", `10", "2001:db8:100::10`, "11").Replace(web)))
		if backend != lab.Native { // There the rules have gone already.
			awaitRoutes(t, node, 115, vip+":2 "+vip6+":2")
			labtest.Shell(t, node, "iptables -t nat -F")
		}
		awaitRoutes(t, node, 115, vip6+":2")
		labtest.Check(t, unblock())
		awaitRoutes(t, node, 115, vip+":1 192.0.2.11:1 "+vip6+":1")
	})
}

func TestARouteGoesOnlyWhenNothingCanBeServed(t *testing.T) {
	t.Parallel()
	const (
		head  = "external_ips = [\"192.0.2.10\"]\n"
		local = "[services.local]\n" + head + "ports = [{ port = 81, target_port = 8080 }]\nexternal_traffic_policy = \"Local\"\n"
		far   = "[services.far]\n" + head + "ports = [{ port = 80, target_port = 8080 }]\nendpoints = [\"10.62.66.254\"]\n"
		near  = "[services.near]\n" + head + "ports = [{ port = 82, target_port = 8080 }]\nendpoints = [\"172.20.10.66\"]\n"
		check = "health_check = { type = \"tcp\", interval = \"100ms\" }\n"
	)
	t.Run("endpoints", func(t *testing.T) {
		t.Parallel()
		labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
			l, daemon := start(t, backend, routed, "")
			node := l.NodeA
			for _, step := range [][2]string{
				{local + `endpoints = ["172.20.10.66", "172.20.10.130"]`, vip + ":1"},
				{local + `endpoints = ["172.20.10.130"]`, ""},
				{far + local + `endpoints = ["172.20.10.130"]`, vip + ":4"},
				{local + `endpoints = []`, ""},
				{far + local + `endpoints = []`, vip + ":1"},
				{far + check + near + check, vip + ":1"},
			} {
				labtest.Check(t, node.WriteSource("web.toml", step[0]))
				labtest.Stillproxy(t, node, "reload", "--force")
				awaitRoutes(t, node, 115, step[1])
			}
			l.Master.Echo.Stop()
			l.A1.Echo.Stop()
			awaitRoutes(t, node, 115, "")
			awaitStatus(t, node, "has withdrawn its route for "+vip)

			labtest.Check(t, daemon.Stop())
			daemon = labtest.Start(t, node)
			awaitStatus(t, node, "has withdrawn its route for "+vip)
			if strings.Contains(daemon.Log(), "route was added") {
				t.Error("a restart brought the route back")
			}
			labtest.Check(t, l.A1.Echo.Start())
			awaitRoutes(t, node, 115, vip+":1")
		})
	})
	t.Run("firewall", func(t *testing.T) {
		t.Parallel()
		labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
			l, _ := start(t, backend, routed, far+near)
			awaitRoutes(t, l.NodeA, 115, vip+":1")
			for _, step := range [][2]string{
				{"-A PREROUTING -d " + vip + " -p tcp --dport 80 -j DROP", vip + ":5"},
				{"-A PREROUTING -d " + vip + " -j DROP", ""},
				{"-F PREROUTING", vip + ":1"},
			} {
				labtest.Shell(t, l.NodeA, "iptables -t raw "+step[0])
				awaitRoutes(t, l.NodeA, 115, step[1])
			}
		})
	})
}

func TestClientsThatAreAnsweredOutweighProbes(t *testing.T) {
	t.Parallel()
	l, daemon := start(t, lab.NFT, routed, web+`health_check = { type = "tcp", interval = "100ms", timeout = "100ms" }`)
	awaitRoutes(t, l.NodeA, 115, both)
	stream := l.Outside.StartTraffic(lab.TCP(vip+":80"), 20*time.Millisecond)
	// The node's own connections fail in both families, and only IPv4 has clients.
	labtest.Shell(t, l.NodeA, "for tool in iptables ip6tables; do $tool -I OUTPUT -p tcp --dport 8080 -j DROP; done")
	awaitRoutes(t, l.NodeA, 115, vip+":1 "+vip6+":5")
	awaitStatus(t, l.NodeA, "gets no answer to its own probes")
	if strings.Contains(daemon.Log(), "route was withdrawn") {
		t.Error("a route was withdrawn, though its address could be served")
	}

	// Now clients fail too.
	stream.Stop()
	labtest.Shell(t, l.Master, "iptables -I INPUT -p tcp --dport 8080 -j DROP")
	labtest.Eventually(t, func() error {
		l.Outside.Ask(lab.TCP(vip + ":80").Within(1500 * time.Millisecond))
		if got := routesIn(t, l.NodeA, 115); got != vip6+":5" {
			return fmt.Errorf("the table has %q", got)
		}
		return nil
	})
}

func TestASourceAddressIsRoutedWithItsService(t *testing.T) {
	t.Parallel()
	source := web + "source_address = [\"192.0.2.99\"]\n"
	l, _ := start(t, lab.NFT, routed, source)
	awaitRoutes(t, l.NodeA, 115, vip+":1 192.0.2.99:1 "+vip6+":1")
	awaitStatus(t, l.NodeA, "replies to the source address 192.0.2.99")
	labtest.Check(t, l.NodeA.WriteSource("web.toml", source+`external_traffic_policy = "Local"`))
	awaitRoutes(t, l.NodeA, 115, "")
}

func TestMaintenanceShowsInHealthzAndDrained(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, _ := start(t, backend, `maintenance = ["node-b"]`, web)
		node := l.NodeA
		expectCodes := func(healthz int) {
			t.Helper()
			for path, want := range map[string]int{"healthz": healthz, "livez": 200, "node": 200} {
				if code, body := get(t, l.Outside, "10.62.66.223:10256/"+path); code != want {
					t.Errorf("/%s gives %d, want %d: %s", path, code, want, body)
				}
			}
		}
		expectCodes(http.StatusOK)
		through := []*lab.Conn{labtest.Hold(t, l.Outside, lab.TCP(vip+":80")), labtest.Hold(t, l.Outside, lab.TCP("["+vip6+"]:80"))}
		// These end with the machine anyway.
		labtest.Hold(t, node, lab.TCP(vip+":80"))
		labtest.Hold(t, l.A1, lab.TCP(vip+":80"))

		// The second time the addresses are withdrawn, but packets have only just passed.
		for _, settings := range []string{"", routed} {
			set(t, node, "maintenance = [\"node-a\"]\n"+settings)
			labtest.Stillproxy(t, node, "reload")
			expectCodes(http.StatusServiceUnavailable)
			labtest.Eventually(t, func() error {
				labtest.Check(t, through[0].Ask().Err, through[1].Ask().Err)
				if r := node.Stillproxy("drained", "node-a"); r.Code != 1 || !strings.Contains(r.Stderr, "carries 2 open connections") {
					return fmt.Errorf("drained gives %+v", r)
				}
				return nil
			})
		}
		set(t, node, `maintenance = ["node-a"]`)
		labtest.Stillproxy(t, node, "reload")
		through[0].Close()
		through[1].Close()
		labtest.Stillproxy(t, node, "drained", "node-a", "--wait", "1m")
	})
}

func get(t *testing.T, from *lab.Host, url string) (code int, body string) {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DialContext: from.DialContext, DisableKeepAlives: true}}
	response, err := client.Get("http://" + url)
	labtest.Check(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	labtest.Check(t, err)
	return response.StatusCode, string(text)
}
