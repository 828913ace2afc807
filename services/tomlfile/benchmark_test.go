package tomlfile

import (
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"
)

// sample returns a file of services with five endpoints each.
func sample(count int) string {
	var text []byte
	for i := range count {
		text = fmt.Appendf(text, "[services.\"shop/s%d\"]\ncluster_ip = \"172.21.%d.%d\"\nports = [{ port = 80, target_port = 8080 }]\nendpoints = [", i, i/250, i%250+1)
		for e := range 5 {
			text = fmt.Appendf(text, `"10.%d.%d.%d", `, e, i/250, i%250+1)
		}
		text = append(text, "]\n\n"...)
	}
	return string(text)
}

func BenchmarkParse(b *testing.B) {
	for _, count := range []int{100, 10_000} {
		text := sample(count)
		for _, c := range []struct {
			name, text string
			problems   int
		}{
			{"sound", text, 0},
			{"misspelt", strings.ReplaceAll(text, "cluster_ip", "clusterIP"), count},
			{"syntax", strings.ReplaceAll(text, "cluster_ip =", "cluster_ip"), 1},
		} {
			data := []byte(c.text)
			b.Run(fmt.Sprint(count, "/", c.name), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					if _, problems := Parse("a.toml", data); len(problems) != c.problems {
						b.Fatalf("%d problems", len(problems))
					}
				}
			})
		}
	}
}

func BenchmarkWrite(b *testing.B) {
	document := mustParse(b, sample(10_000))
	b.ReportAllocs()
	for b.Loop() {
		if err := Write(io.Discard, document.Services, document.Cluster); err != nil {
			b.Fatal(err)
		}
	}
}

func TestTheResultDoesNotKeepTheFileAlive(t *testing.T) {
	const padding = 1 << 20
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	data := []byte(shop + "[services.alias]\nexternal_name = 'example.org'\n[services.odd]\nodd = 1\n#" + strings.Repeat("x", padding))
	before := heap()
	document, problems := Parse("a.toml", data)
	if grown := heap() - before; grown > padding/2 || len(document.Services) != 3 {
		t.Errorf("%d services hold %d bytes", len(document.Services), grown)
	}
	runtime.KeepAlive([]any{data, document, problems})
}
