package explain

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/inspect/explain"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var sourceVerdict = regexp.MustCompile(`/kept|/rewritten`)

// Each recorded flow is put to the node that decides it.
func TestExplainPredictsKubeProxysRecordedOutcomes(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		for _, node := range c.Nodes() {
			labtest.Check(t, node.CopySource(fixtures.Path("shop/kubectl.json")))
			labtest.Stillproxy(t, node, "apply")
		}
		text, err := os.ReadFile(fixtures.Path("shop/flows.tsv"))
		labtest.Check(t, err)
		for i, row := range strings.Split(strings.TrimSpace(string(text)), "\n")[1:] {
			column := strings.Split(row, "\t")
			service, client, want := column[0], c.Host(column[1]), column[6]
			flow := lab.Flow{Network: column[5], To: netip.MustParseAddrPort(net.JoinHostPort(column[3], column[4]))}
			if column[2] != "-" {
				flow = flow.From(netip.MustParseAddr(column[2]))
			}
			answer := c.explainAcross(client, flow, i%2 == 0)
			got := c.recordedForm(answer)
			switch {
			case service == "shop/retired" || service == "shop/meshed":
				want = "refused" // kube-proxy lets the client of an unused address hang.
			case answer.Service != service:
				got, want = answer.Service, service
			case want == "sticky":
				first := client.Ask(flow)
				answer = c.explainAcross(client, flow, true)
				got, want = fmt.Sprint(c.nameOf(answer.Paths[0].Endpoint.Addr()), len(answer.Paths), answer.Paths[0].Affinity), fmt.Sprint(first.Backend, 1, true)
			case slices.Contains(c.Nodes(), client): // The service route changes a node's source address.
				got, want = sourceVerdict.ReplaceAllString(got, ""), sourceVerdict.ReplaceAllString(want, "")
			}
			if got != want {
				t.Errorf("%s: got %q, want %q: %s", row, got, want, answer.Summary)
			}
		}
	})
}

// explainAcross asks the client's own node and then, if the packet only leaves
// that for another, the other. The source in the answer is the client's own.
func (c cluster) explainAcross(client *lab.Host, flow lab.Flow, byNamespace bool) explain.Flow {
	owner := c.Host(c.nameOf(flow.To.Addr()))
	node := map[*lab.Host]*lab.Host{c.A1: c.NodeA, c.B1: c.NodeB, c.Outside: c.NodeA}[client]
	if node == nil {
		node = client
	} else if client == c.Outside && owner != nil {
		node = owner
	}
	first := c.explain(node, client, flow, byNamespace)
	if owner == nil || owner == node {
		return first
	}
	second := c.explain(owner, client, flow.From(first.Paths[0].Source), false)
	second.Source = first.Source
	return second
}

func (c cluster) recordedForm(flow explain.Flow) string {
	var words []string
	for _, path := range flow.Paths {
		switch {
		case path.Outcome == tracer.Dropped:
			words = append(words, "timeout")
		case path.Outcome != tracer.Delivered:
			words = append(words, string(path.Outcome))
		case path.Source == flow.Source:
			words = append(words, fmt.Sprintf("%s:%d/kept", c.nameOf(path.Endpoint.Addr()), path.Endpoint.Port()))
		default:
			words = append(words, fmt.Sprintf("%s:%d/rewritten", c.nameOf(path.Endpoint.Addr()), path.Endpoint.Port()))
		}
	}
	slices.Sort(words)
	return strings.Join(words, " ")
}
