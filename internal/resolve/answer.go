package resolve

import (
	"net/netip"
	"slices"
)

// Answer is what is known of a host name.
type Answer struct {
	// Addresses are those of the last lookup that gave a valid one, in order.
	Addresses []netip.Addr
	// Name is the full name that gave them, if DNS did.
	Name string
	// Error says what was wrong with the latest lookup.
	Error string
}

func (a Answer) equal(other Answer) bool {
	return a.Name == other.Name && a.Error == other.Error && slices.Equal(a.Addresses, other.Addresses)
}

// Answers holds the names that have been looked up, well or not. It never
// changes once it has been handed on.
type Answers map[string]Answer

// Addresses returns the answers without their errors.
func (a Answers) Addresses() map[string][]netip.Addr {
	all := map[string][]netip.Addr{}
	for host, answer := range a {
		all[host] = answer.Addresses
	}
	return all
}

func (a Answers) same(other Answers, host string) bool {
	one, inOne := a[host]
	two, inTwo := other[host]
	return inOne == inTwo && one.equal(two)
}
