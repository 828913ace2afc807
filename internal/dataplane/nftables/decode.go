package nftables

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math/big"
	"net"
	"net/netip"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// decoder puts one rule of the kernel's into words. It knows what our own rules are
// made of, and gives any other expression by its name.
type decoder struct {
	syntax
	words []string

	loaded string // what the next comparison is about
	mask   []byte
	target []byte // the address and then the port, as they are loaded
}

// Describe puts a rule's expressions into words. They may leave parts out.
func Describe(family services.Family, expressions []byte) string {
	d := &decoder{syntax: syntax{family}}
	for _, e := range netfilter.All(expressions) {
		d.read(e)
	}
	return strings.Join(d.words, " ")
}

func (d *decoder) say(words ...any) {
	d.words = append(d.words, strings.TrimSpace(fmt.Sprintln(words...)))
}

func (d *decoder) read(expression []byte) {
	data := netfilter.Get(expression, unix.NFTA_EXPR_DATA)
	number := func(kind uint16) uint32 { return netfilter.Uint32(data, kind) }
	switch name := netfilter.Text(expression, unix.NFTA_EXPR_NAME); name {
	case "payload", "meta", "ct", "fib", "numgen":
		// All of these expressions number their attributes alike.
		d.loaded, d.mask = cmp.Or(d.nameOf(loadOf{name, number(2), number(3)}), name), nil
		if name == "numgen" {
			d.loaded = fmt.Sprint("numgen ", [...]string{"inc", "random"}[number(unix.NFTA_NG_TYPE)%2], " mod ", number(unix.NFTA_NG_MODULUS))
		}
	case "hash":
		d.loaded = fmt.Sprintf("jhash %s mod %d seed %#x", d.loaded, number(unix.NFTA_HASH_MODULUS), number(unix.NFTA_HASH_SEED))
	case "byteorder":
	case "bitwise":
		d.mask = netfilter.Get(data, unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE)
	case "cmp":
		d.compare(number(unix.NFTA_CMP_OP), netfilter.Get(data, unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE))
	case "lookup":
		d.say(d.loaded, "@"+netfilter.Text(data, unix.NFTA_LOOKUP_SET))
	case "dynset":
		d.say("update @" + netfilter.Text(data, unix.NFTA_DYNSET_SET_NAME))
	case "immediate":
		d.target = append(d.target, netfilter.Get(data, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE)...)
		if verb, chain := verdictIn(netfilter.Get(data, unix.NFTA_IMMEDIATE_DATA)); verb != "" {
			d.say(verb, chain)
		}
	case "nat":
		if len(d.target) == int(d.addressSize()) {
			d.target = append(d.target, 0, 0)
		}
		if to := parseTarget(append(d.target, 0, 0)); to.IsValid() {
			name = [...]string{"snat to ", "dnat to "}[number(unix.NFTA_NAT_TYPE)%2] + strings.TrimSuffix(to.String(), ":0")
		}
		d.say(name)
	default:
		d.say(name)
	}
}

// loadOf is an expression's name, and the two attributes that say what it loads.
type loadOf struct {
	expression   string
	kind, detail uint32
}

// nameOf returns nothing for what our rules do not look at.
func (s syntax) nameOf(l loadOf) string {
	const network = unix.NFT_PAYLOAD_NETWORK_HEADER
	source := [...]uint32{12, 8}[s.family]
	return map[loadOf]string{
		{"payload", network, source}:                                 s.ip() + " saddr",
		{"payload", network, source + s.addressSize()}:               s.ip() + " daddr",
		{"payload", unix.NFT_PAYLOAD_TRANSPORT_HEADER, 2}:            "th dport",
		{"meta", unix.NFT_META_L4PROTO, 0}:                           "meta l4proto",
		{"meta", unix.NFT_META_IIFNAME, 0}:                           "iifname",
		{"meta", unix.NFT_META_OIFNAME, 0}:                           "oifname",
		{"ct", unix.NFT_CT_MARK, 0}:                                  "ct mark",
		{"fib", unix.NFT_FIB_RESULT_ADDRTYPE, unix.NFTA_FIB_F_SADDR}: "fib saddr type",
		{"fib", unix.NFT_FIB_RESULT_ADDRTYPE, unix.NFTA_FIB_F_DADDR}: "fib daddr type",
	}[l]
}

func (d *decoder) compare(op uint32, data []byte) {
	var with any = fmt.Sprintf("%#x", data)
	protocol := bytes.Index(netfilter.Protocols, data)
	switch kind, _, _ := strings.Cut(d.loaded, " "); {
	case d.loaded == "meta l4proto" && protocol >= 0:
		with = services.Protocol(protocol)
	case strings.HasPrefix(d.loaded, "numgen inc") && len(data) == 4:
		with = binary.NativeEndian.Uint32(data)
	case d.loaded == "meta l4proto", kind == "th", kind == "numgen", kind == "jhash":
		with = new(big.Int).SetBytes(data)
	case kind == "iifname", kind == "oifname":
		with = unix.ByteSliceToString(data)
	case kind == d.ip():
		with = d.prefix(data)
	case kind == "fib" && bytes.Equal(data, binary.NativeEndian.AppendUint32(nil, unix.RTN_LOCAL)):
		with = "local"
	}
	d.say(d.loaded+[...]string{"", " !=", " <", " <=", " >", " >="}[op%6], with)
}

// prefix undoes value.in.
func (d *decoder) prefix(data []byte) netip.Prefix {
	whole, bits := make([]byte, d.addressSize()), 8*len(data)
	copy(whole, data)
	if d.mask != nil {
		bits, _ = net.IPMask(d.mask).Size()
	}
	addr, _ := netip.AddrFromSlice(whole)
	return netip.PrefixFrom(addr, bits)
}

var verdicts = map[expr.VerdictKind]string{
	expr.VerdictAccept: "accept", expr.VerdictDrop: "drop", expr.VerdictReturn: "return", expr.VerdictJump: "jump", expr.VerdictGoto: "goto",
}

// verdictIn returns nothing for data that holds no verdict that ends a rule.
func verdictIn(data []byte) (verb, chain string) {
	verdict := netfilter.Get(data, unix.NFTA_DATA_VERDICT)
	if verdict == nil {
		return "", ""
	}
	kind := expr.VerdictKind(int32(netfilter.Uint32(verdict, unix.NFTA_VERDICT_CODE)))
	return verdicts[kind], netfilter.Text(verdict, unix.NFTA_VERDICT_CHAIN)
}
