package takeover

import (
	"os"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestIptablesOfCentOS7(t *testing.T) {
	script, err := os.ReadFile("testdata/iptables-1.4.21.sh")
	labtest.Check(t, err)
	for _, build := range []string{"upstream", "centos"} {
		t.Run(build, func(t *testing.T) {
			t.Parallel()
			l := shopLab(t, lab.Legacy)
			startKubeProxy(t, l.NodeA)
			for _, tool := range []string{"iptables", "ip6tables"} {
				for _, suffix := range []string{"", "-save", "-restore"} {
					labtest.Check(t, l.NodeA.ReplaceTool(tool+suffix, "BUILD="+build+"\n"+string(script)))
				}
			}
			liveThrough(t, l)
		})
	}
}

// liveThrough takes node-a through every step that runs an iptables tool.
func liveThrough(t *testing.T, l *lab.Lab) {
	node := l.NodeA
	daemon := labtest.Start(t, node)
	labtest.Stillproxy(t, node, "cleanup", "--kube-proxy")
	for _, p := range shopPaths(l) {
		labtest.Expect(t, p.from, p.flow, p.want)
	}
	traffic := l.A1.StartTraffic(lab.TCP("172.21.145.28:5000"), 10*time.Millisecond)
	labtest.Check(t, node.WriteSource("extra.toml", extra("172.20.10.131")))
	labtest.Stillproxy(t, node, "reload")
	labtest.Expect(t, node, extraFlow, "b2:8080/rewritten")
	labtest.Check(t, answers(node, metrics+"/metrics", 200, "\nstillproxy_sync_failures_total 0\n"))

	daemon.Kill()
	daemon = labtest.Start(t, node)
	labtest.Stillproxy(t, node, "diff")
	labtest.Check(t, traffic.Stop().Err())

	labtest.Shell(t, node, "iptables --wait -t nat -F PREROUTING")
	labtest.Await(t, l.A1, extraFlow, "b2:8080/kept")

	labtest.Check(t, daemon.Stop())
	labtest.Stillproxy(t, node, "cleanup")
	if left := rulesWith(t, node, "STILL-"); left != "" {
		t.Errorf("left behind:\n%s", left)
	}
}
