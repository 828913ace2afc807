package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/source"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/services"
)

// stopwatch is a machine that notes when its back end gets a change.
type stopwatch struct {
	*machine
	handed  time.Time
	changed int
}

func (s *stopwatch) Backend(config.ProxyMode, services.Family) backend.Backend { return s }

func (s *stopwatch) Sync(_ context.Context, change plan.Delta, _ bool) (backend.Written, error) {
	s.handed, s.changed = time.Now(), len(change.Services)
	return backend.Written{}, nil
}

// serviceFile holds 100 services of 5 endpoints. The version is in one endpoint.
func serviceFile(file, version int) *files.Content {
	var text strings.Builder
	for i := 100 * file; i < 100*(file+1); i++ {
		net := fmt.Sprintf("%d.%d.%d", 1+i/50_000, i%50_000/250, 1+i%250)
		fmt.Fprintf(&text, "[services.s%d]\ncluster_ip = '10.%s'\nports = 80\nendpoints = ['%d.%[2]s', '12.%[2]s', '13.%[2]s', '14.%[2]s', '15.%[2]s']\n", i, net, 16+version)
		version = 0
	}
	return files.ParseServices(fmt.Sprintf("/etc/services.d/%04d.toml", file), []byte(text.String()))
}

// BenchmarkChange times the way from one parsed file of 100 services, in which
// one endpoint differs, to the back end. ns/op includes the reports that follow.
func BenchmarkChange(b *testing.B) {
	for _, size := range []int{1_000, 10_000, 100_000} {
		b.Run(fmt.Sprint(size, " services"), func(b *testing.B) {
			const path = "/etc/stillproxy.toml"
			text := fmt.Sprintf("service_cidr = '10.0.0.0/8'\nhealthz_address = ''\nmetrics_address = ''\nstate_dir = %q", b.TempDir())
			options := merge.Options{Defaults: files.ParseSettings(path, nil, nil)}
			entries := []files.Entry{{Path: path, Reading: &files.Reading{Content: files.ParseSettings(path, []byte(text), nil)}}}
			for file := range size / 100 {
				entries = append(entries, files.Entry{Path: fmt.Sprintf("/etc/services.d/%04d.toml", file), Reading: &files.Reading{Content: serviceFile(file, 0)}})
			}
			state := merge.New(options, options.FirstSettings(entries[0].Reading, nil), nil)
			decide := func() *source.Result {
				layout := files.Layout{Entries: entries}
				return source.ResultOf(state.Commit(merge.Decide(state, merge.Input{View: files.View{Current: layout, Next: layout}, Now: time.Now()})))
			}
			m := &stopwatch{machine: &machine{}}
			m.latest.Store(decide())
			d := newDaemon(slog.New(slog.DiscardHandler), source.Options{})
			defer d.start(b.Context(), m, m.Latest(), m)()
			d.reconcile(b.Context(), dataplane.Check)

			versions := [2]*files.Content{serviceFile(5, 1), serviceFile(5, 0)}
			var times []time.Duration
			for i := 0; b.Loop(); i++ {
				parsed := *versions[i%2]
				parsed.Document = &services.Document{Services: slices.Clone(parsed.Document.Services)}
				entries[1+5].Reading = &files.Reading{Content: &parsed}
				began := time.Now()
				m.latest.Store(decide())
				d.adopt()
				if d.reconcile(b.Context(), dataplane.Trust); m.changed != 1 {
					b.Fatalf("%d services changed: %v", m.changed, d.report().Problems)
				}
				times = append(times, m.handed.Sub(began))
			}
			// The history syncs each change to the disk, and has fallen behind.
			for d.writer.Flush(b.Context()); len(d.history.Unsaved()) > 0; {
				d.writer.Flush(b.Context())
			}
			slices.Sort(times)
			b.ReportMetric(float64(times[len(times)/2].Microseconds()), "µs-to-back-end")
		})
	}
}
