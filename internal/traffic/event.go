package traffic

import (
	"net/netip"
	"time"
)

// Kind says what became of an attempt to connect.
type Kind uint8

const (
	// Unanswered means that the SYN left for the endpoint, and the client had to send it again
	// or was told that there is no way there.
	Unanswered Kind = iota
	// Refused means that the endpoint answered the SYN with a reset, or its host with an ICMP error.
	Refused
	// Dropped means that a SYN which our rules give an endpoint never left this node: a firewall rule,
	// no route, forwarding off, or no source port left. What the service itself turns away does not count.
	Dropped
	// Untracked means that a NOTRACK rule kept a SYN for a service from being translated.
	Untracked
)

func (k Kind) String() string { return [...]string{"unanswered", "refused", "dropped", "untracked"}[k] }

// Event is one failed attempt to open a TCP connection to a service. Events are
// samples: the kernel limits their rate for each client and destination.
type Event struct {
	Kind Kind
	Time time.Time // when the packet was seen
	// A Refused event whose SYN was not sampled lacks Dialled, and its Client may be this
	// node's masquerading address. It may also concern what another program translated.
	Client, Dialled netip.AddrPort
	// Endpoint is missing if the SYN was Untracked, or was Dropped on its way to one of several.
	Endpoint netip.AddrPort
	// Source is the client as the endpoint sees it. Only an Unanswered event is sure to have it.
	Source netip.Addr
}
