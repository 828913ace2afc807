package nftables

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"os/exec"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/fixtures/churn"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func inside(t *testing.T, test func(t *testing.T)) {
	labtest.NeedTools(t, "nft")
	labtest.Inside(t, []lab.Backend{lab.Native}, func(t *testing.T, _ lab.Backend) { test(t) })
}

func nft(t *testing.T, input []byte, args ...string) []byte {
	t.Helper()
	cmd := exec.Command("nft", args...)
	cmd.Stdin = bytes.NewReader(input)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("nft %v: %v\n%.2000s", args, err, out)
	}
	return out
}

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func hosts() []plan.Host {
	usual := plan.Host{
		Locality:      services.Locality{NodeName: "node-a", BridgeSubnets: prefixes("172.20.10.64/26", "fd00:20:64::/64")},
		ServiceRanges: prefixes("172.21.0.0/16", "fd00:21::/112"), PodRanges: prefixes("172.20.0.0/15", "fd00:20::/33"), MarkBit: 14,
	}
	other := usual
	other.MasqueradeAll, other.MarkBit, other.ProtectedPorts, other.NodePortRanges = true, 31, []uint16{22}, prefixes("10.62.66.0/24", "10.0.0.1/32")
	other.DNSAddresses, other.DNSPort = []netip.Addr{netip.MustParseAddr("172.21.0.10"), netip.MustParseAddr("fd00:21::a")}, 10053
	other.Floating = []netip.Addr{netip.MustParseAddr("10.62.66.100"), netip.MustParseAddr("fd00:62::100")}
	usual.Subnets = usual.BridgeSubnets
	return []plan.Host{usual, other, {}}
}

// expectWritten requires that a back end which knows nothing finds nothing to write.
func expectWritten(t *testing.T, when string, p *plan.Plan) {
	t.Helper()
	r, err := openReader(p.Family)
	labtest.Check(t, err)
	defer r.Close()
	want, _ := wholeTable(p)
	have, err := r.read(want)
	labtest.Check(t, err)
	u := backend.Update{Before: have, After: want}
	u.Trim()
	for k := range u.Keys() {
		t.Fatalf("%s the %s table differs in %q: it has %q, want %q", when, p.Family, k.Name, have[k].Text, want[k].Text)
	}
}

func partOf(p *plan.Plan, list []*services.Service) backend.Objects {
	t := newTable(p.Family)
	for _, s := range list {
		t.addService(p.Service(s))
	}
	return t.done()
}

func TestChangesLeaveWhatOneFullWriteAndWhatNftWould(t *testing.T) {
	inside(t, func(t *testing.T) {
		for _, family := range services.Families() {
			r := rand.New(rand.NewPCG(1, uint64(family)))
			world, host, b := churn.NewWorld(r, 80), hosts()[0], New(family, backend.Hooks{})
			defer b.Close()
			var from *plan.Plan
			for step := range 45 {
				if step%5 == 4 {
					host = hosts()[r.IntN(3)]
				}
				to := plan.New(family, world.Step(), nil, host)
				written, err := b.Sync(t.Context(), to.Since(from), false)
				if labtest.Check(t, err); written.Read != (step%15 == 0) || written.Repaired > 0 {
					t.Fatalf("step %d wrote %+v", step, written)
				}
				if expectWritten(t, "after a change", to); b.Drifted() {
					t.Fatalf("step %d: our own write looks like someone else's", step)
				}
				if from = to; step%15 == 14 {
					saved := nft(t, nil, "list", "ruleset")
					nft(t, append([]byte("flush ruleset\n"), saved...), "-f", "-")
					expectWritten(t, "saved and loaded again,", to)
					nft(t, Text(to), "-f", "-")
					expectWritten(t, "loaded from its text,", to)
				}
			}
		}
	})
}

func TestWritesToOtherTablesCostNoRead(t *testing.T) {
	inside(t, func(t *testing.T) {
		b, p := New(services.IPv4, backend.Hooks{}), plan.New(services.IPv4, nil, nil, hosts()[0])
		defer b.Close()
		_, err := b.Sync(t.Context(), p.Since(nil), true)
		labtest.Check(t, err)
		nft(t, nil, "add table ip other; add chain ip other services; add table inet stillproxy; add table ip6 stillproxy")
		if written, err := b.Sync(t.Context(), p.Since(p), true); err != nil || written.Read || b.Drifted() {
			t.Errorf("it wrote %+v, %v", written, err)
		}
	})
}

func TestOneOfFiveThousandEndpointsIsFoundAndChangedInFewSteps(t *testing.T) {
	tableOf := func(first int) backend.Objects {
		s := &services.Service{Name: services.Name{Namespace: "a", Name: "b"}, ClusterIPs: []netip.Addr{netip.MustParseAddr("10.0.0.1")}, Ports: []services.Port{{Port: 80}}}
		for i := first; i < first+5000; i++ {
			s.Endpoints = append(s.Endpoints, services.Endpoint{Address: netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)})})
		}
		return partOf(plan.New(services.IPv4, nil, nil, plan.Host{}), []*services.Service{s})
	}
	before, after := tableOf(0), tableOf(1)
	for _, name := range namesOf(after, chainKind) {
		if c := chainIn(after, name); len(c.rules) > maxChoices || len(name) > len("pick/a/b/tcp.1.2.3") {
			t.Errorf("%s has %d rules", name, len(c.rules))
		}
	}
	u := backend.Update{Before: before, After: after}
	u.Trim()
	if n := len(slices.Collect(u.Keys())); n == 0 || n > 7 {
		t.Errorf("one replaced endpoint rewrites %d chains", n)
	}
}

func TestLargeTableSettlesBesideABusyWriter(t *testing.T) {
	inside(t, func(t *testing.T) {
		defer func(was int) { maxRead = was }(maxRead)
		maxRead = maxWatched
		socket, err := netfilter.Open()
		labtest.Check(t, err)
		defer socket.Close()
		other := reader{socket, services.IPv4}.writer("other")
		busy, stop := context.WithCancel(t.Context())
		var writing sync.WaitGroup
		defer writing.Wait()
		defer stop()
		writing.Go(func() {
			for busy.Err() == nil {
				other.AddTable(other.table)
				other.AddChain(other.chain("c", nil))
				if err := other.commit(); err != nil {
					t.Error(err)
					return
				}
			}
		})
		b, p := New(services.IPv4, backend.Hooks{}), plan.New(services.IPv4, manyServices(1000, func(*services.Service) {}), nil, hosts()[0])
		defer b.Close()
		_, err = b.Sync(t.Context(), p.Since(nil), false)
		labtest.Check(t, err)
		if written, err := b.Sync(t.Context(), p.Since(p), false); err != nil || written.Elements+written.Repaired > 0 || b.Drifted() {
			t.Errorf("with nothing changed it wrote %+v, %v", written, err)
		}
	})
}

// The limit on a service's size counts on that.
func TestEndpointsAreNotRepeatedForEachOfManyAddresses(t *testing.T) {
	catalog := manyServices(1, func(s *services.Service) {
		for i := range byte(200) {
			s.ExternalIPs = append(s.ExternalIPs, netip.AddrFrom4([4]byte{192, 0, 2, i}))
		}
	})
	if part := partOf(plan.New(services.IPv4, catalog, nil, plan.Host{}), catalog.Services()); len(namesOf(part, elementKind)) > 2*201 {
		t.Errorf("201 addresses make %d elements", len(namesOf(part, elementKind)))
	}
}

// The kernel loads sets in quadratic time.
func TestSetsDoNotGrowWithTheServices(t *testing.T) {
	catalog := manyServices(1000, func(s *services.Service) { s.Affinity = services.AffinityClientIP })
	part := partOf(plan.New(services.IPv4, catalog, nil, plan.Host{}), catalog.Services())
	if n := len(namesOf(part, setKind)); n == 0 || n > 200 {
		t.Errorf("5,000 endpoints with affinity have %d sets", n)
	}
}

func TestLargeWriteMakesNoEventsForTheOtherFamily(t *testing.T) {
	inside(t, func(t *testing.T) {
		other, err := netfilter.Subscribe()
		labtest.Check(t, err)
		defer other.Close()
		b, p := New(services.IPv4, backend.Hooks{}), plan.New(services.IPv4, manyServices(1000, func(*services.Service) {}), nil, hosts()[0])
		defer b.Close()
		_, err = b.Sync(t.Context(), p.Since(nil), false)
		labtest.Check(t, err)
		nft(t, nil, "add table ip later")
		events := 0
		if lost, err := other.Drain(func(netfilter.Event) { events++ }); lost || err != nil || events != 2 {
			t.Errorf("got %d events, want the later table and its generation; lost: %t, %v", events, lost, err)
		}
	})
}

func TestTransactionWithManyErrorsGivesTheFirstAndLeavesTheSocketUsable(t *testing.T) {
	inside(t, func(t *testing.T) {
		socket, err := netfilter.Open()
		labtest.Check(t, err)
		defer socket.Close()
		w := reader{socket, services.IPv4}.writer("other")
		for range 5000 {
			w.DelChain(w.chain("missing", nil))
		}
		if err := w.commit(); !errors.Is(err, unix.ENOENT) {
			t.Errorf("deleting what is not there gave %v", err)
		}
		w.AddTable(w.table)
		if err := w.commit(); err != nil || !Exists(services.IPv4, "other") {
			t.Errorf("the next transaction made no table: %v", err)
		}
	})
}
