package nftables

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// rule is a rule, or a part of one, spelt twice: as nft reads it, and as nft
// would compile that. A table that was saved and loaded again thus equals ours.
type rule struct {
	text string
	code []byte // the list of expressions, as the kernel takes it
}

func part(text string, code ...expr.Any) rule {
	encoded := make([]byte, 0, 256)
	for _, e := range code {
		encoded = encode(encoded, e)
	}
	return rule{text, slices.Clone(encoded)}
}

func join(parts ...rule) rule {
	words, code := make([]string, 0, 8), make([][]byte, 0, 8)
	for _, p := range parts {
		code = append(code, p.code)
		if p.text != "" {
			words = append(words, p.text)
		}
	}
	return rule{strings.Join(words, " "), slices.Concat(code...)}
}

// syntax spells what differs between the families.
type syntax struct{ family services.Family }

func (s syntax) ip() string { return [...]string{"ip", "ip6"}[s.family] }

func (s syntax) addressSize() uint32 { return [...]uint32{4, 16}[s.family] }

func be16(n uint16) []byte   { return binary.BigEndian.AppendUint16(nil, n) }
func be32(n uint32) []byte   { return binary.BigEndian.AppendUint32(nil, n) }
func native(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

var protocolNumbers = netfilter.Protocols

// value is a field with nft's words for it.
type value struct {
	text string
	netfilter.Field
}

func payload(text string, base expr.PayloadBase, offset, size uint32) value {
	return value{text, netfilter.Payload(base, offset, size)}
}

func meta(text string, key expr.MetaKey) value { return value{text, netfilter.Meta(key)} }

func ct(text string, key expr.CtKey, size uint32) value {
	load := func(r uint32) expr.Any { return &expr.Ct{Register: r, Key: key} }
	return value{text, netfilter.Field{Size: size, Load: load}}
}

var (
	protocol    = meta("meta l4proto", expr.MetaKeyL4PROTO)
	port        = payload("th dport", expr.PayloadBaseTransportHeader, 2, 2)
	dialledPort = ct("ct original proto-dst", expr.CtKeyPROTODST, 2)
	packetMark  = meta("meta mark", expr.MetaKeyMARK)
	ctMark      = ct("ct mark", expr.CtKeyMARK, 4)
)

func (s syntax) source() value {
	return payload(s.ip()+" saddr", expr.PayloadBaseNetworkHeader, [...]uint32{12, 8}[s.family], s.addressSize())
}

func (s syntax) destination() value {
	return payload(s.ip()+" daddr", expr.PayloadBaseNetworkHeader, [...]uint32{16, 24}[s.family], s.addressSize())
}

func (s syntax) dialled() value {
	return ct("ct original "+s.ip()+" daddr", [...]expr.CtKey{expr.CtKeyDSTIP, expr.CtKeyDSTIP6}[s.family], s.addressSize())
}

// key loads the values one after another.
func key(values ...value) rule {
	text, fields := "", make([]netfilter.Field, len(values))
	for i, v := range values {
		text, fields[i] = text+" . "+v.text, v.Field
	}
	return part(text[len(" . "):], netfilter.Load(fields...)...)
}

var compare, bitwise = netfilter.Compare, netfilter.Bitwise

func (v value) is(text any, data []byte) rule {
	return part(fmt.Sprint(v.text, " ", text), v.Load(1), compare(expr.CmpOpEq, data))
}

func (v value) hasBit(text string, bit uint32) rule {
	return part(v.text+" "+text, v.Load(1), bitwise(native(bit), native(0)), compare(expr.CmpOpNeq, native(0)))
}

func (v value) in(r netip.Prefix) rule { return v.against(r, " ", expr.CmpOpEq) }

// notIn needs a range of at least one bit.
func (v value) notIn(r netip.Prefix) rule { return v.against(r, " != ", expr.CmpOpNeq) }

func (v value) against(r netip.Prefix, sign string, op expr.CmpOp) rule {
	address, whole := r.Addr().AsSlice(), uint32(r.Bits()/8)
	switch load := v.Load(1); {
	case r.Bits() == 0:
		return rule{}
	case r.IsSingleIP():
		return part(v.text+sign+r.Addr().String(), load, compare(op, address))
	case r.Bits()%8 == 0:
		if header, loaded := load.(*expr.Payload); loaded {
			header.Len = whole
		}
		return part(v.text+sign+r.String(), load, compare(op, address[:whole]))
	default:
		mask := net.CIDRMask(r.Bits(), r.Addr().BitLen())
		return part(v.text+sign+r.String(), load, bitwise(mask, make([]byte, len(mask))), compare(op, address))
	}
}

var spoken = func() (rules []rule) {
	for p, number := range protocolNumbers {
		rules = append(rules, protocol.is(services.Protocol(p), []byte{number}))
	}
	return rules
}()

func speaks(p services.Protocol) rule { return spoken[p] }

func toPort(n uint16) rule { return port.is(n, be16(n)) }

// The first link of any network namespace is its loopback.
func leavesBy(text string, op expr.CmpOp) rule {
	return part(text, &expr.Meta{Register: 1, Key: expr.MetaKeyOIF}, compare(op, native(1)))
}

var (
	inLink  = meta("iifname", expr.MetaKeyIIFNAME)
	outLink = meta("oifname", expr.MetaKeyOIFNAME)
)

// linkName pads a name as the kernel does.
func linkName(name string) []byte {
	return append([]byte(name), make([]byte, unix.IFNAMSIZ-len(name))...)
}

func (v value) isLink(name string) rule { return v.is(`"`+name+`"`, linkName(name)) }

func (v value) isNotLink(name string) rule {
	return part(v.text+` != "`+name+`"`, v.Load(1), compare(expr.CmpOpNeq, linkName(name)))
}

func local(text string, source bool, op expr.CmpOp) rule {
	return part(text, &expr.Fib{Register: 1, ResultADDRTYPE: true, FlagSADDR: source, FlagDADDR: !source}, compare(op, native(unix.RTN_LOCAL)))
}

var (
	fromHost    = local("fib saddr type local", true, expr.CmpOpEq)
	notFromHost = local("fib saddr type != local", true, expr.CmpOpNeq)
	toHost      = local("fib daddr type local", false, expr.CmpOpEq)
	notToHost   = local("fib daddr type != local", false, expr.CmpOpNeq)

	toLoopback    = leavesBy(`oif "lo"`, expr.CmpOpEq)
	notToLoopback = leavesBy(`oif != "lo"`, expr.CmpOpNeq)

	translated = ct("ct status", expr.CtKeySTATUS, 4).hasBit("dnat", 1<<5)
	invalid    = ct("ct state", expr.CtKeySTATE, 4).hasBit("invalid", expr.CtStateBitINVALID)
	underWay   = ct("ct state", expr.CtKeySTATE, 4).hasBit("established,related", expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)

	icmpRedirect = icmp("icmpv6 type nd-redirect", unix.IPPROTO_ICMPV6, 137)

	redirectToHost = part("redirect", &expr.Redir{})

	count      = part("counter", &expr.Counter{})
	back       = part("return", &expr.Verdict{Kind: expr.VerdictReturn})
	drop       = part("drop", &expr.Verdict{Kind: expr.VerdictDrop})
	reset      = part("reject with tcp reset", &expr.Reject{Type: unix.NFT_REJECT_TCP_RST})
	masquerade = part("masquerade", &expr.Masq{}) // keeps the port where it can: see plan.Source
)

func icmp(text string, number, kind byte) rule {
	return part(text, protocol.Load(1), compare(expr.CmpOpEq, []byte{number}),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Len: 1}, compare(expr.CmpOpEq, []byte{kind}))
}

func (s syntax) ping() rule {
	return [...]rule{icmp("icmp type echo-request", unix.IPPROTO_ICMP, 8), icmp("icmpv6 type echo-request", unix.IPPROTO_ICMPV6, 128)}[s.family]
}

func (s syntax) unreachable() rule {
	return part("reject", &expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: [...]uint8{3, 4}[s.family]})
}

func jump(chain string) rule {
	return part("jump "+chain, &expr.Verdict{Kind: expr.VerdictJump, Chain: chain})
}

func goTo(chain string) rule {
	return part("goto "+chain, &expr.Verdict{Kind: expr.VerdictGoto, Chain: chain})
}

// assign keeps the bits of a mark that are in keep, and then sets those in set.
func assign(text string, mark value, keep, set uint32) rule {
	var store expr.Any = &expr.Meta{Register: 1, SourceRegister: true, Key: expr.MetaKeyMARK}
	if mark.text == ctMark.text {
		store = &expr.Ct{Register: 1, SourceRegister: true, Key: expr.CtKeyMARK}
	}
	return part(mark.text+" set "+mark.text+" "+text, mark.Load(1), bitwise(native(keep), native(set)), store)
}

func (v value) setBit(bit uint32) rule   { return assign(fmt.Sprintf("| %#x", bit), v, ^bit, bit) }
func (v value) clearBit(bit uint32) rule { return assign(fmt.Sprintf("& %#x", ^bit), v, ^bit, 0) }

func (v value) lacksBit(bit uint32) rule {
	return part(fmt.Sprintf("%s & %#x == 0", v.text, bit), v.Load(1), bitwise(native(bit), native(0)), compare(expr.CmpOpEq, native(0)))
}

// chance matches weight out of total packets.
func chance(weight, total int) rule {
	if weight == total {
		return rule{}
	}
	// In lowest terms, so that equal shares are equal rules.
	common := total
	for rest := weight; rest > 0; {
		common, rest = rest, common%rest
	}
	weight, total = weight/common, total/common
	scale := 1 + total>>31
	weight, total = weight/scale, total/scale
	return join(part(fmt.Sprint("numgen random mod ", total), &expr.Numgen{Register: 1, Modulus: uint32(total), Type: unix.NFT_NG_RANDOM}),
		below(weight))
}

func (r rule) inSet(name string) rule {
	return join(r, part("@"+name, &expr.Lookup{SourceRegister: 1, SetName: name}))
}

func (r rule) through(verdictMap string) rule {
	return join(r, part("vmap @"+verdictMap, &expr.Lookup{SourceRegister: 1, SetName: verdictMap, IsDestRegSet: true}))
}

// remember ends its rule without a match when the set is full, or the key is over its limit.
func remember(k rule, set string, timeout time.Duration, limits ...*expr.Limit) rule {
	text := fmt.Sprintf("timeout %ds", timeout/time.Second)
	update := &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE, Timeout: timeout}
	for _, l := range limits {
		text, update.Exprs = text+" "+limitText(l), []expr.Any{l}
	}
	return join(part("update @"+set+" {"), k, part(text+" }", update))
}

func limitText(l *expr.Limit) string {
	unit := map[expr.LimitTime]string{expr.LimitTimeSecond: "second", expr.LimitTimeHour: "hour"}[l.Unit]
	return fmt.Sprintf("limit rate %d/%s burst %d packets", l.Rate, unit, l.Burst)
}

func (s syntax) dnat() *expr.NAT {
	return &expr.NAT{Type: expr.NATTypeDestNAT, Family: [...]uint32{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}[s.family], RegAddrMin: 1}
}

// translateBy ends its rule without a match when the map lacks the key.
func (s syntax) translateBy(k rule, name string) rule {
	nat := s.dnat()
	nat.RegProtoMin = netfilter.Register(s.addressSize() / 4)
	return join(part("dnat "+s.ip()+" addr . port to"), k,
		part("map @"+name, &expr.Lookup{SourceRegister: 1, SetName: name, DestRegister: 1, IsDestRegSet: true}, nat))
}

func (s syntax) translate(target netip.AddrPort, keepPort bool) rule {
	address, nat := &expr.Immediate{Register: 1, Data: target.Addr().AsSlice()}, s.dnat()
	if keepPort {
		return part("dnat to "+target.Addr().String(), address, nat)
	}
	nat.RegProtoMin, nat.Specified = 2, true
	return part("dnat to "+target.String(), address, &expr.Immediate{Register: 2, Data: be16(target.Port())}, nat)
}

func redirect(to uint16) rule {
	return part(fmt.Sprint("redirect to :", to), &expr.Immediate{Register: 1, Data: be16(to)},
		&expr.Redir{RegisterProtoMin: 1, Flags: expr.NF_NAT_RANGE_PROTO_SPECIFIED})
}
