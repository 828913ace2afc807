package services

import "net/netip"

// Flow is one connection, as conntrack knows it.
type Flow struct {
	Protocol Protocol
	Client   netip.AddrPort
	Dialled  netip.AddrPort // what the client asked for
	Target   netip.AddrPort // where its packets go
	Source   netip.Addr     // the client as the target sees it
	Mark     uint32         // the connection mark
	Closed   bool           // a TCP connection that has ended
	Accepted bool           // a TCP connection whose handshake was completed
	// Unanswered is a TCP handshake to which nothing has come back.
	Unanswered bool
}
