package standalone

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// nameServer answers on a host's loopback, and that host's stillproxy asks only it.
type nameServer struct {
	mu      sync.Mutex
	records map[string]string // addresses with spaces between them, or "SERVFAIL", "REFUSED", "NODATA" or "SILENT"
	asked   int
}

func newNameServer(t *testing.T, h *lab.Host, records map[string]string) *nameServer {
	t.Helper()
	labtest.NeedTools(t, "unshare", "mount")
	n := &nameServer{records: records}
	conn, err := h.ListenPacket("udp", "127.0.0.1:53")
	labtest.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	go func() { _ = dns.ActivateAndServe(nil, conn, n) }()
	listener, err := h.Listen("tcp", "127.0.0.1:53")
	labtest.Check(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() { _ = dns.ActivateAndServe(listener, nil, n) }()
	labtest.Check(t, os.WriteFile(h.Path("resolv.conf"), []byte("nameserver 127.0.0.1\nsearch .\n"), 0o644))
	const script = "#!/bin/sh\nexec unshare --mount sh -ec 'mount --bind \"$0\" /etc/resolv.conf; exec \"$@\"' %q %q \"$@\"\n"
	labtest.Check(t, lab.WriteProgram(h.Path("stillproxy"), fmt.Appendf(nil, script, h.Path("resolv.conf"), labtest.Binary(t))))
	h.UseBinary(h.Path("stillproxy"))
	return n
}

func (n *nameServer) set(name, addresses string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.records[name] = addresses
}

func (n *nameServer) questions() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.asked
}

func (n *nameServer) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.asked++
	q, reply := query.Question[0], new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	header := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET, Ttl: 1}
	switch record := n.records[strings.TrimSuffix(q.Name, ".")]; record {
	case "":
		reply.Rcode = dns.RcodeNameError
	case "SERVFAIL", "REFUSED":
		reply.Rcode = dns.StringToRcode[record]
	case "NODATA":
	case "SILENT":
		return
	default:
		for text := range strings.FieldsSeq(record) {
			if addr := netip.MustParseAddr(text); addr.Is4() && q.Qtype == dns.TypeA {
				reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
			} else if addr.Is6() && q.Qtype == dns.TypeAAAA {
				reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()})
			}
		}
	}
	if w.LocalAddr().Network() == "udp" {
		reply.Truncate(dns.MinMsgSize)
	}
	_ = w.WriteMsg(reply)
}

// outcome checks a command's exit status, and that it prints each text. It must not print one that begins with "!".
func outcome(h *lab.Host, command string, code int, texts ...string) error {
	r := h.Stillproxy(strings.Fields(command)...)
	output, ok := r.Stdout+r.Stderr, r.Code == code
	for _, text := range texts {
		text, absent := strings.CutPrefix(text, "!")
		ok = ok && strings.Contains(output, text) != absent
	}
	if !ok {
		return fmt.Errorf("%s: %s exits %d, want %d and %q:\n%s", h.Name, command, r.Code, code, texts, output)
	}
	return nil
}

func expect(t *testing.T, h *lab.Host, command string, code int, texts ...string) {
	t.Helper()
	if err := outcome(h, command, code, texts...); err != nil {
		t.Error(err)
	}
}

func await(t *testing.T, h *lab.Host, command string, code int, texts ...string) {
	t.Helper()
	labtest.Eventually(t, func() error { return outcome(h, command, code, texts...) })
}

func reload(t *testing.T, h *lab.Host, settings string) {
	t.Helper()
	labtest.Check(t, h.WriteSettings(settings))
	labtest.Stillproxy(t, h, "reload")
}

func revision(t *testing.T, h *lab.Host) string {
	t.Helper()
	status, err := h.Status()
	labtest.Check(t, err)
	return status.Revision
}

// lookUp asks built-in DNS for a service's IPv4 addresses.
func lookUp(t *testing.T, h *lab.Host, service string) string {
	t.Helper()
	conn, err := h.Dial("udp", "172.21.0.10:53")
	labtest.Check(t, err)
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: lab.Patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(service+".default.svc.cluster.local.", dns.TypeA), &dns.Conn{Conn: conn})
	labtest.Check(t, err)
	var addresses []string
	for _, record := range reply.Answer {
		addresses = append(addresses, dns.Field(record, 1))
	}
	return strings.Join(addresses, " ")
}
