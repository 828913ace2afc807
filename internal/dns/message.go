package dns

import (
	"net/netip"
	"strings"

	"github.com/miekg/dns"
)

type transport uint8

const (
	overUDP transport = iota
	overTCP
)

const (
	headerSize = 12
	// safeSize fits in one packet on any path. Clients may ask for more.
	safeSize   = 1232
	maxUDPSize = 4096
)

func isQuery(wire []byte) bool {
	const responseBit = 0x80
	return len(wire) >= headerSize && wire[2]&responseBit == 0
}

// respond never blocks. It returns a packed reply or, where upstream has to be asked, a function
// that waits for one and must be called once. wire must have passed isQuery.
func (s *Server) respond(z *zone, wire []byte, client netip.Addr, via transport) (now []byte, later func() []byte) {
	query, reply := new(dns.Msg), new(dns.Msg)
	err := query.Unpack(wire)
	reply.SetReply(query)
	reply.RecursionAvailable = true
	reply.Rcode = objection(query, err)
	if reply.Rcode != dns.RcodeSuccess {
		return pack(query, reply, via), nil
	}
	rest := query.Question[0]
	rest.Name = z.answer(reply, rest.Name, rest.Qtype)
	if rest.Name == "" {
		return pack(query, reply, via), nil
	}
	finish := func(upstream *dns.Msg) []byte {
		merge(reply, rest.Name, upstream)
		return pack(query, reply, via)
	}
	f, request := s.upstreams, requestFor(query, rest)
	f.needed.Store(true)
	if f.cameBack(rest) {
		return finish(nil), nil
	}
	if known := f.cache.get(request, f.servers(z)); known != nil {
		return finish(known), nil
	}
	ctx, slot := f.waiting.enter(s.ctx, client)
	if slot == nil {
		return finish(nil), nil
	}
	return nil, func() []byte {
		defer f.waiting.leave(slot)
		return finish(f.ask(ctx, z, request))
	}
}

// referToTCP returns an empty reply that is marked as truncated.
func referToTCP(wire []byte) []byte {
	query := new(dns.Msg)
	_ = query.Unpack(wire) // what is wrong with it can be said over TCP
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable, reply.Truncated = true, true
	return pack(query, reply, overUDP)
}

// objection returns the status with which a query is turned away, if it is.
func objection(query *dns.Msg, unpackErr error) int {
	switch {
	case query.Opcode != dns.OpcodeQuery:
		return dns.RcodeNotImplemented
	case unpackErr != nil || len(query.Question) != 1:
		return dns.RcodeFormatError
	}
	if opt := query.IsEdns0(); opt != nil && opt.Version() != 0 {
		return dns.RcodeBadVers
	}
	if q := query.Question[0]; q.Qclass != dns.ClassINET || q.Qtype == dns.TypeAXFR || q.Qtype == dns.TypeIXFR {
		return dns.RcodeRefused
	}
	return dns.RcodeSuccess
}

// merge adds upstream's answer for a name, nil if there was none, to a reply
// that is empty or holds the CNAMEs that led there. An alias is worth telling
// even when its target cannot be looked up.
func merge(reply *dns.Msg, name string, upstream *dns.Msg) {
	aliased := len(reply.Answer) > 0
	switch {
	case aliased && !isFinal(upstream):
	case upstream == nil:
		reply.Rcode = dns.RcodeServerFailure
	default:
		reply.Rcode = upstream.Rcode
		reply.AuthenticatedData = upstream.AuthenticatedData && !aliased
		for _, record := range upstream.Answer {
			if header := record.Header(); strings.EqualFold(header.Name, name) {
				header.Name = name // in this client's letter case
			}
		}
		reply.Answer = append(reply.Answer, upstream.Answer...)
		reply.Ns, reply.Extra = upstream.Ns, upstream.Extra
	}
}

// pack fits a reply to what the client can take.
func pack(query, reply *dns.Msg, via transport) []byte {
	size := dns.MinMsgSize
	var edns []dns.RR
	if opt := query.IsEdns0(); opt != nil {
		size = min(max(size, int(opt.UDPSize())), maxUDPSize)
		reply.SetEdns0(safeSize, opt.Do())
		edns = reply.Extra[len(reply.Extra)-1:]
	}
	if via == overTCP {
		size = dns.MaxMsgSize
	}
	reply.Compress = reply.Len() > dns.MinMsgSize // it costs more than the rest of a short reply
	packed, err := reply.Pack()
	if err == nil && len(packed) > size {
		// Additional records are a courtesy, and no reason to retry over TCP.
		reply.Extra = edns
		reply.Truncate(size)
		reply.Truncated = reply.Truncated && via == overUDP
		packed, err = reply.Pack()
	}
	if err != nil {
		failure := dns.Msg{MsgHdr: dns.MsgHdr{Id: query.Id, Response: true, Rcode: dns.RcodeServerFailure}}
		packed, _ = failure.Pack() // a bare header always packs
		reply = &failure
	}
	countResponse(reply.Rcode)
	return packed
}
