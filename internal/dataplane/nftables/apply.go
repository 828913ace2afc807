package nftables

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// Packet is what our rules can see of a packet and its connection.
type Packet struct {
	From           netip.Addr
	To, Dialled    netip.AddrPort
	Protocol       services.Protocol
	Mark, ConnMark uint32
	OutIndex       int
	In, Out        string // the links' names

	FromHost, ToHost, Translated, Invalid, Reply, Untracked bool
}

// Effect is what a rule does to a packet.
type Effect struct {
	// Verb is nft's, such as "goto" or "masq", or "reset", or "refuse" for ICMP port unreachable.
	Verb, Chain string
	Target      netip.AddrPort // of "nat" and "redir". A zero part stays as it is.
	// Comment names the service, on the element that leads to it.
	Comment        string
	Mark, ConnMark uint32
	Chance         float64
	Affinity       bool // the client is remembered
	Unsure         bool // it has a condition that cannot be judged
}

// LiveRule is a rule of the kernel's. Its Effect is the part that is the same for any packet.
type LiveRule struct {
	Text string
	Effect
	steps []func(*run) (goesOn bool)
}

// run takes one packet through one rule, with registers as the kernel has them.
type run struct {
	*Packet
	Effect
	registers [128]byte
	end       uint32 // of what was loaded
	blind     bool   // some of that is unknown
}

// Apply reports whether a packet matches, and with what effect.
func (r *LiveRule) Apply(p *Packet) (Effect, bool) {
	x := &run{Packet: p, Effect: r.Effect}
	x.Effect.Mark, x.Effect.ConnMark = p.Mark, p.ConnMark
	for _, step := range r.steps {
		if !step(x) {
			return Effect{}, false
		}
	}
	return x.Effect, true
}

// offset undoes register, in bytes.
func offset(register uint32) uint32 {
	if register >= unix.NFT_REG32_00 {
		return 4 * (register - unix.NFT_REG32_00)
	}
	return 16 * (max(register, 1) - 1)
}

func (x *run) at(register uint32) []byte { return x.registers[offset(register):] }

// store takes nil for a value that is unknown.
func (x *run) store(register uint32, data []byte) bool {
	at := offset(register)
	clear(x.registers[at:][:(len(data)+3)&^3])
	x.end, x.blind = at+uint32(copy(x.registers[at:], data)), data == nil || x.blind && at > 0
	if at > 0 {
		x.end = (x.end + 3) &^ 3
	}
	return true
}

// holds lets a condition on an unknown value pass.
func (x *run) holds(known bool) bool {
	x.Unsure = x.Unsure || x.blind
	return known || x.blind
}

// compile leaves the words, the chance and the names of header fields to the decoder.
func (l *Live) compile(raw []byte) *LiveRule {
	r, d := &LiveRule{Effect: Effect{Chance: 1}}, &decoder{syntax: syntax{l.family}}
	for _, e := range netfilter.All(netfilter.Get(raw, unix.NFTA_RULE_EXPRESSIONS)) {
		d.read(e)
		if step := l.stepOf(r, d, netfilter.Text(e, unix.NFTA_EXPR_NAME), netfilter.Get(e, unix.NFTA_EXPR_DATA)); step != nil {
			r.steps = append(r.steps, step)
		}
	}
	r.Text = fmt.Sprintf("%s (handle %d)", strings.Join(d.words, " "), binary.BigEndian.Uint64(netfilter.Get(raw, unix.NFTA_RULE_HANDLE)))
	return r
}

// stepOf returns nil for an expression that does the same to any packet.
func (l *Live) stepOf(r *LiveRule, d *decoder, name string, data []byte) func(*run) bool {
	number := func(kind uint16) uint32 { return netfilter.Uint32(data, kind) }
	value := func(kind uint16) []byte { return netfilter.Get(data, kind, unix.NFTA_DATA_VALUE) }
	switch name {
	case "counter", "log", "byteorder", "dynset": // A client for whom a set has no room goes the same way.
	case "payload", "meta", "ct", "fib", "numgen":
		return d.loadStep(name, number)
	case "bitwise":
		at, mask, xor := number(unix.NFTA_BITWISE_SREG), d.mask, value(unix.NFTA_BITWISE_XOR)
		return func(x *run) bool {
			for i := range min(len(mask), len(xor)) {
				x.at(at)[i] = x.at(at)[i]&mask[i] ^ xor[i]
			}
			x.blind = x.blind || xor == nil
			return true
		}
	case "cmp":
		at, op, with := number(unix.NFTA_CMP_SREG), number(unix.NFTA_CMP_OP), value(unix.NFTA_CMP_DATA)
		if strings.HasPrefix(d.loaded, "numgen ") && op == unix.NFT_CMP_LT {
			r.Chance *= min(1, d.chance)
			return nil
		}
		return func(x *run) bool {
			c := bytes.Compare(x.at(at)[:len(with)], with)
			return x.holds([...]bool{c == 0, c != 0, c < 0, c <= 0, c > 0, c >= 0}[op%6])
		}
	case "lookup":
		return l.lookupStep(data)
	case "immediate":
		if at, constant := number(unix.NFTA_IMMEDIATE_DREG), value(unix.NFTA_IMMEDIATE_DATA); constant != nil {
			return func(x *run) bool { return x.store(at, constant) }
		}
		r.Verb, r.Chain = verdictIn(netfilter.Get(data, unix.NFTA_IMMEDIATE_DATA))
	case "nat", "redir":
		address, port := number(unix.NFTA_NAT_REG_ADDR_MIN), number(unix.NFTA_NAT_REG_PROTO_MIN)
		if r.Verb = name; name == "redir" {
			address, port = 0, number(unix.NFTA_REDIR_REG_PROTO_MIN)
		} else if number(unix.NFTA_NAT_TYPE) != unix.NFT_NAT_DNAT || number(unix.NFTA_NAT_REG_ADDR_MAX) != address || number(unix.NFTA_NAT_REG_PROTO_MAX) != port {
			r.Verb = "other nat"
		}
		return func(x *run) bool {
			if address != 0 {
				addr, _ := netip.AddrFromSlice(x.at(address)[:d.addressSize()])
				x.Target = netip.AddrPortFrom(addr, 0)
			}
			if port != 0 {
				x.Target = netip.AddrPortFrom(x.Target.Addr(), binary.BigEndian.Uint16(x.at(port)))
			}
			if x.blind {
				x.Verb = "other nat"
			}
			return true
		}
	case "reject":
		if r.Verb = name; number(unix.NFTA_REJECT_TYPE) == unix.NFT_REJECT_TCP_RST {
			r.Verb = "reset"
		} else if bytes.Equal(netfilter.Get(data, unix.NFTA_REJECT_ICMP_CODE), []byte{[...]byte{3, 4}[l.family]}) {
			r.Verb = "refuse"
		}
	case "masq", "queue", "notrack", "tproxy", "target":
		r.Verb = name
	default:
		return func(x *run) bool { x.blind = true; return x.holds(false) }
	}
	return nil
}

func (l *Live) lookupStep(data []byte) func(*run) bool {
	set, into := netfilter.Text(data, unix.NFTA_LOOKUP_SET), netfilter.Get(data, unix.NFTA_LOOKUP_DREG)
	inverted := netfilter.Uint32(data, unix.NFTA_LOOKUP_FLAGS)&unix.NFT_LOOKUP_F_INV != 0
	return func(x *run) bool {
		found := l.find(set, x.registers[:x.end])
		if x.blind = x.blind || found.err != nil; x.blind && into != nil {
			x.Verb = "map"
		}
		if x.blind || found.element == nil || inverted {
			return x.holds(found.element == nil && inverted)
		}
		x.Comment, x.Affinity = cmp.Or(found.comment, x.Comment), strings.HasPrefix(set, "clients/")
		if mapped := netfilter.Get(found.element, unix.NFTA_SET_ELEM_DATA); into != nil && binary.BigEndian.Uint32(into) == unix.NFT_REG_VERDICT {
			x.Verb, x.Chain = verdictIn(mapped)
		} else if into != nil {
			x.store(binary.BigEndian.Uint32(into), netfilter.Get(mapped, unix.NFTA_DATA_VALUE))
		}
		return true
	}
}

// loadStep also sets a mark, which is the same expression with a source register.
func (d *decoder) loadStep(name string, number func(uint16) uint32) func(*run) bool {
	// These expressions number their destination register and their key alike.
	into, key := number(unix.NFTA_META_DREG), number(unix.NFTA_META_KEY)
	load := func(get func(*run) []byte) func(*run) bool {
		return func(x *run) bool { return x.store(into, get(x)) }
	}
	bit := func(set bool, n uint32) uint32 { return map[bool]uint32{true: n}[set] }
	header := func(get func(*run) []byte) func(*run) bool {
		size := int(number(unix.NFTA_PAYLOAD_LEN))
		return load(func(x *run) []byte {
			if field := get(x); size <= len(field) {
				return field[:size]
			}
			return nil
		})
	}
	switch original := name == "ct" && number(unix.NFTA_CT_DIRECTION) == 0; {
	case into == 0 && name == "meta" && key == unix.NFT_META_MARK:
		return func(x *run) bool { x.Effect.Mark = binary.NativeEndian.Uint32(x.registers[:]); return true }
	case into == 0 && name == "ct" && key == unix.NFT_CT_MARK:
		return func(x *run) bool { x.Effect.ConnMark = binary.NativeEndian.Uint32(x.registers[:]); return true }
	case into == 0:
		return nil
	case d.loaded == d.source().text:
		return header(func(x *run) []byte { return x.From.AsSlice() })
	case d.loaded == d.destination().text:
		return header(func(x *run) []byte { return x.To.Addr().AsSlice() })
	case d.loaded == port.text:
		return header(func(x *run) []byte { return be16(x.To.Port()) })
	case d.loaded == protocol.text:
		return load(func(x *run) []byte { return []byte{protocolNumbers[x.Protocol]} })
	case name == "meta" && key == unix.NFT_META_MARK:
		return load(func(x *run) []byte { return native(x.Effect.Mark) })
	case name == "meta" && key == unix.NFT_META_OIF:
		return load(func(x *run) []byte { return native(uint32(x.OutIndex)) })
	case d.loaded == inLink.text:
		return load(func(x *run) []byte { return linkName(x.In) })
	case d.loaded == outLink.text:
		return load(func(x *run) []byte { return linkName(x.Out) })
	case name == "ct" && key == unix.NFT_CT_MARK:
		return load(func(x *run) []byte { return native(x.Effect.ConnMark) })
	case name == "ct" && key == unix.NFT_CT_STATUS:
		return load(func(x *run) []byte { return native(bit(x.Translated, 1<<5)) })
	case name == "ct" && key == unix.NFT_CT_STATE:
		return load(func(x *run) []byte {
			return native(cmp.Or(bit(x.Untracked, expr.CtStateBitUNTRACKED), bit(x.Invalid, expr.CtStateBitINVALID), bit(x.Reply, expr.CtStateBitESTABLISHED), expr.CtStateBitNEW))
		})
	case original && (key == unix.NFT_CT_DST || key == unix.NFT_CT_DST_IP || key == unix.NFT_CT_DST_IP6):
		return load(func(x *run) []byte { return x.Dialled.Addr().AsSlice() })
	case original && key == unix.NFT_CT_PROTO_DST:
		return load(func(x *run) []byte { return be16(x.Dialled.Port()) })
	case name == "fib" && key == unix.NFT_FIB_RESULT_ADDRTYPE && number(unix.NFTA_FIB_FLAGS) <= unix.NFTA_FIB_F_DADDR:
		source := number(unix.NFTA_FIB_FLAGS) == unix.NFTA_FIB_F_SADDR
		return load(func(x *run) []byte {
			return native(cmp.Or(bit(source && x.FromHost || !source && x.ToHost, unix.RTN_LOCAL), unix.RTN_UNICAST))
		})
	}
	return load(func(*run) []byte { return nil })
}
