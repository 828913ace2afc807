package api

import "net/netip"

// FloatingAddress is an address that may be announced, as one node sees it.
type FloatingAddress struct {
	Address netip.Addr `json:"address"`
	Holder  string     `json:"holder"` // a node's name; empty for nobody
}

// Peer is another node that may hold floating addresses.
type Peer struct {
	Address netip.Addr `json:"address"`
	Up      bool       `json:"up"`
}
