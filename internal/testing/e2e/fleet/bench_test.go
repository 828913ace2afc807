package fleet

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/fleet/pull"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const (
	benchServices = 1000
	benchPullers  = 200
	benchChanges  = 10
	crowdVariable = "STILLPROXY_TEST_CROWD"
)

// runCrowd is all pullers but one. Each has its own connections and file. Being in
// one process they parse each file once, where real nodes have processors of their own.
func runCrowd(directory, certificates string, urls []string) {
	var crowd errgroup.Group
	for i := range benchPullers - 1 {
		crowd.Go(func() error {
			time.Sleep(rand.N(time.Second))
			p, err := pull.New(pull.Options{
				URLs: urls, To: filepath.Join(directory, strconv.Itoa(i)), Interval: time.Second, Timeout: 20 * time.Second,
				CACert: certificates + "/ca.crt", Cert: certificates + "/node.crt", Key: certificates + "/node.key",
			}, slog.Default())
			if err != nil {
				return err
			}
			return p.Run(context.Background())
		})
	}
	fmt.Fprintln(os.Stderr, crowd.Wait())
	os.Exit(1)
}

// BenchmarkFleet times changes from the write to etcd until a node's traffic follows,
// alone and among 200 pullers. Run it with -benchtime 1x.
func BenchmarkFleet(b *testing.B) {
	l := labtest.New(b, lab.Options{Backend: lab.NFT})
	f, web := twoMasters(b, l), lab.TCP("172.21.1.1:80")
	commands := []string{putService("web", "172.21.1.1"), putSlice("web", l.B1.IP.String())}
	for i := range benchServices - 1 {
		var pods []string
		for j := range 5 {
			pods = append(pods, fmt.Sprintf("172.20.%d.%d", 100+i/50, i%50*5+j+1))
		}
		name := fmt.Sprint("service-", i)
		commands = append(commands, putService(name, fmt.Sprintf("172.21.%d.%d", 100+i/250, i%250+1)), putSlice(name, pods...))
	}
	for some := range slices.Chunk(commands, 100) {
		f.write(some...)
	}
	f.publish(f.masters[0])
	f.publish(f.masters[1])
	puller := f.join(l.NodeA)
	labtest.Await(b, l.NodeA, web, "b1")
	b.Logf("%d services: %d kB published", benchServices, len(read(b, f.masters[0].published()))/1000)

	var crowd []string // the other pullers' files
	changes := func(b *testing.B) {
		var toTraffic, toAll []float64
		random := rand.New(rand.NewPCG(1, 2))
		defer f.measure(b, puller)()
		for i := range benchChanges {
			// Otherwise each write would fall at the same point of the polls.
			time.Sleep(time.Duration(random.Int64N(int64(time.Second))))
			pod, began := []*lab.Host{l.B2, l.B1}[i%2], time.Now()
			revision, arrived := f.write(putSlice("web", pod.IP.String())), make(chan float64)
			go func() {
				for _, path := range crowd {
					for revisionOf(path) < revision && time.Since(began) < lab.Patience {
						time.Sleep(10 * time.Millisecond)
					}
				}
				arrived <- time.Since(began).Seconds()
			}()
			for l.NodeA.Ask(web).Backend != pod.Name && time.Since(began) < lab.Patience {
				time.Sleep(10 * time.Millisecond)
			}
			toTraffic = append(toTraffic, time.Since(began).Seconds())
			toAll = append(toAll, <-arrived)
		}
		slices.Sort(toTraffic)
		b.ReportMetric((toTraffic[benchChanges/2-1]+toTraffic[benchChanges/2])/2, "s-median")
		b.ReportMetric(slices.Max(toTraffic), "s-worst")
		if len(crowd) > 0 {
			slices.Sort(toAll)
			b.ReportMetric(toAll[benchChanges/2], "s-median-last-file")
			b.ReportMetric(slices.Max(toAll), "s-worst-last-file")
		}
	}
	b.Run("1-puller/changing", changes)

	// In memory, so that 200 nodes do not queue for one disk with etcd.
	directory, err := os.MkdirTemp("/dev/shm", "fleet")
	labtest.Check(b, err)
	b.Cleanup(func() { _ = os.RemoveAll(directory) })
	self, err := os.Executable()
	labtest.Check(b, err)
	cmd := l.Outside.Command(self, append([]string{f.certificates}, f.urls...)...)
	cmd.Env = append(cmd.Env, crowdVariable+"="+directory)
	start(b, l.Outside, "crowd", cmd)
	for i := range benchPullers - 1 {
		crowd = append(crowd, filepath.Join(directory, strconv.Itoa(i)))
		awaitText(b, crowd[i], "source_revision")
	}
	b.Run("200-pullers/changing", changes)
	b.Run("200-pullers/quiet", func(b *testing.B) {
		time.Sleep(3 * time.Second)
		defer f.measure(b, puller)()
		time.Sleep(20 * time.Second) // two renewals
	})

	// The first master's machine dies under traffic, and the second takes all pullers.
	traffic := l.NodeA.StartTraffic(web, 20*time.Millisecond)
	dead := f.masters[0]
	labtest.Shell(b, dead.Host, "ip link set eth0 down")
	dead.etcd.kill()
	dead.publisher.kill()
	f.masters = f.masters[1:]
	f.write("put /elected 1") // an election is not ours to time
	b.Run("200-pullers/one-master-dead", changes)
	labtest.Check(b, traffic.Stop().Err())
}

func revisionOf(path string) (revision int64) {
	text, _ := os.ReadFile(path)
	_, rest, _ := strings.Cut(string(text[:min(len(text), 256)]), "source_revision = ")
	_, _ = fmt.Sscan(rest, &revision)
	return revision
}

// measure returns a function that reports the load on the first master since the call.
func (f *fleet) measure(b *testing.B, puller *process) func() {
	m := f.masters[0]
	counters := func() map[string]float64 {
		link, err := m.Netlink.LinkByName(lab.Uplink)
		labtest.Check(b, err)
		return map[string]float64{
			"etcd-requests/s": m.metric(b, "grpc_server_started_total"),
			"etcd-kB/s":       m.metric(b, "etcd_network_client_grpc_sent_bytes_total") / 1000,
			"sent-kB/s":       float64(link.Attrs().Statistics.TxBytes) / 1000,
			"etcd-%cpu":       m.etcd.ticks(b), "publisher-%cpu": m.publisher.ticks(b), "puller-%cpu": puller.ticks(b),
		}
	}
	before, began := counters(), time.Now()
	return func() {
		b.ReportMetric(0, "ns/op")
		for unit, after := range counters() {
			b.ReportMetric((after-before[unit])/time.Since(began).Seconds(), unit)
		}
	}
}

// ticks returns the processor time of a process and its ended children, in hundredths of a second.
func (p *process) ticks(b *testing.B) (sum float64) {
	_, stat, _ := strings.Cut(read(b, fmt.Sprintf("/proc/%d/stat", p.Process.Pid)), ") ")
	for _, field := range strings.Fields(stat)[11:15] {
		ticks, err := strconv.ParseFloat(field, 64)
		labtest.Check(b, err)
		sum += ticks
	}
	return sum
}
