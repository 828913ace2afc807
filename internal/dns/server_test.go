package dns

import (
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"pgregory.net/rapid"

	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

const (
	ample = 30 * time.Second
	web   = "web.shop.svc.cluster.local."
	many  = "many.default.svc.cluster.local."
)

// start serves a view on loopback, with a resolv.conf of its own that does not exist yet.
func start(t *testing.T, view View) *Server {
	t.Helper()
	s, err := listen("127.0.0.1", 0, filepath.Join(t.TempDir(), "resolv.conf"))
	labtest.Check(t, err)
	t.Cleanup(s.Close)
	s.Update(view)
	return s
}

func loopback(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), port)
}

func connect(t *testing.T, network string, server netip.AddrPort) *dns.Conn {
	t.Helper()
	conn, err := dns.DialTimeout(network, server.String(), ample)
	labtest.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	conn.UDPSize = dns.MaxMsgSize
	labtest.Check(t, conn.SetDeadline(time.Now().Add(ample)))
	return conn
}

func queryFor(name string) *dns.Msg { return new(dns.Msg).SetQuestion(name, dns.TypeA) }

func receive(t *testing.T, conn *dns.Conn) *dns.Msg {
	t.Helper()
	reply, err := conn.ReadMsg()
	labtest.Check(t, err)
	return reply
}

func send(t *testing.T, network string, server netip.AddrPort, query *dns.Msg) *dns.Msg {
	t.Helper()
	conn := connect(t, network, server)
	defer conn.Close()
	labtest.Check(t, conn.WriteMsg(query))
	reply := receive(t, conn)
	if reply.Id != query.Id {
		t.Errorf("the reply has ID %d, the query %d", reply.Id, query.Id)
	}
	return reply
}

func expect(t *testing.T, s *Server, name, want string) {
	t.Helper()
	for _, network := range []string{"udp", "tcp"} {
		if got := summary(send(t, network, loopback(s.Port()), queryFor(name))); got != want {
			t.Errorf("%s over %s: %s, want %s", name, network, got, want)
		}
	}
}

func TestUpdateTakesEffectAtOnce(t *testing.T) {
	s := start(t, viewOf(t, sample))
	expect(t, s, web, "172.21.0.1")
	expect(t, s, web, "172.21.0.1")
	s.Update(viewOf(t, strings.Replace(sample, "172.21.0.1", "172.21.0.7", 1)))
	expect(t, s, web, "172.21.0.7")
}

func TestHeadlessAnswersAreShuffled(t *testing.T) {
	s := start(t, viewOf(t, headless(3)))
	first := map[string]bool{}
	for range 100 {
		first[data(send(t, "udp", loopback(s.Port()), queryFor(many)).Answer[:1])] = true
	}
	if len(first) != 3 {
		t.Errorf("only %v ever came first", first)
	}
}

func TestRepliesFitTheClient(t *testing.T) {
	for _, c := range []struct {
		network         string
		endpoints       int
		size            uint16 // zero: no EDNS
		records         int
		truncatedWanted bool
	}{
		{"udp", 29, 0, 29, false},
		{"udp", 30, 0, 29, true},
		{"udp", 30, 100, 28, true},
		{"udp", 100, 1232, 73, true},
		{"udp", 100, 4096, 100, false},
		{"udp", 1000, 65535, 252, true},
		{"tcp", 1000, 0, 1000, false},
		{"tcp", 5000, 0, 4092, false},
	} {
		s, query := start(t, viewOf(t, headless(c.endpoints))), queryFor(many)
		if c.size != 0 {
			query.SetEdns0(c.size, false)
		}
		reply := send(t, c.network, loopback(s.Port()), query)
		if len(reply.Answer) != c.records || reply.Truncated != c.truncatedWanted || (reply.IsEdns0() != nil) != (c.size != 0) {
			t.Errorf("%+v: %d records, truncated %t, EDNS %v", c, len(reply.Answer), reply.Truncated, reply.IsEdns0())
		}
	}
}

func TestAdditionalRecordsGoBeforeAnswersDo(t *testing.T) {
	s := start(t, viewOf(t, headless(7)+"\nports = [80]"))
	reply := send(t, "udp", loopback(s.Port()), new(dns.Msg).SetQuestion(many, dns.TypeSRV))
	if len(reply.Answer) != 7 || len(reply.Extra) != 0 || reply.Truncated {
		t.Errorf("got %v", reply)
	}
}

func TestOddQueriesAreTurnedAway(t *testing.T) {
	s := start(t, viewOf(t, sample))
	for _, c := range []struct {
		want int
		edit func(*dns.Msg)
	}{
		{dns.RcodeNotImplemented, func(m *dns.Msg) { m.Opcode = dns.OpcodeUpdate }},
		{dns.RcodeFormatError, func(m *dns.Msg) { m.Question = nil }},
		{dns.RcodeFormatError, func(m *dns.Msg) { m.Question = slices.Repeat(m.Question, 2) }},
		{dns.RcodeBadVers, func(m *dns.Msg) { m.SetEdns0(1232, false).IsEdns0().SetVersion(1) }},
		{dns.RcodeRefused, func(m *dns.Msg) { m.Question[0].Qclass = dns.ClassCHAOS }},
		{dns.RcodeRefused, func(m *dns.Msg) { m.Question[0].Qtype = dns.TypeAXFR }},
	} {
		query := queryFor(web)
		c.edit(query)
		if reply := send(t, "udp", loopback(s.Port()), query); reply.Rcode != c.want {
			t.Errorf("%v\ngot status %d, want %d", query, reply.Rcode, c.want)
		}
	}
}

func TestReplyIsNeverAnswered(t *testing.T) {
	conn := connect(t, "udp", loopback(start(t, viewOf(t, sample)).Port()))
	_, err := conn.Write([]byte{1})
	labtest.Check(t, err, conn.WriteMsg(new(dns.Msg).SetReply(queryFor(many))), conn.WriteMsg(queryFor(web)))
	if got := summary(receive(t, conn)); got != "172.21.0.1" {
		t.Errorf("the first reply is %s", got)
	}
}

func TestDamagedQueryGetsAWellFormedReply(t *testing.T) {
	s := start(t, viewOf(t, sample))
	whole, err := queryFor("_sql._tcp.db.shop.svc.cluster.local.").SetEdns0(1232, true).Pack()
	labtest.Check(t, err)
	check := rapid.Custom(func(t *rapid.T) []byte {
		wire := slices.Clone(whole)
		for range rapid.IntRange(0, 3).Draw(t, "edits") {
			wire[rapid.IntRange(3, len(wire)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "byte")
		}
		return wire[:len(wire)-rapid.IntRange(0, len(wire)-headerSize).Draw(t, "cut")]
	})
	for seed := range 2000 {
		wire := check.Example(seed)
		reply, later := s.respond(s.zone.Load(), wire, loopback(0).Addr(), overUDP)
		if later != nil {
			reply = later()
		}
		if err := new(dns.Msg).Unpack(reply); err != nil {
			t.Fatalf("the reply to %x: %v", wire, err)
		}
	}
}

func TestOnlyHostAndPodsAreServed(t *testing.T) {
	view := viewOf(t, sample)
	view.HostAddresses = []netip.Addr{netip.MustParseAddr("10.0.0.1")}
	for client, want := range map[string]bool{"127.0.0.1": true, "::1": true, "10.0.0.1": true, "::ffff:172.20.3.3": true, "10.0.0.2": false} {
		if got := newZone(view, nil).serves(netip.MustParseAddr(client)); got != want {
			t.Errorf("%s is served: %t", client, got)
		}
	}
	if newZone(View{}, nil).serves(netip.IPv6Loopback()) {
		t.Error("a server that is turned off answers")
	}
}

func TestWildcardServerRepliesFromTheAddressAsked(t *testing.T) {
	labtest.NeedRoot(t)
	taken, err := listenUDP("udp6", nil, usualPort)
	labtest.Check(t, err)
	defer taken.Close()
	s, err := listen("", usualPort, filepath.Join(t.TempDir(), "resolv.conf"))
	labtest.Check(t, err)
	defer s.Close()
	s.Update(viewOf(t, sample))
	for _, ip := range []string{"127.0.0.1", "127.0.0.9", "::1"} {
		for _, network := range []string{"udp", "tcp"} {
			// A connected socket takes no reply from another address.
			server := netip.AddrPortFrom(netip.MustParseAddr(ip), s.Port())
			if got := summary(send(t, network, server, queryFor(web))) + " " + summary(send(t, network, server, queryFor("example.org."))); got != "172.21.0.1 SERVFAIL" {
				t.Errorf("%s over %s: %s", server, network, got)
			}
		}
	}
	// The first try has left nothing open.
	udp, err := listenUDP("udp4", nil, usualPort)
	labtest.Check(t, err)
	udp.Close()
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{Port: usualPort})
	labtest.Check(t, err)
	tcp.Close()
}
