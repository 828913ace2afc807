package dns

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/miekg/dns"
	"k8s.io/utils/lru"

	"stillproxy/internal/testing/lab/labtest"
)

const (
	anAddress = "example.org. 20 A 192.0.2.1"
	anAlias   = "example.org. 7 CNAME www.example.org."
)

func anSOA(ttl, minimum int) string { return fmt.Sprintf("org. %d SOA a. b. 1 1 1 1 %d", ttl, minimum) }

// replyWith puts SOA records in the authority section, and others in the answer.
func replyWith(t *testing.T, rcode int, lines ...string) *dns.Msg {
	reply := new(dns.Msg).SetRcode(queryFor("example.org."), rcode)
	for _, line := range lines {
		record, err := dns.NewRR(line)
		labtest.Check(t, err)
		if record.Header().Rrtype == dns.TypeSOA {
			reply.Ns = append(reply.Ns, record)
		} else {
			reply.Answer = append(reply.Answer, record)
		}
	}
	return reply
}

func answers(made *dns.Msg) func(_, _ *dns.Msg) bool {
	return func(_, reply *dns.Msg) bool {
		reply.Rcode, reply.Answer, reply.Ns = made.Rcode, made.Copy().Answer, made.Copy().Ns
		return true
	}
}

func TestCacheKeepsToTTLs(t *testing.T) {
	for name, c := range map[string]struct {
		reply   *dns.Msg
		seconds uint32
	}{
		"address":              {replyWith(t, dns.RcodeSuccess, anAddress), 20},
		"shortest record":      {replyWith(t, dns.RcodeSuccess, anAlias, "www."+anAddress), 7},
		"long TTL":             {replyWith(t, dns.RcodeSuccess, "example.org. 86400 A 192.0.2.1"), maxCachedSeconds},
		"TTL of zero":          {replyWith(t, dns.RcodeSuccess, "example.org. 0 A 192.0.2.1"), 0},
		"negative TTL":         {replyWith(t, dns.RcodeSuccess, "example.org. 4294967295 A 192.0.2.1"), 0},
		"no name":              {replyWith(t, dns.RcodeNameError, anSOA(900, 5)), 5},
		"no data":              {replyWith(t, dns.RcodeSuccess, anSOA(4, 900)), 4},
		"alias to no data":     {replyWith(t, dns.RcodeSuccess, anAlias, anSOA(900, 3)), 3},
		"no name, without SOA": {replyWith(t, dns.RcodeNameError), 0},
		"alias, without SOA":   {replyWith(t, dns.RcodeSuccess, anAlias), 0},
		"failure":              {replyWith(t, dns.RcodeServerFailure, anSOA(9, 9)), 0},
		"large":                {replyWith(t, dns.RcodeSuccess, strings.Split(strings.Repeat(","+anAddress, 200), ",")[1:]...), 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				cache, r := answerCache{lru.New(maxCached)}, requestFor(c.reply, c.reply.Question[0])
				cache.put(r, nil, c.reply)
				var first []dns.RR
				for age := range c.seconds {
					reply := cache.get(r, nil)
					if reply == nil || reply.Rcode != c.reply.Rcode {
						t.Fatalf("after %d s: %v", age, reply)
					}
					if age == 0 {
						first = allRecords(reply)
					}
					for i, record := range allRecords(reply) {
						if record.Header().Ttl != first[i].Header().Ttl-age {
							t.Fatalf("after %d s, %v is %v", age, first[i], record)
						}
					}
					time.Sleep(time.Second)
				}
				if reply := cache.get(r, nil); reply != nil {
					t.Errorf("after %d s: %v", c.seconds, reply)
				}
			})
		})
	}
}

func TestCachedAnswerFitsEachClient(t *testing.T) {
	var lines []string
	for i := range 40 {
		lines = append(lines, fmt.Sprint("example.org. 900 A 192.0.2.", i))
	}
	u := newUpstream(t, answers(replyWith(t, dns.RcodeSuccess, lines...)))
	s := forwardTo(t, ample, ample, u)
	ask := func(query *dns.Msg, upstreamWanted bool) *dns.Msg {
		t.Helper()
		before := u.asked.Load()
		reply := send(t, "udp", loopback(s.Port()), query)
		if asked := u.asked.Load() > before; asked != upstreamWanted {
			t.Errorf("upstream was asked: %t, for %v", asked, query)
		}
		return reply
	}
	ask(queryFor("example.org."), true)
	first := map[string]bool{}
	for range 20 {
		reply := ask(queryFor("eXample.ORG.").SetEdns0(4096, false), false)
		if len(reply.Answer) != 40 || len(reply.Extra) != 1 || reply.Question[0].Name != "eXample.ORG." || reply.Answer[0].Header().Name != "eXample.ORG." {
			t.Fatalf("got %v", reply)
		}
		first[data(reply.Answer[:1])] = true
	}
	if len(first) == 1 {
		t.Errorf("only %v ever came first", first)
	}
	if reply := ask(queryFor("example.org."), false); !reply.Truncated || reply.IsEdns0() != nil {
		t.Errorf("without EDNS: %v", reply)
	}
	unchecked := queryFor("example.org.")
	unchecked.CheckingDisabled = true
	ask(unchecked, true)
	ask(queryFor("example.org.").SetEdns0(4096, true), true)
	ask(new(dns.Msg).SetQuestion("example.org.", dns.TypeAAAA), true)

	view := s.zone.Load().View
	view.Settings.Upstreams = []netip.AddrPort{newUpstream(t, status(dns.RcodeNameError)).address}
	s.Update(view)
	expect(t, s, "example.org.", "NXDOMAIN")
}
