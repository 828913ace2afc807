package traffic

import (
	"net/netip"
	"testing"
	"time"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// oneFlow is a kernel with a single connection.
type oneFlow services.Flow

func (k oneFlow) find(_, _ netip.AddrPort) (services.Flow, error) { return services.Flow(k), nil }

// Another program's mangle chain may accept replies ahead of ours.
func TestAnswersAreKnownWithoutTheirSamples(t *testing.T) {
	dialled, endpoint := netip.MustParseAddrPort("10.96.0.1:80"), netip.MustParseAddrPort("10.0.0.1:8080")
	now := time.Now()
	for name, c := range map[string]struct {
		flow         oneFlow
		before, want time.Time
	}{
		"accepted":        {flow: oneFlow{Dialled: dialled, Target: endpoint, Accepted: true}, want: now},
		"a later one":     {oneFlow{Dialled: dialled, Target: endpoint, Accepted: true}, now.Add(round), now.Add(round)},
		"waiting":         {flow: oneFlow{Dialled: dialled, Target: endpoint, Unanswered: true}},
		"without service": {flow: oneFlow{Dialled: endpoint, Target: endpoint, Accepted: true}},
	} {
		j := newJudge(new(Watcher), c.flow.find)
		j.take(&packet{sample: plan.SampleFirst, seen: now, to: c.flow.Dialled})
		j.endRound(now)
		j.noteAnswer(endpoint, c.before)
		j.endRound(now.Add(round))
		if got := j.LastAnswer(endpoint); !got.Equal(c.want) {
			t.Errorf("%s: the last answer was at %v, want %v", name, got, c.want)
		}
	}
}
