package source

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
	"stillproxy/services"
)

func serviceFile(file, perFile, version int) string {
	var text strings.Builder
	for i := file * perFile; i < (file+1)*perFile; i++ {
		fmt.Fprintf(&text, "[services.\"bench/s%d\"]\ncluster_ip = \"172.%d.%d.%d\"\nports = [{ port = 80, target_port = 8080 }]\nendpoints = [", i, 21+i/50_000, 1+i%50_000/250, 1+i%250)
		for e := range 5 {
			fmt.Fprintf(&text, "\"10.%d.%d.%d\", ", e+5*version+10*(i/50_000), i%50_000/250, 1+i%250)
			version = 0
		}
		text.WriteString("]\n\n")
	}
	return text.String()
}

// largeHost has 10,000 services of 5 endpoints in 100 files.
func largeHost(b *testing.B) *host {
	b.Helper()
	s := newHost(b, withRange)
	for file := range 100 {
		s.write(fmt.Sprintf("services.d/%d.toml", file), serviceFile(file, 100, 0))
	}
	time.Sleep(25 * time.Millisecond)
	return s
}

func BenchmarkFirstLoad(b *testing.B) {
	s := largeHost(b)
	s.load(nil)
	s.check(s.Remember())
	for name, lastGood := range map[string]bool{"without state": false, "with state": true} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if s.load(func(o *Options) { o.LastGood = lastGood }); len(s.Catalog.Services()) != 10_000 {
					b.Fatal(s.allProblems())
				}
			}
		})
	}
}

// BenchmarkOneChange times the way from a rename to its Result, and reports what
// the watcher keeps.
func BenchmarkOneChange(b *testing.B) {
	s := largeHost(b)
	before := heapInUse()
	s.watch()
	s.reload()
	kept := heapInUse() - before
	b.ReportAllocs()
	for version := 1; b.Loop(); version = 1 - version {
		b.StopTimer()
		s.write("next", serviceFile(50, 100, version))
		time.Sleep(120 * time.Millisecond) // so that it is no burst
		b.StartTimer()
		s.rename("next", "services.d/50.toml")
		for old := s.Catalog; s.Catalog == old; {
			s.Result = <-s.watcher.Updates()
		}
	}
	b.ReportMetric(kept, "MB-kept")
}

// BenchmarkMerge times the way from one parsed file of 100 services to its Result, with no disk.
func BenchmarkMerge(b *testing.B) {
	for _, size := range []int{1_000, 10_000, 100_000} {
		w := newWorld(b, "")
		for file := range size / 100 {
			w.put(fmt.Sprintf("%04d.toml", file), serviceFile(file, 100, 0))
		}
		w.reload(false)
		in, text := w.input(), serviceFile(5, 100, 0)
		entry := &in.Current.Entries[1+5]
		for _, c := range []struct{ name, other string }{{"one", serviceFile(5, 100, 1)}, {"all", strings.ReplaceAll(text, "8080", "8081")}} {
			b.Run(fmt.Sprintf("%s of 100 changed/%d services", c.name, size), func(b *testing.B) {
				versions := [2]*files.Content{files.ParseServices(entry.Path, []byte(c.other)), files.ParseServices(entry.Path, []byte(text))}
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					// The merge keeps one of two equal services, which would spare the next round its comparison.
					parsed := *versions[i%2]
					parsed.Document = &services.Document{Services: slices.Clone(parsed.Document.Services)}
					entry.Reading = &files.Reading{Content: &parsed}
					before := w.Catalog
					if w.Result = ResultOf(w.state.Commit(merge.Decide(w.state, in))); i > 0 && w.Catalog == before || len(w.allProblems()) > 0 {
						b.Fatal("no change", w.allProblems())
					}
				}
			})
		}
	}
}

// BenchmarkPoll is all that an idle watcher does, once in each sync_period.
func BenchmarkPoll(b *testing.B) {
	r := newReader(largeHost(b).options())
	result := r.first(b.Context(), false)
	b.ReportAllocs()
	for b.Loop() {
		r.scanner.Scan(b.Context(), result.Settings, files.OnPoll, time.Now())
		if again := r.decide(merge.Input{View: r.scanner.View(result.Settings), Now: time.Now()}); !again.sameAs(result) {
			b.Fatal("a poll found a change")
		}
	}
}

func heapInUse() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc) / 1e6
}
