package packaging

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// revisionAt says which revision a node serves at a second.
type revisionAt func(second int) int

func changesEvery(seconds int) revisionAt { return func(now int) int { return now / seconds } }

// The series have a step every 5 s, for 40 minutes.
const step, steps = 5, 480

// scraped returns a node's series as Prometheus stores them, if it scrapes at this interval and offset.
func scraped(node string, revision revisionAt, interval, offset int) (text string) {
	series := map[int][]string{}
	var last []string
	for second := offset; second < step*steps; second += interval {
		r := revision(second)
		if series[r] == nil {
			series[r] = slices.Repeat([]string{"_"}, steps)
		}
		if last != nil {
			last[second/step] = "stale"
		}
		last = series[r]
		last[second/step] = "1"
	}
	for _, r := range slices.Sorted(maps.Keys(series)) {
		text += fmt.Sprintf(`{series: 'stillproxy_revision_info{instance="%s",revision="%d"}', values: %s},`,
			node, r, strings.Join(series[r], " "))
	}
	return text
}

func TestNodesDisagreeFiresOnlyWhenTheyDo(t *testing.T) {
	labtest.NeedTools(t, "promtool")
	rules, err := filepath.Abs("alerts.yml")
	labtest.Check(t, err)
	steady := changesEvery(5)
	flapping := func(now int) int { return now / 35 % 2 }
	quietAtFirst := func(now int) int { return steady(max(now, 900)) }

	for name, c := range map[string]struct {
		a, b  revisionAt
		fires bool
	}{
		"steady change":                {steady, steady, false},
		"a change for each scrape":     {changesEvery(60), changesEvery(60), false},
		"one endpoint flaps":           {flapping, flapping, false},
		"steady change after a lull":   {quietAtFirst, quietAtFirst, false},
		"stuck under steady change":    {steady, func(now int) int { return steady(min(now, 900)) }, true},
		"different in a quiet cluster": {func(int) int { return 1 }, func(int) int { return 2 }, true},
		"different through changes":    {changesEvery(300), func(now int) int { return 100 + now/300 }, true},
	} {
		t.Run(name, func(t *testing.T) {
			// One that must fire does so at 30 minutes. The others never do.
			check := `{expr: 'count(count_over_time(ALERTS{alertstate="firing"}[39m]))', eval_time: 39m, exp_samples: []}`
			if c.fires {
				check = `{expr: 'count(ALERTS{alertstate="firing"})', eval_time: 30m, exp_samples: [{labels: '{}', value: 1}]}`
			}
			text := fmt.Sprintf("rule_files: [%q]\ntests:\n", rules)
			for _, interval := range []int{15, 60} {
				text += fmt.Sprintf("- {interval: %ds, input_series: [%s%s], promql_expr_test: [%s]}\n",
					step, scraped("a", c.a, interval, 0), scraped("b", c.b, interval, interval-step), check)
			}
			file := filepath.Join(t.TempDir(), "test.yml")
			labtest.Check(t, os.WriteFile(file, []byte(text), 0o644))
			run(t, "promtool", "test", "rules", file)
		})
	}
}
