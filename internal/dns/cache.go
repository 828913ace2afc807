package dns

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"
	"k8s.io/utils/lru"
)

const (
	maxCached     = 4096
	maxCachedSize = 2048
	// maxCachedSeconds is what Kubernetes gives CoreDNS.
	maxCachedSeconds = 30
)

// answerCache keeps upstream's answers for as long as their TTLs allow.
type answerCache struct {
	entries *lru.Cache // request → cached
}

type cached struct {
	packed   []byte
	servers  []netip.AddrPort // other servers may know other names
	received time.Time
	seconds  uint32
}

// put keeps a reply, which may be nil, if it can be used again.
func (c answerCache) put(r request, servers []netip.AddrPort, reply *dns.Msg) {
	if !isFinal(reply) || reply.Truncated {
		return
	}
	reply = reply.Copy()
	// A negative answer lasts as its SOA says, and without one not at all (RFC 2308).
	lasts := reply.Rcode == dns.RcodeSuccess &&
		slices.ContainsFunc(reply.Answer, func(record dns.RR) bool { return record.Header().Rrtype == r.question.Qtype })
	for _, record := range reply.Ns {
		if soa, ok := record.(*dns.SOA); ok {
			soa.Hdr.Ttl, lasts = min(soa.Hdr.Ttl, soa.Minttl), true
		}
	}
	seconds := uint32(maxCachedSeconds)
	for _, record := range allRecords(reply) {
		seconds = min(seconds, record.Header().Ttl)
		lasts = lasts && record.Header().Ttl <= math.MaxInt32 // more means zero (RFC 2181)
	}
	reply.Compress = true
	if packed, err := reply.Pack(); err == nil && lasts && seconds > 0 && len(packed) <= maxCachedSize {
		// Pack's buffer has room for the reply without compression.
		c.entries.Add(r, cached{slices.Clone(packed), servers, time.Now(), seconds})
	}
}

// get returns a reply with what is left of its TTLs, for the caller to keep; or nil.
func (c answerCache) get(r request, servers []netip.AddrPort) *dns.Msg {
	value, _ := c.entries.Get(r)
	entry, found := value.(cached)
	age, reply := uint32(time.Since(entry.received)/time.Second), new(dns.Msg)
	if !found || age >= entry.seconds || !slices.Equal(entry.servers, servers) || reply.Unpack(entry.packed) != nil {
		cacheMisses.Inc()
		return nil
	}
	cacheHits.Inc()
	for _, record := range allRecords(reply) {
		record.Header().Ttl -= age
	}
	// Most clients take the first address, so upstream would have varied the order.
	if first := slices.IndexFunc(reply.Answer, isAddress); first >= 0 {
		rest := reply.Answer[first:]
		rand.Shuffle(len(rest), func(i, j int) { rest[i], rest[j] = rest[j], rest[i] })
	}
	return reply
}

func allRecords(m *dns.Msg) []dns.RR { return slices.Concat(m.Answer, m.Ns, m.Extra) }

func isAddress(record dns.RR) bool {
	return record.Header().Rrtype == dns.TypeA || record.Header().Rrtype == dns.TypeAAAA
}
