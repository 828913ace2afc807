package masters

import (
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/ipv4"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const (
	benchNames = 10_000
	window     = 64 // queries under way
	slice      = 500 * time.Millisecond
	rounds     = 11
)

type contender struct {
	name, address string
	pid           int
}

// BenchmarkDNS asks the daemon, dnsmasq and, if it is on PATH, CoreDNS for the
// same 10,000 names from a pod, in turns. Use -benchtime 1x.
func BenchmarkDNS(b *testing.B) {
	labtest.NeedTools(b, "dnsmasq")
	node, pod := benchHosts(b)
	var toml, hosts strings.Builder
	for i := range benchNames {
		ip := fmt.Sprintf("172.21.%d.%d", 1+i/250, i%250+1)
		fmt.Fprintf(&toml, "[services.s%d]\ncluster_ip = %q\nports = [80]\n", i, ip)
		fmt.Fprintf(&hosts, "%s s%d.default.svc.cluster.local\n", ip, i)
	}
	hostsFile := writeFile(b, node.Path("hosts"), hosts.String())
	labtest.Check(b, node.WriteSettings(builtInDNS), node.WriteSource("all.toml", toml.String()))
	contenders := []contender{
		{"stillproxy", "172.21.0.10:53", labtest.Start(b, node).PID()},
		{"dnsmasq", "172.20.0.1:5301", startProgram(b, node, "dnsmasq", append(dnsmasqOptions, "--port=5301", "--local=/cluster.local/", "--addn-hosts="+hostsFile)...)},
	}
	if _, err := lab.LookPath("coredns"); err == nil {
		corefile := writeFile(b, node.Path("Corefile"), "cluster.local:5302 {\nhosts "+hostsFile+" {\nreload 0\n}\n}\n")
		contenders = append(contenders, contender{"coredns", "172.20.0.1:5302", startProgram(b, node, "coredns", "-conf", corefile)})
	}
	for _, c := range contenders {
		labtest.Eventually(b, func() error {
			return same(c.name, dig(pod, "@"+strings.Replace(c.address, ":", " -p ", 1)+" s250.default.svc.cluster.local"), "172.21.2.1")
		})
	}
	// In random letter case no query repeats, so no packed reply can be used again.
	for _, load := range []string{"repeated", "random-case"} {
		b.Run(load, func(b *testing.B) {
			rates, costs := make([][]float64, len(contenders)), make([][]float64, len(contenders))
			for b.Loop() {
				for range rounds {
					for i, c := range contenders {
						before := cpuTime(b, c.pid)
						answers := float64(askFor(b, pod, c.address, load == "random-case"))
						rates[i] = append(rates[i], answers/slice.Seconds())
						costs[i] = append(costs[i], float64((cpuTime(b, c.pid)-before).Microseconds())/answers)
					}
				}
			}
			for i, c := range contenders {
				b.ReportMetric(median(rates[i]), c.name+"-answers/s")
				b.ReportMetric(median(costs[i]), c.name+"-µs/answer")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// askFor keeps a window of queries under way for one slice of time, and
// returns how many were answered with an address.
func askFor(b *testing.B, client *lab.Host, server string, randomCase bool) (answers int) {
	queries := make([][]byte, benchNames)
	for i := range queries {
		var err error
		queries[i], err = new(dns.Msg).SetQuestion(fmt.Sprintf("s%d.default.svc.cluster.local.", i), dns.TypeA).Pack()
		labtest.Check(b, err)
	}
	conn, err := client.Dial("udp4", server)
	labtest.Check(b, err)
	defer conn.Close()
	batches := ipv4.NewPacketConn(conn.(*net.UDPConn))
	out, in := make([]ipv4.Message, window), make([]ipv4.Message, window)
	for i := range window {
		out[i].Buffers, in[i].Buffers = make([][]byte, 1), [][]byte{make([]byte, 512)}
	}
	for end, free := time.Now().Add(slice), window; time.Now().Before(end); {
		for _, m := range out[:free] {
			m.Buffers[0] = append(m.Buffers[0][:0], queries[rand.IntN(benchNames)]...)
			for i, c := range m.Buffers[0] {
				if randomCase && 'a' <= c && c <= 'z' && rand.IntN(2) == 0 {
					m.Buffers[0][i] -= 'a' - 'A'
				}
			}
		}
		_, err = batches.WriteBatch(out[:free], 0)
		labtest.Check(b, err, conn.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
		if free, err = batches.ReadBatch(in, 0); err != nil {
			free = window // they were lost
			continue
		}
		for _, m := range in[:free] {
			const answerCount = 7
			answers += int(m.Buffers[0][answerCount])
		}
	}
	return answers
}
