package takeover

import (
	"net/netip"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestKubeProxyFlagsBeatTheFile(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := shopLab(t, backend)
		node := l.NodeA
		labtest.Check(t,
			node.AddAddress(lab.Uplink, netip.MustParsePrefix("10.62.66.99/24")),
			node.WriteSettings(`service_cidr = "10.96.0.0/12"
				cluster_cidr = "10.244.0.0/16"
				node_name = "node-a"
				masquerade_bit = 14`))
		daemon := labtest.Start(t, node, "--logtostderr=true", "--v=2", "--proxy-mode=iptables",
			"--service-cluster-ip-range=172.21.0.0/16,fd00:21::/112", "--cluster-cidr", "172.20.0.0/16,fd00:20::/32",
			"--hostname_override=Node-B", "--nodeport-addresses=10.62.66.99/32", "--iptables-masquerade-bit=10",
			"--iptables-sync-period=1m0s", "--healthz-bind-address=0.0.0.0:11256", "--metrics-bind-address=0.0.0.0")

		labtest.Expect(t, l.A1, lab.TCP("172.21.145.28:5000"), "b1:9000/kept")
		labtest.Expect(t, l.A1, lab.TCP("172.21.200.1:80"), "refused")
		labtest.Expect(t, l.A1, lab.TCP("172.21.1.10:9100"), "b2") // a Local service, on the node that we claim to be
		labtest.Expect(t, l.Outside, lab.TCP("10.62.66.99:30084"), "b2:8443/rewritten")
		labtest.Expect(t, l.Outside, lab.TCP("10.62.66.223:30084"), "refused")
		labtest.Expect(t, l.Outside, lab.TCP(frontHealth), "refused")
		labtest.Check(t,
			answers(l.Outside, "10.62.66.99:32000", 200),
			answers(l.Outside, "10.62.66.223:11256/healthz", 200),
			answers(l.Outside, "10.62.66.223:10249/proxyMode", 200),
			contains(rulesWith(t, node, "mark"), "0x400/0x400"))
		if rules := rulesWith(t, node, "0x4000"); rules != "" {
			t.Errorf("the file's bit is in use:\n%s", rules)
		}
		labtest.Check(t, daemon.Stop(), node.WriteSettings(lab.Ranges))

		daemon = labtest.Start(t, node, "--masquerade-all")
		labtest.Expect(t, l.A1, lab.TCP("172.21.145.28:5000"), "b1:9000/rewritten")
		labtest.Check(t, daemon.Stop())

		labtest.Stillproxy(t, node, "run", "--cleanup")
		if rules := rulesWith(t, node, "STILL-"); rules != "" {
			t.Errorf("--cleanup left:\n%s", rules)
		}
	})
}

func TestFlagsThatCannotWorkAreRefused(t *testing.T) {
	t.Parallel()
	host := labtest.NewHost(t, lab.NFT)
	for flag, cure := range map[string]string{
		"--master=http://127.0.0.1:8080": "export",
		"--kubeconfig=kubeconfig":        "export",
		"--proxy-mode=ipvs":              "iptables",
		"--cluster-cidr=172.20.0.0/99":   "172.20.0.0/99",
		"--iptables-masquerade-bit=32":   "31",
	} {
		if result := host.Stillproxy("run", flag); result.Code != 2 || !strings.Contains(result.Stderr, cure) {
			t.Errorf("%s: want status 2 and %q, got %d and %q", flag, cure, result.Code, result.Stderr)
		}
	}
}
