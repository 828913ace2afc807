package resolve

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"stillproxy/services"
)

// LookupLimit is above the 10 s after which the resolver gives a silent server up.
const LookupLimit = 20 * time.Second

// outcome is how a question to DNS ended.
type outcome int

const (
	answered outcome = iota // with addresses, or with none in that family
	noSuchName
	failed // such as SERVFAIL or REFUSED
	timedOut
)

// reply is what DNS says of one full name in one family.
type reply struct {
	outcome   outcome
	addresses []netip.Addr
	ttl       time.Duration
	cause     string // of a failure
}

// Resolver looks host names up. It walks the search list itself, because Go's
// resolver, like glibc's, goes on to the next domain after a failure. That
// would give another machine's address.
type Resolver struct {
	hosts  func(ctx context.Context, host string) []netip.Addr
	search func(host string) []string
	ask    func(ctx context.Context, name string, family services.Family) reply
}

// System asks /etc/hosts, and then the servers of /etc/resolv.conf.
var System = Resolver{hostsFile, searchList, askServers}

// lookup keeps of the last answer what it learns nothing about. The reply has
// the worst outcome and the shortest TTL of the two families.
func (r Resolver) lookup(ctx context.Context, host string, last Answer) (Answer, reply) {
	ctx, cancel := context.WithTimeout(ctx, LookupLimit)
	defer cancel()
	if found := r.hosts(ctx, host); len(found) > 0 {
		return last.replacedBy(Answer{Addresses: found}), reply{}
	}
	for _, name := range r.search(host) {
		v4, v6 := r.askBoth(ctx, name, last)
		next := Answer{Name: name, Addresses: slices.Concat(v4.addresses, v6.addresses)}
		whole := reply{outcome: max(v4.outcome, v6.outcome), ttl: cmp.Or(min(v4.ttl, v6.ttl), v4.ttl, v6.ttl)}
		switch {
		case len(next.Addresses) > 0:
			for family, one := range [...]reply{v4, v6} {
				for _, addr := range last.Addresses {
					if one.outcome >= failed && services.Family(family).Has(addr) {
						next.Addresses, next.Error = append(next.Addresses, addr), one.cause
					}
				}
			}
			if whole.outcome == noSuchName {
				whole.outcome = answered // some servers say so of a missing family
			}
			return last.replacedBy(next), whole
		case v4.outcome == noSuchName && v6.outcome == noSuchName:
		case name != last.Name && (v4.outcome == noSuchName || whole.outcome < failed):
			// Some zones say "no address" of every name that they lack, and some servers fail every
			// question for IPv6. Only a name that has had addresses ends the search for that.
		default:
			last.Error = cmp.Or(v4.cause, v6.cause, name+" has no address")
			whole.outcome = max(whole.outcome, failed)
			return last, whole
		}
	}
	last.Error = "no such host"
	return last, reply{outcome: noSuchName}
}

// askBoth asks for both families at once. Some servers drop questions for IPv6, so
// where IPv4 has settled the matter, that reply is waited for only briefly.
func (r Resolver) askBoth(ctx context.Context, name string, last Answer) (v4, v6 reply) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	second := make(chan reply, 1)
	go func() { second <- r.ask(ctx, name, services.IPv6) }()
	v4 = r.ask(ctx, name, services.IPv4)
	onlyV4 := len(v4.addresses) > 0 && !slices.ContainsFunc(last.Addresses, services.IPv6.Has)
	if onlyV4 || v4.outcome == noSuchName && name != last.Name {
		defer time.AfterFunc(2*time.Second, cancel).Stop()
	}
	return v4, <-second
}

// replacedBy returns the usable part of next or, with none, the old addresses.
func (a Answer) replacedBy(next Answer) Answer {
	var usable []netip.Addr
	for _, addr := range next.Addresses {
		addr = addr.Unmap()
		if addr.IsGlobalUnicast() && addr.Zone() == "" {
			usable = append(usable, addr)
		} else {
			next.Error = max(next.Error, "other hosts cannot reach "+addr.String())
		}
	}
	if len(usable) == 0 {
		a.Error = next.Error
		return a
	}
	slices.SortFunc(usable, netip.Addr.Compare)
	next.Addresses = slices.Compact(usable)
	return next
}

func hostsFile(ctx context.Context, host string) []netip.Addr {
	noDNS := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.ErrUnsupported
	}}
	found, _ := noDNS.LookupNetIP(ctx, "ip", host)
	return found
}

// searchList returns the full names that a host name may stand for, in order.
func searchList(host string) []string {
	config, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil {
		config = &dns.ClientConfig{Ndots: 1}
	}
	if len(config.Search) == 0 {
		own, _ := os.Hostname()
		_, domain, _ := strings.Cut(own, ".")
		config.Search = []string{domain}
	}
	config.Search = slices.DeleteFunc(config.Search, func(domain string) bool { return domain == "" || domain == "." })
	return config.NameList(host)
}

// askServers leaves servers, retries and options to Go's resolver. That tells
// neither the TTL nor the response code, so they are read off its connections.
func askServers(ctx context.Context, name string, family services.Family) reply {
	var last dns.Msg
	var mu sync.Mutex // the resolver may still read after ctx has ended
	note := func(message []byte) {
		mu.Lock()
		defer mu.Unlock()
		_ = last.Unpack(message)
	}
	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, server string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, server)
		if udp, ok := conn.(*net.UDPConn); ok {
			return udpTap{udp, note}, nil
		}
		return &tcpTap{Conn: conn, note: note}, err
	}}
	found, err := resolver.LookupNetIP(ctx, [...]string{"ip4", "ip6"}[family], name)
	mu.Lock()
	defer mu.Unlock()

	r := reply{addresses: found}
	failure, _ := errors.AsType[*net.DNSError](err)
	switch {
	case err == nil && len(last.Answer) > 0:
		shortest := slices.MinFunc(last.Answer, func(a, b dns.RR) int { return cmp.Compare(a.Header().Ttl, b.Header().Ttl) })
		r.ttl = time.Duration(max(1, shortest.Header().Ttl)) * time.Second
	case failure == nil:
	case failure.IsTimeout:
		r.outcome, r.cause = timedOut, "timeout for "+name
	case !failure.IsNotFound:
		// Without the source port, which would make every failure news.
		cause := failure.Err[strings.LastIndex(failure.Err, ":")+1:]
		r.outcome, r.cause = failed, strings.TrimSpace(cause)+" for "+name
	case last.Rcode == dns.RcodeNameError:
		r.outcome = noSuchName
	}
	return r
}

// udpTap and tcpTap show each DNS message that is read to note.
type udpTap struct {
	*net.UDPConn
	note func([]byte)
}

func (t udpTap) Read(b []byte) (int, error) {
	n, err := t.UDPConn.Read(b)
	t.note(b[:n])
	return n, err
}

type tcpTap struct {
	net.Conn
	note func([]byte)
	read []byte
}

func (t *tcpTap) Read(b []byte) (int, error) {
	n, err := t.Conn.Read(b)
	t.read = append(t.read, b[:n]...)
	t.note(t.read[min(2, len(t.read)):]) // after the length
	return n, err
}
