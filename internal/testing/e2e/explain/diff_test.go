package explain

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// bystanders are enough services for the dispatch tree to have branches.
func bystanders(n int) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, "[services.other%d]\ncluster_ip = \"172.21.%d.%d\"\nports = [80]\nendpoints = [\"172.20.10.67\"]\n", i, 2+i/250, 1+i%250)
	}
	return b.String()
}

const web = `[services.web]
cluster_ip = "172.21.1.1"
ports = [{ name = "http", port = 80, target_port = 8080, node_port = 30080 }]
endpoints = ["172.20.10.66", "172.20.10.130"]
`

func (c cluster) diffIs(want string) {
	c.t.Helper()
	if got, status := c.run("diff"); status != 1 || got != want+"\n" {
		c.t.Errorf("diff: want exit status 1 and\n%s", want)
	}
}

func TestDiffNamesEachKindOfChange(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		others := bystanders(255) // One more service makes the tree a level deeper.
		c.write(others + web)
		c.says(1, "diff", "and 244 more", "the kernel has none of stillproxy's chains", "+ route 172.21.0.0/16 dev docker0", "256 services to add")
		c.says(1, "diff --all", "+ default/web added (address 172.21.1.1; ports 80/tcp; endpoints 172.20.10.130, 172.20.10.66)", "!more")
		c.apply(others + web)
		c.says(0, "diff", "no difference")

		edit := func(old, with string) string { return strings.Replace(web, old, with, 1) }
		for _, change := range []struct{ service, want string }{
			{edit("10.66", "10.131"), "endpoints 172.20.10.130, 172.20.10.66 → 172.20.10.130, 172.20.10.131"},
			{edit(`"172.20.10.66"`, `{ address = "172.20.10.66", weight = 3 }`), "endpoint 172.20.10.66 weight 1 → 3"},
			{edit("port = 80", "port = 81"), "ports 80/tcp → 81/tcp"},
			{edit("}]", `}, "1000-1010"]`), "ports 80/tcp → 1000-1010/tcp, 80/tcp"},
			{edit("30080", "30081"), "node_port 30080 → 30081"},
			{edit(".1.1", ".1.2"), "cluster_ip 172.21.1.1 → 172.21.1.2"},
			{web + `external_ips = ["192.0.2.1"]`, "external_ips none → 192.0.2.1"},
			{web + `internal_traffic_policy = "Local"`, "internal_traffic_policy Cluster → Local"},
			{web + "external_traffic_policy = \"Local\"\nhealth_check_node_port = 32000", "health_check_node_port none → 32000\n external_traffic_policy Cluster → Local"},
			{web + `session_affinity = "ClientIP"`, "session_affinity None → ClientIP"},
			{web + `allow_from = ["10.0.0.0/8"]`, "allow_from none → 10.0.0.0/8"},
		} {
			c.write(others + change.service)
			c.diffIs("~ default/web " + change.want + "\n1 service to change")
		}
		c.write(others + edit(`"172.21.1.1"`, `["172.21.1.1", "fd00:21::1"]`))
		c.says(1, "diff", "~ default/web cluster_ip 172.21.1.1 → 172.21.1.1, fd00:21::1\n", "1 service to change")
		c.write(others)
		c.diffIs("- default/web removed (address 172.21.1.1; ports 80/tcp; endpoints 172.20.10.130, 172.20.10.66)\n1 service to remove")
		c.write(others + web + "[services.new]\ncluster_ip = \"172.21.200.1\"\nports = [443]\nendpoints = [\"172.20.10.70\"]")
		c.diffIs("+ default/new added (address 172.21.200.1; ports 443/tcp; endpoints 172.20.10.70)\n1 service to add")

		c.write(others + edit("10.130", "10.131"))
		rules := []string{"# IPv4 nat", "- -A STILL-SVC-", "--to-destination 172.20.10.130:8080\n", "--to-destination 172.20.10.131:8080\n"}
		masquerading := []string{"~ nat STILL-CLUSTER - -A STILL-CLUSTER -s 172.20.0.0/16", "IPv6 nat STILL-CLUSTER", "!default/"}
		if c.native() {
			rules = []string{"# IPv4 table stillproxy", "- @address-slot-1: 172.21.1.1 . tcp . 80 : 172.20.10.130 . 8080\n", "+ @nodeport-slot-1: tcp . 30080 : 172.20.10.131 . 8080\n"}
			masquerading = []string{"~ table stillproxy snat-cluster-ip", "- snat-cluster-ip: ip saddr 172.20.0.0/16 fib saddr type != local return", "IPv6 table stillproxy snat-cluster-ip", "!default/"}
		}
		c.says(1, "diff --rules", rules...)
		c.says(1, "diff "+c.NodeA.SourceDir(), "~ default/web")
		draft := c.NodeA.Path("draft")
		labtest.Check(t, os.WriteFile(draft, []byte(others+edit("30080", "30082")), 0o600))
		c.says(1, "diff --as "+c.NodeA.SourceDir()+"/services.toml "+draft, "~ default/web node_port 30080 → 30082\n1 service to change")
		c.says(2, "diff --as "+c.NodeA.SourceDir()+"/second.toml "+draft, "also defined", "cannot compare")
		c.says(2, "diff --as "+draft, "stillproxy diff --as DEST FILE")
		c.write(others + web)
		labtest.Check(t, c.NodeA.WriteSettings(lab.Ranges+"masquerade_all = true"))
		c.says(1, "diff", masquerading...)
		labtest.Check(t, c.NodeA.WriteSettings(`service_cidr = ["172.21.0.0/16", "10.62.0.0/16"]`))
		c.says(2, "diff", "cut this host off")
		c.write("[broken")
		c.says(2, "diff", "services.toml:1", "cannot compare")
	})
}

type handEdit struct{ script, want string }

func (c cluster) native() bool { return c.NodeA.Backend == lab.Native }

func (c cluster) ruleEdits() []handEdit {
	if !c.native() {
		pick := strings.TrimSpace(c.shell(`iptables -t nat -S | sed -n 's/.*default.web.* -g STILL-SVC/STILL-SVC/p'`))
		return []handEdit{
			{"iptables -t nat -D " + pick + " 1", "~ default/web + -A " + pick + " -p tcp -m statistic"},
			{"iptables -t nat -I " + pick + " -j RETURN", "~ default/web - -A " + pick + " -j RETURN"},
			{"iptables -t nat -R " + pick + " 2 -p tcp -s 10.0.0.1 -j DNAT --to 172.20.10.130:8080", "~ default/web - -A " + pick + " -s 10.0.0.1/32"},
			{"iptables -t nat -F STILL-NODEPORTS", "~ default/web + -A STILL-NODEPORTS -p tcp -m tcp --dport 30080"},
			{"iptables -t nat -D STILL-ADDRESSES 2", "~ nat STILL-ADDRESSES + -A STILL-ADDRESSES -d"},
			{"iptables -t nat -D STILL-HAIRPIN 1", "~ nat STILL-HAIRPIN + -A STILL-HAIRPIN -s 172.20.10.66/32"},
			{"iptables -I STILL-FORWARD -j DROP", "~ filter STILL-FORWARD - -A STILL-FORWARD -j DROP"},
			{"iptables -t nat -N STILL-OLD", "~ nat STILL-OLD - -N STILL-OLD"},
			{"iptables -t nat -D OUTPUT -j STILL-SERVICES", "~ nat OUTPUT + -A OUTPUT -j STILL-SERVICES"},
			{"iptables -t nat -A OUTPUT -j STILL-SERVICES", "~ nat OUTPUT - -A OUTPUT -j STILL-SERVICES"},
			{"iptables -I FORWARD -j ACCEPT", "-j STILL-GUARD-FORWARD # in the wrong place"},
			{"nft add table ip stillproxy", "- table stillproxy # left from nftables mode"},
		}
	}
	labtest.NeedTools(c.t, "nft")
	const slot, pick = " element ip stillproxy address-slot-1 { 172.21.1.1 . tcp . 80", " ip stillproxy pick/default/sticky/tcp"
	return []handEdit{
		{"nft 'delete" + slot + " }'", "~ default/web + @address-slot-1: 172.21.1.1 . tcp . 80 : 172.20.10.130 . 8080\n"},
		{"nft 'delete" + slot + " }; add" + slot + " : 10.0.0.1 . 1 }'", "~ default/web - @address-slot-1: 172.21.1.1 . tcp . 80 : 10.0.0.1 . 1\n"},
		{"nft flush set ip stillproxy nodeports", "~ default/web + @nodeports: tcp . 30080"},
		{"nft flush map ip stillproxy nodeport-sources", "~ default/web + @nodeport-sources: tcp . 30080 : goto snat-all"},
		{"nft 'add element ip stillproxy addresses { 10.0.0.1 . udp . 9 }'", "- @addresses: 10.0.0.1 . udp . 9"},
		{"nft 'add element ip stillproxy address-chains { * : drop }'", "- @address-chains: *"},
		{"nft flush set ip stillproxy hairpins", "+ @hairpins: 172.20.10.66 . 172.20.10.66"},
		{"nft insert rule" + pick + " ip saddr 10.0.0.0/9 drop", "~ default/sticky - pick/default/sticky/tcp: ip saddr 10.0.0.0/9 drop # handle"},
		{"nft flush chain" + pick, "~ default/sticky + pick/default/sticky/tcp: "},
		{"nft insert rule ip stillproxy services tcp dport 80 accept", "- services: meta l4proto tcp th dport 80 accept # handle"},
		{"nft flush chain ip stillproxy output", "+ output: jump services"},
		{"nft delete chain ip stillproxy postrouting", "+ chain postrouting"},
		{"nft add chain ip stillproxy old", "- chain old"},
		{"nft 'add set ip stillproxy old { type mark; }'", "- set old"},
		{"nft 'add table ip stillproxy { flags dormant; }'", "- the table is dormant"},
		{"iptables -P FORWARD DROP", "+ -A FORWARD -j STILL-FORWARD"},
		{"iptables -I STILL-FORWARD -j DROP", "~ filter STILL-FORWARD - -A STILL-FORWARD -j DROP"},
		{"iptables -F STILL-MATCH-NODEPORTS", "+ -A STILL-MATCH-NODEPORTS -p tcp"},
		{"iptables -D FORWARD -j STILL-FORWARD", "~ filter FORWARD + -A FORWARD -j STILL-FORWARD"},
		{"iptables -t nat -N STILL-OLD", "- -N STILL-OLD"},
		{"iptables -t nat -N STILL-SERVICES; iptables -t nat -A STILL-SERVICES -j RETURN", "- -N STILL-SERVICES"},
	}
}

func TestDiffInNftablesModeNeedsNoProgram(t *testing.T) {
	t.Parallel()
	host := labtest.NewHost(t, lab.Native)
	labtest.Check(t, host.WriteSettings("bridge = 'none'"), host.WriteSource("web.toml", web))
	labtest.Stillproxy(t, host, "apply")
	for _, tool := range []string{"iptables", "iptables-save", "ip6tables", "ip6tables-save"} {
		labtest.Check(t, host.ReplaceTool(tool, "exit 1"))
	}
	labtest.Stillproxy(t, host, "diff")
}

func TestDiffShowsHandEdits(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		c.apply(bystanders(40) + web + "[services.sticky]\ncluster_ip = '172.21.1.3'\nports = 80\nendpoints = '172.20.10.67'\nsession_affinity = 'ClientIP'")
		if c.native() {
			c.shell("iptables -P FORWARD ACCEPT; iptables -F FORWARD; iptables -F INPUT")
			labtest.Stillproxy(t, c.NodeA, "apply")
		}
		for _, edit := range append(c.ruleEdits(), []handEdit{
			{"ip route del 172.21.0.0/16", "+ route 172.21.0.0/16 dev docker0"},
			{"ip route replace 172.21.0.0/16 dev eth0 proto 115", "~ route 172.21.0.0/16 dev eth0 -> docker0"},
			{"ip route add 172.30.0.0/16 dev eth0 proto 115", "- route 172.30.0.0/16 dev eth0"},
		}...) {
			c.shell(edit.script)
			c.says(1, "diff --all", edit.want, "!default/other")
			labtest.Stillproxy(t, c.NodeA, "apply")
		}
		c.shell("iptables -t nat -A PREROUTING -p tcp --dport 9 -j REDIRECT --to-ports 10")
		c.says(0, "diff", "no difference")
	})
}

func TestDiffLeavesAnUnusedFamilyAlone(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		labtest.Check(t, c.NodeA.WriteSettings(`service_cidr = "172.21.0.0/16"`))
		c.apply(web)
		c.says(0, "diff", "no difference")
		labtest.Check(t, c.NodeA.ReplaceTool("ip6tables", "exit 1"))
		c.says(0, "diff", "no difference")
		c.shell("iptables -P FORWARD DROP") // In nftables mode only a firewall is read.
		labtest.Check(t, c.NodeA.ReplaceTool("iptables-save", "exit 1"))
		c.says(2, "diff", "iptables-save failed")
	})
}

func TestARunningDaemonShowsNoFalseDrift(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		labtest.Check(t, c.NodeA.WriteSettings(lab.Ranges+"[dns]\naddress = \"172.21.0.10\"\nupstream = \"10.62.66.254:8053\""))
		c.write(web + `health_check = { type = "tcp", interval = "200ms", timeout = "30s", fall = 2 }`)
		c.B1.Echo.Stop()
		daemon := labtest.Start(t, c.NodeA, "--masquerade-all", "--iptables-masquerade-bit=9")
		labtest.Await(t, c.A2, lab.TCP("172.21.1.1:80"), "a1")
		c.comesToSay(0, "diff", "no difference")
		c.says(0, "explain web --from 172.20.10.67", "172.20.10.130:8080 (fails its health check)", "masquerade_all", "!warning")
		dnsChain := "STILL-DNS"
		if c.native() {
			dnsChain = " dns"
		}
		c.says(0, "explain 172.21.0.10:53 --udp --from 172.20.10.67", dnsChain, "sent to 172.20.10.65:", "!warning")
		c.says(0, "explain 172.21.0.10:53 --from 10.62.66.1", "built-in DNS answers only")

		draft := c.NodeA.Path("draft.toml")
		c.shell(fmt.Sprintf("(cat %s; echo 'typo = 1') >%s", c.NodeA.Config(), draft))
		if result := c.NodeA.Command(labtest.Binary(t), "diff", "--config", draft).Result(); result.Code != 2 {
			t.Errorf("the daemon's last good settings stand in for another file: %+v", result)
		}

		c.write("[broken")
		_, err := daemon.WaitState("degraded")
		labtest.Check(t, err)
		c.says(0, "diff", "warning: ", "no difference")
		c.says(2, "diff "+c.NodeA.SourceDir(), "cannot compare")
	})
}

func TestADaemonThatDoesNotAnswerIsNamed(t *testing.T) {
	t.Parallel()
	host := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, os.MkdirAll(host.RunDir(), 0o700))
	socket, err := net.Listen("unix", filepath.Join(host.RunDir(), "control.sock"))
	labtest.Check(t, err)
	defer socket.Close()
	go func() {
		if conn, err := socket.Accept(); err == nil {
			_, _ = bufio.NewReader(conn).ReadString('\n')
			_ = conn.Close()
		}
	}()
	if result := host.Stillproxy("diff"); !strings.Contains(result.Stderr, "warning: the daemon did not answer") {
		t.Errorf("got %+v", result)
	}
}
