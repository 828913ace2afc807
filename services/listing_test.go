package services

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func TestAListingFollowsItsCatalog(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	some := func() netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(random.IntN(6))}) }
	same := func(a, b *Service) bool { return a.digest() == b.digest() }
	var listing Listing
	catalog := NewCatalog(nil, Cluster{})
	for range 500 {
		name := Name{"shop", fmt.Sprint("web", random.IntN(12))}
		if random.IntN(4) == 0 {
			catalog = catalog.With(nil, []Name{name})
		} else {
			catalog = catalog.With([]*Service{{Name: name, Endpoints: []Endpoint{{Address: some()}, {Address: some()}}}}, nil)
		}
		if random.IntN(3) == 0 {
			continue // It may miss steps.
		}
		listing.Follow(catalog)
		at := some()
		want := slices.DeleteFunc(slices.Clone(catalog.Services()), func(s *Service) bool {
			return s.Endpoints[0].Address != at && s.Endpoints[1].Address != at
		})
		if got := listing.Candidates(netip.AddrPort{}, netip.AddrPortFrom(at, 80)); !slices.EqualFunc(got, want, same) {
			t.Fatalf("at %s: %v, want %v", at, got, want)
		}
	}
}
