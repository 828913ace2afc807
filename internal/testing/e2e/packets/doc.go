// Package packets tests what packets meet on a host that stillproxy has set up: the real binary, a
// real kernel, both iptables back ends, and IPv4 beside IPv6.
package packets
