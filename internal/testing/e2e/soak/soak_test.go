package soak

import (
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var (
	steps = flag.Int("steps", 150, "actions in the storm")
	seed  = flag.Uint64("seed", 1, "seed of the storm")
)

func TestMain(m *testing.M) { labtest.Main(m) }

const steady = `
[services.steady]
cluster_ip = ["172.21.1.1", "fd00:21::1"]
ports = [{ name = "tcp", port = 80, target_port = 8080, node_port = 30080 }, { name = "udp", port = 80, target_port = 8080, protocol = "udp" }]
endpoints = ["172.20.10.66", "172.20.10.130", "fd00:20:128::130"]
`

func TestSoak(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		labtest.NeedTools(t, "ip")
		l := labtest.New(t, lab.Options{Backend: backend, OverlayMasquerade: true})
		labtest.Check(t, l.NodeA.WriteSource("steady.toml", steady))
		s := &storm{t: t, rand: rand.New(rand.NewPCG(*seed, 6)), node: l.NodeA, daemon: labtest.Start(t, l.NodeA), done: map[string]int{}}
		s.calm()

		const pause = 20 * time.Millisecond
		tcp, udp := lab.TCP("172.21.1.1:80"), lab.UDP("172.21.1.1:80")
		streams := map[string]*lab.Traffic{
			"new TCP from a pod":     l.A1.StartTraffic(tcp, pause),
			"new UDP from a pod":     l.A2.StartTraffic(udp, pause),
			"new IPv6 from a pod":    l.A2.StartTraffic(lab.TCP("[fd00:21::1]:80"), pause),
			"new TCP from the node":  l.NodeA.StartTraffic(tcp, pause),
			"new TCP to a node port": l.Outside.StartTraffic(lab.TCP("10.62.66.223:30080"), pause),
			"open TCP":               labtest.Hold(t, l.A1, tcp).StartTraffic(pause),
			"one UDP socket":         labtest.Hold(t, l.A1, udp).StartTraffic(pause),
		}
		run := func(n int) {
			for range n {
				s.step()
			}
			s.calm()
			expectFreshRender(t, s.node)
		}
		// The last daemon lives through half of the storm, and is warm before it is measured.
		run(*steps / 2)
		s.gentle = true
		run(*steps / 10)
		before, err := usageOf(s.node)
		labtest.Check(t, err)
		run(*steps - *steps/2 - *steps/10)

		var after usage
		labtest.Eventually(t, func() (err error) {
			if after, err = usageOf(s.node); err == nil && after.grewFrom(before) {
				err = fmt.Errorf("the daemon grew from %v to %v", before, after)
			}
			return err
		})
		requests, slowest := 0, time.Duration(0)
		for name, stream := range streams {
			tally := stream.Stop()
			if err := tally.Err(); err != nil {
				t.Errorf("%s: %v", name, err)
			}
			requests, slowest = requests+tally.Answered, max(slowest, tally.Slowest)
		}
		t.Logf("%d steps with seed %d: %v", *steps, *seed, s.done)
		t.Logf("%d requests answered, the slowest in %s; the daemon went from %v to %v", requests, slowest.Round(time.Millisecond), before, after)
	})
}

func expectFreshRender(t *testing.T, node *lab.Host) {
	t.Helper()
	for save, render := range map[string][]string{"iptables-save": {"render"}, "ip6tables-save": {"render", "--ipv6"}} {
		if node.Backend == lab.Native {
			expectTable(t, node, labtest.Stillproxy(t, node, render...))
			continue
		}
		want, err := iptables.ParseDump([]byte(labtest.Stillproxy(t, node, render...)))
		labtest.Check(t, err)
		got, err := iptables.ParseDump([]byte(labtest.Shell(t, node, save)))
		labtest.Check(t, err)
		if !reflect.DeepEqual(want.Ours(), got.Ours()) || len(got.JumpFaults()) > 0 {
			t.Fatalf("the kernel has\n%s\nand needs\n%s\nits jumps: %v", got.Ours().Text(), want.Ours().Text(), got.JumpFaults())
		}
	}
	if route := labtest.Shell(t, node, "ip route show proto 115"); !strings.HasPrefix(route, "172.21.0.0/16 dev docker0") {
		t.Fatalf("our routes are %q", route)
	}
}

// expectTable has nft load the text into another host, and list both tables.
func expectTable(t *testing.T, node *lab.Host, text string) {
	t.Helper()
	fresh := labtest.NewHost(t, lab.Native)
	labtest.Check(t, fresh.Feed(text, "nft", "-f", "-"))
	// The entries that limit the rate of samples come and go with the traffic.
	list := "nft --stateless list " + labtest.Shell(t, fresh, "nft list tables | tr -d '\\n'") + ` | sed 's/elements = //; s/[{}]//g' | tr , '\n' | sed 's/^\s*//; s/\s*$//' | grep . | grep -v 'timeout 1s *$' | sort`
	if got, want := labtest.Shell(t, node, list), labtest.Shell(t, fresh, list); got != want {
		t.Fatalf("the kernel has\n%s\nwhere a fresh render has\n%s", got, want)
	}
}

type usage struct{ goroutines, descriptors, heap, resident, collections float64 }

func (u usage) String() string {
	return fmt.Sprintf("%.0f goroutines, %.0f descriptors, %.2f MB of live heap, %.1f MB resident", u.goroutines, u.descriptors, u.heap/1e6, u.resident/1e6)
}

func (u usage) grewFrom(before usage) bool {
	return u.goroutines > before.goroutines || u.descriptors > before.descriptors || u.heap > before.heap+1e6
}

// usageOf takes the smallest heap over a few collections for what is live. The
// scrapes themselves make the garbage that brings those about. They also take a
// varying number of goroutines and descriptors, so of these it takes the median.
func usageOf(node *lab.Host) (usage, error) {
	first, err := scrape(node)
	u, goroutines, descriptors := first, []float64{first.goroutines}, []float64{first.descriptors}
	for i := 0; i < 1000 && err == nil && u.collections < first.collections+4; i++ {
		least := u.heap
		u, err = scrape(node)
		u.heap = min(u.heap, least)
		goroutines, descriptors = append(goroutines, u.goroutines), append(descriptors, u.descriptors)
	}
	u.goroutines, u.descriptors = median(goroutines), median(descriptors)
	return u, err
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func scrape(node *lab.Host) (u usage, err error) {
	// A compressed answer would leave a megabyte in the daemon's pools.
	client := http.Client{Transport: &http.Transport{DialContext: node.DialContext, DisableKeepAlives: true, DisableCompression: true}, Timeout: lab.Patience}
	response, err := client.Get("http://127.0.0.1:10249/metrics")
	if err != nil {
		return u, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return u, err
	}
	for name, value := range map[string]*float64{
		"go_goroutines": &u.goroutines, "process_open_fds": &u.descriptors, "go_memstats_heap_alloc_bytes": &u.heap,
		"process_resident_memory_bytes": &u.resident, "go_gc_duration_seconds_count": &u.collections,
	} {
		found := regexp.MustCompile(`(?m)^` + name + ` (.*)$`).FindSubmatch(text)
		if found == nil {
			return u, fmt.Errorf("no metric %s", name)
		}
		if *value, err = strconv.ParseFloat(string(found[1]), 64); err != nil {
			return u, err
		}
	}
	return u, nil
}
