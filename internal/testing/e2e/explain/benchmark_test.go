package explain

import (
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// BenchmarkTenThousandServices sets the commands beside what they cannot do
// without: reading the rules and reading the files.
func BenchmarkTenThousandServices(b *testing.B) {
	for _, backend := range lab.Backends {
		b.Run(string(backend), func(b *testing.B) {
			node := labtest.New(b, lab.Options{Backend: backend}).NodeA
			const five = `"172.20.10.66", "172.20.10.67", "172.20.10.130", "172.20.10.131", "10.62.66.254"`
			labtest.Check(b, node.WriteSource("services.toml", strings.ReplaceAll(bystanders(10_000), `"172.20.10.67"`, five)))
			labtest.Stillproxy(b, node, "apply")
			b.Run("iptables-save", func(b *testing.B) {
				for b.Loop() {
					labtest.Check(b, node.Run("iptables-save"))
				}
			})
			for _, args := range [][]string{{"check"}, {"diff"}, {"explain", "other5000"}, {"doctor"}} {
				b.Run(args[0], func(b *testing.B) {
					for b.Loop() {
						labtest.Stillproxy(b, node, args...)
					}
				})
			}
		})
	}
}
