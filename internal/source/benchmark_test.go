package source

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"
)

func serviceFile(file, perFile, version int) string {
	var text strings.Builder
	for i := file * perFile; i < (file+1)*perFile; i++ {
		fmt.Fprintf(&text, "[services.\"bench/s%d\"]\ncluster_ip = \"172.21.%d.%d\"\nports = [{ port = 80, target_port = 8080 }]\nendpoints = [", i, 1+i/250, 1+i%250)
		for e := range 5 {
			fmt.Fprintf(&text, "\"10.%d.%d.%d\", ", e+5*version, i/250, 1+i%250)
			version = 0
		}
		text.WriteString("]\n\n")
	}
	return text.String()
}

// largeSite has 10,000 services of 5 endpoints in 100 files.
func largeSite(b *testing.B) *site {
	b.Helper()
	s := newSite(b, withRange)
	for file := range 100 {
		s.write(fmt.Sprintf("services.d/%d.toml", file), serviceFile(file, 100, 0))
	}
	time.Sleep(2 * clockTick)
	return s
}

func BenchmarkFirstLoad(b *testing.B) {
	s := largeSite(b)
	s.load(nil)
	s.check(s.Remember())
	for name, lastGood := range map[string]bool{"without state": false, "with state": true} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if s.load(func(o *Options) { o.LastGood = lastGood }); len(s.Catalog.Services()) != 10_000 {
					b.Fatal(s.Problems)
				}
			}
		})
	}
}

// BenchmarkOneChange times the way from a rename to its Result, and reports what
// the watcher keeps.
func BenchmarkOneChange(b *testing.B) {
	s := largeSite(b)
	before := heapInUse()
	s.watch()
	s.reload()
	kept := heapInUse() - before
	b.ReportAllocs()
	for version := 1; b.Loop(); version = 1 - version {
		b.StopTimer()
		s.write("next", serviceFile(50, 100, version))
		time.Sleep(burstWindow + burstQuiet)
		b.StartTimer()
		s.rename("next", "services.d/50.toml")
		for old := s.Catalog; s.Catalog == old; {
			s.Result = <-s.watcher.Updates()
		}
	}
	b.ReportMetric(kept, "MB-kept")
}

// BenchmarkPoll is all that an idle watcher does, once in each sync_period.
func BenchmarkPoll(b *testing.B) {
	r := newReader(largeSite(b).options(), nil)
	result, _ := r.first(b.Context(), false)
	b.ReportAllocs()
	for b.Loop() {
		r.scanner.scan(b.Context(), result.Settings, onPoll, time.Now())
		if again, _ := r.decide(r.scanner.view(result.Settings)); !again.sameAs(result) {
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
