package dns

import (
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// BenchmarkRespond measures a query without the network.
func BenchmarkRespond(b *testing.B) {
	z := newZone(viewOf(b, sample), nil)
	for kind, name := range map[string]string{"address": web, "headless": "db.shop.svc.cluster.local.", "missing": "example.org.shop.svc.cluster.local."} {
		b.Run(kind, func(b *testing.B) {
			wire, err := queryFor(name).Pack()
			labtest.Check(b, err)
			s := new(Server)
			b.ReportAllocs()
			for b.Loop() {
				s.respond(z, wire, loopback(0).Addr(), overUDP)
			}
		})
	}
}
