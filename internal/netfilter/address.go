package netfilter

import (
	"net"
	"net/netip"
)

// Addr converts an address of the netlink libraries, which may hold IPv4 in 16 bytes.
func Addr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// Prefix is Addr for a network, and keeps its host bits.
func Prefix(n *net.IPNet) netip.Prefix {
	if n == nil {
		return netip.Prefix{}
	}
	ones, _ := n.Mask.Size()
	return netip.PrefixFrom(Addr(n.IP), ones)
}
