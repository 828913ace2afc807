package takeover

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// startKubeProxy writes the rules that kube-proxy wrote on node-a, in the way that it does: its
// chains in one restore, and its jumps at the top of the built-in chains.
func startKubeProxy(t *testing.T, node *lab.Host) {
	saved, err := os.ReadFile(fixtures.Path("shop/kube-proxy.node-a.rules"))
	labtest.Check(t, err)
	// The counters that these matches name are made by kube-proxy itself.
	text := regexp.MustCompile(` -m nfacct --nfacct-name +\S+`).ReplaceAllString(string(saved), "")
	var chains, jumps strings.Builder
	position := map[string]int{}
	for line := range strings.Lines(text) {
		words := strings.Fields(line)
		switch {
		case line[0] == '*' || words[0] == "COMMIT":
			clear(position)
			chains.WriteString(line)
			jumps.WriteString(line)
		case line[0] == ':' && words[1] != "-": // a built-in chain's policy
		case words[0] == "-A" && !strings.HasPrefix(words[1], "KUBE-"):
			position[words[1]]++
			fmt.Fprintln(&jumps, "-I", words[1], position[words[1]], strings.Join(words[2:], " "))
		default:
			chains.WriteString(line)
		}
	}
	labtest.Check(t, node.Feed(chains.String(), "iptables-restore", "--wait", "--noflush"))
	labtest.Check(t, node.Feed(jumps.String(), "iptables-restore", "--wait", "--noflush"))
}

type path struct {
	from *lab.Host
	flow lab.Flow
	want string
}

// shopPaths cross node-a, with what they meet under kube-proxy.
func shopPaths(l *lab.Lab) []path {
	return []path{
		{l.NodeA, lab.TCP("172.21.145.28:5000"), "b1:9000/rewritten"},
		{l.NodeA, lab.TCP("172.21.0.1:443"), "master"}, // on the LAN, which cannot answer the bridge's address
		{l.A1, lab.TCP("172.21.145.28:5000"), "b1:9000/kept"},
		{l.A1, lab.TCP("172.21.1.10:9100"), "a2:9000/kept"},
		{l.A1, lab.UDP("172.21.1.9:514"), "b1:9001/kept"},
		{l.Outside, lab.TCP("10.62.66.223:30084"), "b2:8443/rewritten"},
		{l.Outside, lab.TCP("192.0.2.10:80"), "a2:8080/kept"},
		{l.Outside, lab.UDP("192.0.2.12:514"), "b1:9001/rewritten"},
	}
}

// watch holds the traffic that must outlive every step.
type watch struct {
	paths   []path
	streams map[string]*lab.Traffic
}

// after opens connections under the rules that a step has left, and lets all traffic run for a while.
func (w *watch) after(t *testing.T, step string) {
	t.Helper()
	for _, p := range w.paths {
		labtest.Expect(t, p.from, p.flow, p.want)
		name := fmt.Sprint(p.from.Name, " to ", p.flow)
		w.streams[name+", held since "+step] = labtest.Hold(t, p.from, p.flow).StartTraffic(50 * time.Millisecond)
		if w.streams[name] == nil {
			w.streams[name] = p.from.StartTraffic(p.flow, 10*time.Millisecond)
		}
	}
	enough := map[string]int{}
	for name, stream := range w.streams {
		enough[name] = stream.Tally().Answered + 3
	}
	for name, stream := range w.streams {
		labtest.Eventually(t, func() error {
			if tally := stream.Tally(); tally.Answered < enough[name] && len(tally.Failures) == 0 {
				return fmt.Errorf("after %s, %s stands still", step, name)
			}
			return nil
		})
		if err := stream.Tally().Err(); err != nil {
			t.Fatalf("after %s, %s: %v", step, name, err)
		}
	}
}

func TestTakeOverAndBackDropNoConnection(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) { takeOverAndBack(t, shopLab(t, backend)) })
}

// takeOverAndBack follows "Moving from kube-proxy" in docs/install.md.
func takeOverAndBack(t *testing.T, l *lab.Lab) {
	node := l.NodeA
	labtest.Check(t, node.SetSysctls("net.bridge.bridge-nf-call-iptables=1"))
	// Past its first packet a flow depends on the proxies' accepts. Kubelet has chains too.
	labtest.Shell(t, node, `iptables -P FORWARD DROP
		iptables -A FORWARD -s 172.20.0.0/16 -m conntrack --ctstate NEW -j ACCEPT
		iptables -A FORWARD -d 172.20.0.0/16 -m conntrack --ctstate NEW -j ACCEPT
		iptables -t mangle -N KUBE-IPTABLES-HINT
		iptables -t nat -N KUBE-KUBELET-CANARY`)
	startKubeProxy(t, node)
	kubeRules := rulesWith(t, node, "KUBE-")
	w := &watch{shopPaths(l), map[string]*lab.Traffic{}}
	w.after(t, "kube-proxy's start")

	daemon := labtest.Start(t, node)
	w.after(t, "stillproxy's start")
	if now := rulesWith(t, node, "KUBE-"); now != kubeRules {
		t.Errorf("the start changed kube-proxy's rules to:\n%s", now)
	}

	ours := rulesWith(t, node, "STILL-")
	labtest.Stillproxy(t, node, "cleanup", "--kube-proxy")
	w.after(t, "cleanup --kube-proxy")
	left := rulesWith(t, node, "KUBE-")
	labtest.Check(t, contains(left, ":KUBE-IPTABLES-HINT", ":KUBE-KUBELET-CANARY", "-A INPUT -j KUBE-FIREWALL", "-A KUBE-FIREWALL"))
	for line := range strings.Lines(left) {
		if !regexp.MustCompile(`KUBE-(IPTABLES-HINT|KUBELET-CANARY|FIREWALL)\b`).MatchString(line) {
			t.Errorf("left behind: %s", line)
		}
	}
	if now := rulesWith(t, node, "STILL-"); now != ours {
		t.Errorf("our own rules changed to:\n%s", now)
	}
	labtest.Stillproxy(t, node, "cleanup", "--kube-proxy")

	labtest.Check(t, daemon.Stop())
	startKubeProxy(t, node)
	w.after(t, "kube-proxy's return")
	labtest.Stillproxy(t, node, "cleanup")
	w.after(t, "cleanup")
	if left := rulesWith(t, node, "STILL-"); left != "" {
		t.Errorf("left behind:\n%s", left)
	}
}

// While both are there, a service that only kube-proxy knows must not be refused as unused.
func TestServiceMissingFromTheExportWorksBesideKubeProxy(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		labtest.Check(t, l.NodeA.WriteSource("extra.toml", extra("172.20.10.131")))
		startKubeProxy(t, l.NodeA)
		labtest.Start(t, l.NodeA)
		theirs := lab.TCP("172.21.145.28:5000")
		labtest.Expect(t, l.A1, theirs, "b1:9000/kept")
		labtest.Expect(t, l.NodeA, theirs, "b1")
		labtest.Expect(t, l.A1, extraFlow, "b2:8080/kept")

		labtest.Stillproxy(t, l.NodeA, "cleanup", "--kube-proxy")
		labtest.Expect(t, l.A1, theirs, "refused")
		labtest.Expect(t, l.A1, extraFlow, "b2:8080/kept")
	})
}

// kubeProxyTable is the way of kube-proxy's nftables mode, for one service of the shop and one that the export lacks.
const kubeProxyTable = `table ip kube-proxy {
	chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
	chain nat-output { type nat hook output priority -100; jump services; }
	chain nat-postrouting { type nat hook postrouting priority 100; meta mark & 0x4000 != 0 meta mark set meta mark ^ 0x4000 masquerade fully-random; }
	chain services {
		ip daddr 172.21.145.28 tcp dport 5000 ip saddr != 172.20.0.0/16 meta mark set meta mark | 0x4000
		ip daddr 172.21.145.28 tcp dport 5000 dnat to 172.20.10.130:9000
		ip daddr 172.21.200.1 ip saddr 172.20.10.66 meta mark set meta mark | 0x4000
		ip daddr 172.21.200.1 tcp dport 80 dnat to 172.20.10.66:8080
		fib daddr type local tcp dport 30084 meta mark set meta mark | 0x4000 dnat to 172.20.10.131:8443
	}
}
table ip6 kube-proxy { chain services { }; }
`

func TestTakeOverFromKubeProxyInNFTablesMode(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := shopLab(t, backend)
		labtest.Check(t, l.NodeA.SetSysctls("net.bridge.bridge-nf-call-iptables=1"), l.NodeA.Feed(kubeProxyTable, "nft", "-f", "-"))
		w := &watch{[]path{shopPaths(l)[2], shopPaths(l)[5]}, map[string]*lab.Traffic{}}
		w.after(t, "kube-proxy's start")
		labtest.Start(t, l.NodeA)
		w.after(t, "stillproxy's start")
		labtest.Stillproxy(t, l.NodeA, "cleanup", "--kube-proxy")
		w.paths = shopPaths(l)
		w.after(t, "cleanup --kube-proxy")
		if left := rulesWith(t, l.NodeA, "kube-proxy"); left != "" {
			t.Errorf("left behind:\n%s", left)
		}
	})
}

func TestHairpinThatOnlyKubeProxyKnowsIsMasqueraded(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		labtest.Check(t, l.NodeA.WriteSource("extra.toml", extra("172.20.10.131")), l.NodeA.Feed(kubeProxyTable, "nft", "-f", "-"))
		labtest.Start(t, l.NodeA)
		theirs := lab.TCP("172.21.200.1:80")
		labtest.Expect(t, l.A1, theirs, "a1:8080/rewritten")
		labtest.Expect(t, l.A2, theirs, "a1:8080/kept")
	})
}
