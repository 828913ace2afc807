package dns

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"stillproxy/services"
)

const (
	// schemaVersion is that of Kubernetes' DNS-based service discovery.
	schemaVersion = "1.1.0"
	maxAliases    = 8
)

// zone works out records from a view as they are asked for. It never changes.
type zone struct {
	View
	origin   string // the cluster's domain, in lower case with its final dot
	labels   []string
	ttl      uint32
	pointers func() pointerIndex
}

func newZone(view View, previous *zone) *zone {
	z := &zone{View: view, origin: dns.CanonicalName(view.Settings.Domain), ttl: uint32(view.Settings.TTL.Seconds())}
	z.labels = dns.SplitDomainName(z.origin)
	if previous != nil && previous.Catalog == view.Catalog {
		z.pointers = previous.pointers
	} else {
		z.pointers = lazyPointerIndex(view.Catalog)
	}
	return z
}

// serves reports whether a client is answered: the host and the pods are.
func (z *zone) serves(client netip.Addr) bool {
	client = client.Unmap()
	return len(z.Settings.Addresses) > 0 && (services.InRanges(z.PodRanges, client) || z.isHost(client))
}

func (z *zone) isHost(addr netip.Addr) bool {
	return addr.IsLoopback() || slices.Contains(z.HostAddresses, addr)
}

// lookup gathers the records of one name and type.
type lookup struct {
	*zone
	name  string // in the letter case in which it was asked
	qtype uint16

	exists        bool // it has records of some type, or names below it
	alias         string
	answer, extra []dns.RR
}

// answer fills in the reply as far as the zone goes. It returns the name that
// upstream must be asked for, or "" when the reply is whole.
func (z *zone) answer(reply *dns.Msg, name string, qtype uint16) string {
	for range maxAliases {
		l := lookup{zone: z, name: name, qtype: qtype}
		apex := l.find()
		if apex == "" {
			return name
		}
		reply.Authoritative = true
		if l.alias != "" {
			reply.Answer = append(reply.Answer, &dns.CNAME{Hdr: l.header(name, dns.TypeCNAME), Target: l.alias})
			if l.wants(dns.TypeCNAME) {
				return ""
			}
			name = l.alias
			continue
		}
		// Most clients take the first address.
		rand.Shuffle(len(l.answer), func(i, j int) { l.answer[i], l.answer[j] = l.answer[j], l.answer[i] })
		reply.Answer, reply.Extra = append(reply.Answer, l.answer...), l.extra
		if len(l.answer) == 0 {
			reply.Ns = []dns.RR{z.soa(apex)}
		}
		if !l.exists {
			reply.Rcode = dns.RcodeNameError
		}
		return ""
	}
	reply.Answer, reply.Rcode = nil, dns.RcodeServerFailure // external names in a ring
	return ""
}

// find looks the name up, and returns the apex of its zone; "" if it is not ours.
func (l *lookup) find() string {
	// Unlike dns.SplitDomainName, this allocates nothing.
	name, labels := strings.ToLower(l.name), make([]string, 0, 10)
	for start, last := 0, name == "."; !last; {
		var next int
		next, last = dns.NextLabel(name, start)
		labels, start = append(labels, name[start:next-1]), next
	}
	if own := len(labels) - len(l.labels); own >= 0 && slices.Equal(labels[own:], l.labels) {
		slices.Reverse(labels[:own])
		l.inCluster(labels[:own])
		return l.origin
	}
	return l.inReverse(labels)
}

// inCluster takes the labels below the cluster's domain, the highest first.
func (l *lookup) inCluster(path []string) {
	switch {
	case len(path) == 0:
		l.apex()
	case path[0] == "svc":
		l.inServices(path[1:])
	case path[0] == "pod":
		l.inPods(path[1:])
	case slices.Equal(path, []string{"dns-version"}):
		l.add(&dns.TXT{Hdr: l.header(l.name, dns.TypeTXT), Txt: []string{schemaVersion}})
	case slices.Equal(path, []string{"dns"}):
		l.exists = true
	case slices.Equal(path, []string{"dns", "ns"}):
		l.addAddresses(l.Settings.Addresses...)
	}
}

func (l *lookup) apex() {
	l.add(l.soa(l.name))
	l.add(&dns.NS{Hdr: l.header(l.name, dns.TypeNS), Ns: l.serverName()})
	if l.wants(dns.TypeNS) {
		l.addExtra(l.serverName(), l.Settings.Addresses...)
	}
}

// inPods answers 10-0-0-1.namespace.pod. No source says which pods exist, so
// every address of the pod ranges does, in every namespace.
func (l *lookup) inPods(path []string) {
	if len(path) < 2 {
		l.exists = true
	} else if addr := undash(path[1]); len(path) == 2 && services.InRanges(l.PodRanges, addr) {
		l.addAddresses(addr)
	}
}

func (l *lookup) wants(rrtype uint16) bool { return l.qtype == rrtype || l.qtype == dns.TypeANY }

// add notes that the name has a record, and answers with it if it was asked for.
func (l *lookup) add(record dns.RR) {
	l.exists = true
	if l.wants(record.Header().Rrtype) {
		l.answer = append(l.answer, record)
	}
}

func (l *lookup) addAddresses(addrs ...netip.Addr) {
	for _, addr := range addrs {
		l.add(l.address(l.name, addr))
	}
}

func (l *lookup) addExtra(name string, addrs ...netip.Addr) {
	for _, addr := range addrs {
		l.extra = append(l.extra, l.address(name, addr))
	}
}

func (z *zone) header(name string, rrtype uint16) dns.RR_Header {
	return dns.RR_Header{Name: name, Rrtype: rrtype, Class: dns.ClassINET, Ttl: z.ttl}
}

func (z *zone) address(name string, addr netip.Addr) dns.RR {
	if addr.Is4() {
		return &dns.A{Hdr: z.header(name, dns.TypeA), A: addr.AsSlice()}
	}
	return &dns.AAAA{Hdr: z.header(name, dns.TypeAAAA), AAAA: addr.AsSlice()}
}

func (z *zone) serverName() string { return "ns.dns." + z.origin }

// soa tells resolvers how long to keep a negative answer. Nobody can transfer
// the zone, so its other numbers mean nothing.
func (z *zone) soa(apex string) dns.RR {
	return &dns.SOA{
		Hdr: z.header(apex, dns.TypeSOA), Ns: z.serverName(), Mbox: "hostmaster." + z.origin,
		Serial: 1, Refresh: 7200, Retry: 1800, Expire: 86400, Minttl: z.ttl,
	}
}
