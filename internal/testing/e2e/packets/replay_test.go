package packets

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// A recording is what 100 new flows met on one path under kube-proxy.
type recording struct {
	service string
	client  *lab.Host
	flow    lab.Flow
	outcome string
}

func TestSnapshotGivesKubeProxysOutcomes(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		for _, node := range c.Nodes() {
			labtest.Check(t,
				node.WriteSettings(`cluster_cidr = ["172.20.0.0/16", "fd00:20::/32"]`),
				node.CopySource(fixtures.Path("shop/snapshot.db")))
			labtest.Start(t, node)
		}
		var replays sync.WaitGroup
		slots := make(chan struct{}, 4)
		for _, r := range c.recordings() {
			replays.Go(func() {
				slots <- struct{}{}
				defer func() { <-slots }()
				if got, want := c.replay(r); got != want {
					t.Errorf("%s from %s %s to %s: got %q, want %q", r.service, r.client.Name, r.flow.Source, r.flow, got, want)
				}
			})
		}
		replays.Wait()
	})
}

func (c cluster) recordings() (list []recording) {
	text, err := os.ReadFile(fixtures.Path("shop/flows.tsv"))
	labtest.Check(c.t, err)
	for _, line := range strings.Split(strings.TrimSpace(string(text)), "\n")[1:] {
		column := strings.Split(line, "\t")
		flow := lab.Flow{Network: column[5], To: netip.MustParseAddrPort(net.JoinHostPort(column[3], column[4]))}
		if column[2] != "-" {
			flow = flow.From(netip.MustParseAddr(column[2]))
		}
		list = append(list, recording{service: column[0], client: c.Host(column[1]), flow: flow, outcome: column[6]})
	}
	if len(list) == 0 {
		c.t.Fatal("no flows are recorded")
	}
	return list
}

var sourceVerdict = regexp.MustCompile(`/kept|/rewritten`)

func (c cluster) replay(r recording) (got, want string) {
	const flows = 100
	brief := r.flow.Within(1500 * time.Millisecond)
	switch {
	case r.service == "shop/retired": // kube-proxy lets the client of an unused address hang.
		return r.client.Sample(r.flow, flows).String(), "refused"
	case r.service == "shop/meshed": // It belongs to another proxy, so any failure is right.
		answered := slices.ContainsFunc(r.client.Sample(brief, flows), func(a lab.Answer) bool { return a.Backend != "" })
		return fmt.Sprint("answered: ", answered), "answered: false"
	case r.outcome == "timeout":
		return r.client.Sample(brief, flows).String(), r.outcome
	case r.outcome == "sticky":
		first := r.client.Ask(r.flow) // Alone, since flows that start together may each be the first.
		return r.client.Sample(r.flow, flows).Backends(), cmp.Or(first.Backend, "a backend")
	case slices.Contains(c.Nodes(), r.client): // The service route changes a node's source address.
		return sourceVerdict.ReplaceAllString(r.client.Sample(r.flow, flows).String(), ""), sourceVerdict.ReplaceAllString(r.outcome, "")
	default:
		return r.client.Sample(r.flow, flows).String(), r.outcome
	}
}
