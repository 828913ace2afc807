package plan

// Sample is a kind of packet that the rules log, so that the daemon learns what becomes
// of TCP connections. Those rules are the same on every host, and change no packet.
type Sample uint8

// Each is taken as the packet enters the host's rules, before any translation.
const (
	SampleFirst       Sample = iota // the SYN of a new connection, to anywhere
	SampleAccepted                  // an endpoint's SYN-ACK
	SampleUntracked                 // a SYN that conntrack was told to leave alone
	SampleResent                    // a further SYN of a translated connection
	SampleReset                     // an endpoint's reset, before the handshake is over
	SampleAborted                   // a client's reset, before any answer
	SampleUnreachable               // an ICMP error, before any answer
	Samples                         // how many kinds there are
)

func (s Sample) String() string {
	return [...]string{"first", "accept", "notrack", "resent", "reset", "abort", "icmp"}[s]
}

// Routine reports whether every good connection has such a packet. Its way through the rules must be short.
func (s Sample) Routine() bool { return s <= SampleAccepted }

// Group is the NFLOG group that takes the sample. It never changes, as rules outlive a daemon.
func (s Sample) Group() uint16 { return 54120 + uint16(s) }

// Limit lets by so many packets a second, for each value of the fields that are set.
type Limit struct {
	PerSecond                                        int
	Source, SourcePort, Destination, DestinationPort bool
}

// Keyed reports whether the kernel must keep a table for the limit.
func (l Limit) Keyed() bool { return l.Source || l.Destination }

// MaxFailureSamples is the most samples of one kind of failure in a second.
const MaxFailureSamples = 100

// Limits returns what a packet must pass, in order, to be logged. The narrow limits come
// first, so that a noisy client or endpoint does not use up the last, which bounds the daemon's work.
func (s Sample) Limits() []Limit {
	all := Limit{PerSecond: MaxFailureSamples}
	switch s {
	case SampleAccepted:
		return []Limit{{PerSecond: 2, Source: true, SourcePort: true}, {PerSecond: 2000}}
	case SampleUnreachable:
		return []Limit{{PerSecond: 50, Source: true}, all}
	case SampleReset:
		return []Limit{{PerSecond: 10, Source: true, SourcePort: true}, all}
	case SampleAborted:
		return []Limit{{PerSecond: 10, Destination: true, DestinationPort: true}, all}
	}
	return []Limit{
		// Anyone can make up source addresses, and hashlimit drops packets once its table is full.
		{PerSecond: 10_000},
		{PerSecond: 10, Source: true, Destination: true, DestinationPort: true},
		{PerSecond: 20, Destination: true, DestinationPort: true},
		{PerSecond: 50, Source: true},
		all,
	}
}
