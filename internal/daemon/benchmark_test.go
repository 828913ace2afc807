package daemon

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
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
	"stillproxy/services/kube"
	"stillproxy/services/published"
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

// publishedFile has services of 5 endpoints, as a cluster's are. With more, the tenth has a sixth.
func publishedFile(b *testing.B, size int, revision int64, more bool) []byte {
	var list []*services.Service
	for i := range size {
		at := func(net int) netip.Addr {
			return netip.AddrFrom4([4]byte{byte(net), 96, byte(1 + i/250), byte(1 + i%250)})
		}
		s := &services.Service{
			Name:       services.Name{Namespace: "shop", Name: fmt.Sprintf("s%05d", i)},
			ClusterIPs: []netip.Addr{at(10)}, Ports: []services.Port{{Name: "http", Port: 80, TargetPort: 8080}},
		}
		for e := range 6 {
			if e < 5 || more && i == 9 {
				s.Endpoints = append(s.Endpoints, services.Endpoint{Address: at(11 + e), Node: fmt.Sprint("node-", e)})
			}
		}
		list = append(list, s)
	}
	catalog := services.NewCatalog(list, services.Cluster{SourceRevision: revision})
	text, err := published.Write(catalog, time.Now(), kube.Lineage{UID: "a", Revision: revision, Whole: true}, nil)
	if err != nil {
		b.Fatal(err)
	}
	return text
}

// BenchmarkPublished times the way from the rename of a published file to the back end,
// and counts the CPU time of all that follows too: reports, history, state directory and receipt.
func BenchmarkPublished(b *testing.B) {
	for _, size := range []int{100, 5_000} {
		for _, kind := range []string{"changed", "renewed"} {
			b.Run(fmt.Sprint(size, " services ", kind), func(b *testing.B) {
				dir := b.TempDir()
				versions := [2][]byte{publishedFile(b, size, 1, kind == "changed"), publishedFile(b, size, 1, false)}
				replace := func(name string, text []byte) time.Time {
					if err := published.Replace(filepath.Join(dir, name), text, 0o600, time.Now()); err != nil {
						b.Fatal(err)
					}
					return time.Now()
				}
				replace("services.toml", versions[1])
				replace("stillproxy.toml", fmt.Appendf(nil, "service_cidr = '10.0.0.0/8'\nhealthz_address = ''\nmetrics_address = ''\n"+
					"sources = 'services.toml'\nstate_dir = '%s/state'\nrun_dir = '%[1]s/run'", dir))
				d := newDaemon(slog.New(slog.DiscardHandler), source.Options{})
				watcher, first := source.Watch(b.Context(), source.Options{ConfigPath: filepath.Join(dir, "stillproxy.toml"), Writer: d.writer})
				m := &stopwatch{machine: &machine{}}
				d.receipt = source.NewReceipt(first.Settings.RunDir)
				defer d.start(b.Context(), watcher, first, m)()
				defer watcher.Close()
				d.reconcile(b.Context(), dataplane.Check)

				var times []time.Duration
				before := processTime()
				for i := 0; b.Loop(); i++ {
					time.Sleep(150 * time.Millisecond) // or it would be a burst
					began := replace("services.toml", bytes.ReplaceAll(versions[i%2], []byte("revision = 1\n"), fmt.Appendf(nil, "revision = %d\n", 2+i)))
					<-watcher.Updates()
					d.adopt()
					d.reconcile(b.Context(), dataplane.Trust)
					times = append(times, max(0, m.handed.Sub(began)))
				}
				slices.Sort(times)
				b.ReportMetric(float64(times[len(times)/2].Microseconds()), "µs-to-back-end")
				b.ReportMetric(float64((processTime()-before).Microseconds())/float64(b.N), "µs-of-CPU")
			})
		}
	}
}

func processTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
