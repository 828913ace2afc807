package trace

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// The rules that choose packets. For each family:
//
//	pick    at the entries: a connection to a target, its later packets, its replies, ICMP errors about it
//	start   the rate limit on new connections
//	follow  remembers the connection in "seen", and the packet in "packets"
//	expect  at the exits: a packet in "packets" adds its reply's addresses to "expected"
//
// So a reply is known before the raw table can drop it, and whatever translated
// its request. Asking conntrack would be too late for that, and would switch
// conntrack on for a host that runs without it. No rule accepts, drops or marks.
const (
	// Both sets hold protocols, and time out, so that a table that is left behind traces nothing.
	setOpen    = "open"    // new connections are traced
	setRunning = "running" // anything is

	chainStart = "start-"

	// Per second, for each family.
	connectionRate, connectionBurst = 20, 100
	laterPacketRate                 = 100
)

// layout says where a family's header has what.
type layout struct {
	nfproto, icmp               byte
	addressType                 nftables.SetDatatype
	size, id, protocol, address uint32 // address is the source, which the destination follows
}

var layouts = [...]layout{
	services.IPv4: {unix.NFPROTO_IPV4, unix.IPPROTO_ICMP, nftables.TypeIPAddr, 20, 4, 9, 12},
	services.IPv6: {unix.NFPROTO_IPV6, unix.IPPROTO_ICMPV6, nftables.TypeIP6Addr, 40, 2, 6, 8}, // its ID is the flow label
}

// code is part of a rule.
type code = []expr.Any

type field = netfilter.Field

var l4proto = netfilter.Meta(expr.MetaKeyL4PROTO)

func network(offset, size uint32) field {
	return netfilter.Payload(expr.PayloadBaseNetworkHeader, offset, size)
}

func transport(offset, size uint32) field {
	return netfilter.Payload(expr.PayloadBaseTransportHeader, offset, size)
}

func compare(f field, op expr.CmpOp, value ...byte) code {
	return code{f.Load(1), netfilter.Compare(op, value)}
}

func is(f field, value ...byte) code { return compare(f, expr.CmpOpEq, value...) }

const flagSYN, flagRST, flagPSH = 2, 4, 8

func tcpFlags(mask, value byte) code {
	return append(is(l4proto, unix.IPPROTO_TCP),
		transport(13, 1).Load(1), netfilter.Bitwise([]byte{mask}, []byte{0}), netfilter.Compare(expr.CmpOpEq, []byte{value}))
}

func in(set *nftables.Set, key ...field) code {
	return append(netfilter.Load(key...), &expr.Lookup{SourceRegister: 1, SetName: set.Name, SetID: set.ID})
}

func add(set *nftables.Set, key ...field) code {
	return append(netfilter.Load(key...), &expr.Dynset{SrcRegKey: 1, SetName: set.Name, SetID: set.ID, Operation: unix.NFT_DYNSET_OP_UPDATE})
}

func traceAtMost(rate uint64, burst uint32) code {
	return code{
		&expr.Limit{Type: expr.LimitTypePkts, Rate: rate, Burst: burst, Unit: expr.LimitTimeSecond},
		&expr.Immediate{Register: 1, Data: []byte{1}},
		&expr.Meta{Key: expr.MetaKeyNFTRACE, Register: 1, SourceRegister: true},
	}
}

func goTo(chain *nftables.Chain) code {
	return code{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain.Name}}
}

var leave = code{&expr.Verdict{Kind: expr.VerdictReturn}}

// batch collects the table's content.
type batch struct {
	nftables.Conn
	err error
}

func (b *batch) set(name string, timeout time.Duration, keys [][]byte, types ...nftables.SetDatatype) *nftables.Set {
	set := &nftables.Set{Table: ourTable, Name: name, KeyType: types[0], HasTimeout: timeout > 0, Timeout: timeout}
	if len(types) > 1 {
		set.KeyType, set.Size = nftables.MustConcatSetType(types...), 1<<16-1
	}
	b.err = errors.Join(b.err, b.AddSet(set, nil))
	for some := range slices.Chunk(keys, 500) {
		elements := make([]nftables.SetElement, len(some))
		for i, key := range some {
			elements[i].Key = key
		}
		b.err = errors.Join(b.err, b.SetAddElements(set, elements))
	}
	return set
}

func (b *batch) chain(name string) *nftables.Chain {
	return b.AddChain(&nftables.Chain{Table: ourTable, Name: name})
}

func (b *batch) rule(chain *nftables.Chain, parts ...code) {
	b.AddRule(&nftables.Rule{Table: ourTable, Chain: chain, Exprs: slices.Concat(parts...)})
}

// fill starts the trace, in one transaction.
func (t *table) fill(filter Filter, limit time.Duration) error {
	b := &batch{}
	protocols := [][]byte{{unix.IPPROTO_TCP}, {unix.IPPROTO_UDP}, {unix.IPPROTO_SCTP}, {unix.IPPROTO_ICMP}, {unix.IPPROTO_ICMPV6}}
	// The clock starts before Watch knows that it has, hence the margin.
	open := b.set(setOpen, limit+quiet, protocols[:3], nftables.TypeInetProto)
	running := b.set(setRunning, limit+quiet+replyWait, protocols, nftables.TypeInetProto)
	chains := map[string]*nftables.Chain{}
	for name, c := range checkpoints {
		chains[name] = b.AddChain(&nftables.Chain{Table: ourTable, Name: name, Type: nftables.ChainTypeFilter, Hooknum: &c.hook, Priority: &c.priority})
	}
	for _, family := range services.Families() {
		targets := slices.DeleteFunc(slices.Clone(filter.Targets), func(t Target) bool {
			return !family.Has(t.Address) || filter.From.IsValid() && !family.Has(filter.From)
		})
		if len(targets) == 0 {
			continue
		}
		pick, start, expect := b.familyChains(family, running.Timeout)
		b.pickTargets(pick, start, open, targets, filter.From)
		t.started = append(t.started, start)
		for name, c := range checkpoints {
			active := slices.Concat(is(netfilter.Meta(expr.MetaKeyNFPROTO), layouts[family].nfproto), in(running, l4proto))
			if c.isEntry() {
				b.rule(chains[name], active, code{&expr.Verdict{Kind: expr.VerdictJump, Chain: pick.Name}})
			} else if c.isExit() {
				b.rule(chains[name], active, code{&expr.Verdict{Kind: expr.VerdictJump, Chain: expect.Name}})
			}
		}
	}
	return errors.Join(b.err, t.socket.Commit(&b.Conn))
}

func (b *batch) familyChains(family services.Family, lifetime time.Duration) (pick, start, expect *nftables.Chain) {
	l, suffix := layouts[family], strings.ToLower(family.String())
	width, port, protocol := l.addressType.Bytes, nftables.TypeInetService, nftables.TypeInetProto
	seen := b.set("seen-"+suffix, lifetime, nil, l.addressType, port, l.addressType, port, protocol)
	expected := b.set("expected-"+suffix, lifetime, nil, l.addressType, port, l.addressType, port, protocol)
	// A bridged packet may wait three seconds for ARP on its way.
	packets := b.set("packets-"+suffix, 4*time.Second, nil, port, port, protocol)
	pick, start, expect = b.chain("pick-"+suffix), b.chain(chainStart+suffix), b.chain("expect-"+suffix)
	follow := b.chain("follow-" + suffix)

	source, destination := network(l.address, width), network(l.address+width, width)
	forward := []field{source, transport(0, 2), destination, transport(2, 2), l4proto}
	backward := []field{destination, transport(2, 2), source, transport(0, 2), l4proto}
	const icmp = 8 // an ICMP error quotes the packet after this many bytes
	quoted := []field{
		transport(icmp+l.address+width, width), transport(icmp+l.size+2, 2),
		transport(icmp+l.address, width), transport(icmp+l.size, 2), transport(icmp+l.protocol, 1),
	}
	b.rule(pick, is(l4proto, l.icmp), in(expected, quoted...), traceAtMost(2*connectionRate, 2*connectionBurst), leave)
	b.rule(pick, in(seen, forward...), traceAtMost(laterPacketRate, laterPacketRate), goTo(follow))
	b.rule(pick, in(seen, forward...), leave)
	b.rule(pick, in(expected, forward...), traceAtMost(2*connectionRate, 2*connectionBurst), goTo(follow))
	// Of an open TCP connection, only data calls for a reply. It has a limit of its own, so as not to crowd out new ones.
	b.rule(start, tcpFlags(flagSYN|flagPSH, flagPSH), traceAtMost(connectionRate/4, connectionBurst/4), goTo(follow))
	b.rule(start, tcpFlags(flagSYN, 0), leave)
	b.rule(start, traceAtMost(connectionRate, connectionBurst), goTo(follow))
	b.rule(start, code{&expr.Counter{}})

	// No rule can ask whether a packet is traced, so it is known by bytes that NAT
	// leaves alone: its ID, and part of its sequence number, data or first chunk.
	// The last pair of rules is for a datagram too short for that.
	b.rule(follow, add(seen, forward...))
	for _, p := range []struct {
		protocol byte
		offset   uint32
	}{{unix.IPPROTO_TCP, 6}, {unix.IPPROTO_UDP, 8}, {unix.IPPROTO_SCTP, 18}, {unix.IPPROTO_UDP, 4}} {
		key := []field{network(l.id, 2), transport(p.offset, 2), l4proto}
		b.rule(follow, is(l4proto, p.protocol), add(packets, key...), leave)
		b.rule(expect, is(l4proto, p.protocol), in(packets, key...), add(expected, backward...), leave)
	}
	return pick, start, expect
}

// pickTargets adds a rule for each range of ports, with its addresses in a set.
func (b *batch) pickTargets(pick, start *nftables.Chain, open *nftables.Set, targets []Target, from netip.Addr) {
	l := layouts[services.FamilyOf(targets[0].Address)]
	width := l.addressType.Bytes
	if from.IsValid() {
		b.rule(pick, compare(network(l.address, width), expr.CmpOpNeq, from.AsSlice()...), leave)
	}
	addresses := map[Target][][]byte{}
	for _, t := range targets {
		key := t.Address.AsSlice()
		t.Address = netip.Addr{}
		addresses[t] = append(addresses[t], key)
	}
	n := 0
	for t, keys := range addresses {
		n++
		match := slices.Concat(is(l4proto, netfilter.Protocols[t.Protocol]),
			compare(transport(2, 2), expr.CmpOpGte, binary.BigEndian.AppendUint16(nil, t.First)...),
			compare(transport(2, 2), expr.CmpOpLte, binary.BigEndian.AppendUint16(nil, t.Last)...),
			in(b.set(fmt.Sprint(pick.Name, "-", n), 0, keys, l.addressType), network(l.address+width, width)))
		if t.Arriving {
			for _, index := range []uint32{0, loopback} {
				match = append(match, compare(netfilter.Meta(expr.MetaKeyIIF), expr.CmpOpNeq, binary.NativeEndian.AppendUint32(nil, index)...)...)
			}
		}
		b.rule(pick, match, in(open, l4proto), goTo(start))
	}
}
