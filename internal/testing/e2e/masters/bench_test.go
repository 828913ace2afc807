package masters

import (
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// cpuTime returns what a process has used so far, in the kernel too.
func cpuTime(b *testing.B, pid int) time.Duration {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	labtest.Check(b, err)
	var user, system int64
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	_, err = fmt.Sscan(fields[11]+" "+fields[12], &user, &system)
	labtest.Check(b, err)
	return time.Duration(user+system) * 10 * time.Millisecond
}

// benchHosts returns a node, and a host on its bridge at 172.20.0.2.
func benchHosts(b *testing.B) (node, guest *lab.Host) {
	node, guest = labtest.NewHost(b, lab.NFT), labtest.NewHost(b, lab.NFT)
	node.UseBinary(labtest.StaticBinary(b))
	labtest.Check(b,
		node.AddBridge(lab.Bridge, netip.MustParsePrefix("172.20.0.1/24")),
		node.Plug(guest, lab.Bridge, 1500, netip.MustParsePrefix("172.20.0.2/24")),
		guest.AddRoute(lab.ServiceRange, netip.MustParseAddr("172.20.0.1")))
	return node, guest
}

// BenchmarkHealthChecks has a daemon probe 5,000 endpoints every 5 s, for 30 s
// after their verdicts have settled. Use -benchtime 1x.
func BenchmarkHealthChecks(b *testing.B) {
	for _, c := range []struct {
		kind   string
		silent int
	}{{"tcp", 0}, {"tcp", 2500}, {"tcp", 5000}, {"http", 0}, {"https", 0}} {
		b.Run(fmt.Sprintf("%s/silent=%d", c.kind, c.silent), func(b *testing.B) {
			node, guest := benchHosts(b)
			// The guest has every address of 10.1.0.0/16, and drops what goes to 10.2.0.0/16.
			labtest.Shell(b, guest, "ip route add local 10.1.0.0/16 dev lo")
			labtest.Shell(b, node, "ip route add 10.0.0.0/14 via 172.20.0.2")
			serveHTTP(b, guest, 80, c.kind == "https", func(http.ResponseWriter, *http.Request) {})

			var text strings.Builder
			for i := range 1000 {
				fmt.Fprintf(&text, "[services.s%d]\ncluster_ip = '172.21.%d.%d'\nports = [80]\nendpoints = [", i, i/250, i%250+1)
				for n := i; n < 5000; n += 1000 {
					network := 1
					if n < c.silent {
						network = 2
					}
					fmt.Fprintf(&text, "'10.%d.%d.%d',", network, n/250, n%250+1)
				}
				text.WriteString("]\n")
			}
			settings := fmt.Sprintf(`overrides."*/*".health_check = { type = %q, interval = "5s" }`, c.kind)
			labtest.Check(b, node.WriteSettings(lab.Ranges+settings), node.WriteSource("all.toml", text.String()))
			pid := labtest.Start(b, node).PID()
			time.Sleep(20 * time.Second)

			start, before, probes := time.Now(), cpuTime(b, pid), metric(b, node, "probes_total")
			for b.Loop() {
				time.Sleep(30 * time.Second)
			}
			took := time.Since(start).Seconds()
			b.ReportMetric(100*(cpuTime(b, pid)-before).Seconds()/took, "%core")
			b.ReportMetric((metric(b, node, "probes_total")-probes)/took, "probes/s")
			// This is the count that the kernel holds against the table's limit.
			b.ReportMetric(number(b, labtest.Shell(b, node, "cat /proc/sys/net/netfilter/nf_conntrack_count")), "conntrack-entries")
			// More than the silent ones means that the machine could not keep up.
			b.ReportMetric(metric(b, node, "endpoints.*down"), "down")
			b.ReportMetric(0, "ns/op")
		})
	}
}

func metric(b *testing.B, node *lab.Host, name string) float64 {
	return number(b, labtest.Shell(b, node, `curl -s --noproxy '*' http://127.0.0.1:10249/metrics | awk '$1 ~ /^stillproxy_health_`+name+`/ { print $2 }'`))
}

func number(b *testing.B, text string) (n float64) {
	_, err := fmt.Sscan(text, &n)
	labtest.Check(b, err)
	return n
}
