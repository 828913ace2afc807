package services

import (
	"net/netip"
	"slices"
)

// AddressSet is a set of addresses that can be compared with ==, as a Port can.
// The zero value is empty.
type AddressSet struct {
	packed string // 16 bytes for each, in order
}

const packedSize = 16

// NewAddressSet returns the set of the addresses.
func NewAddressSet(addresses ...netip.Addr) AddressSet {
	var r record
	for _, a := range slices.Compact(slices.SortedFunc(slices.Values(addresses), netip.Addr.Compare)) {
		r = r.address(a)
	}
	return AddressSet{string(r)}
}

// List returns the addresses in order.
func (s AddressSet) List() (list []netip.Addr) {
	for raw := range slices.Chunk([]byte(s.packed), packedSize) {
		list = append(list, netip.AddrFrom16([packedSize]byte(raw)).Unmap())
	}
	return list
}

// Without returns the addresses that are not in the set. It may return its argument.
func (s AddressSet) Without(addresses []netip.Addr) []netip.Addr {
	if s.packed == "" {
		return addresses
	}
	list := s.List()
	return slices.DeleteFunc(slices.Clone(addresses), func(a netip.Addr) bool {
		_, found := slices.BinarySearchFunc(list, a, netip.Addr.Compare)
		return found
	})
}
