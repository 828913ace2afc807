package nftables

import (
	"bytes"
	"encoding/binary"
	"fmt"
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

	loaded  string // what the next comparison is about
	mask    []byte
	modulus uint32
	target  []byte // the address and then the port, as they are loaded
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
		d.load(name, number)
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
			name = "dnat to " + strings.TrimSuffix(to.String(), ":0")
		}
		d.say(name)
	default:
		d.say(name)
	}
}

func (d *decoder) load(name string, number func(uint16) uint32) {
	d.loaded, d.mask = name, nil
	switch {
	case name == "numgen":
		d.modulus = number(unix.NFTA_NG_MODULUS)
	case name == "meta" && number(unix.NFTA_META_KEY) == unix.NFT_META_L4PROTO:
		d.loaded = protocol.text
	case name == "meta" && number(unix.NFTA_META_KEY) == unix.NFT_META_IIFNAME:
		d.loaded = inLink.text
	case name == "meta" && number(unix.NFTA_META_KEY) == unix.NFT_META_OIFNAME:
		d.loaded = outLink.text
	case name == "ct" && number(unix.NFTA_CT_KEY) == unix.NFT_CT_MARK:
		d.loaded = ctMark.text
	case name == "fib" && number(unix.NFTA_FIB_FLAGS) == unix.NFTA_FIB_F_SADDR:
		d.loaded = "fib saddr type"
	case name == "fib":
		d.loaded = "fib daddr type"
	case name == "payload":
		for _, v := range []value{d.source(), d.destination(), port} {
			if p, _ := v.load(1).(*expr.Payload); uint32(p.Base) == number(unix.NFTA_PAYLOAD_BASE) && p.Offset == number(unix.NFTA_PAYLOAD_OFFSET) {
				d.loaded = v.text
			}
		}
	}
}

func (d *decoder) compare(op uint32, data []byte) {
	var with any = fmt.Sprintf("%#x", data)
	switch {
	case d.loaded == "numgen" && len(data) == 4:
		with = binary.BigEndian.Uint32(data)
		d.loaded = fmt.Sprint("numgen random mod ", d.modulus)
	case d.loaded == protocol.text && len(data) == 1:
		if with = data[0]; protocolNumbers[parseProtocol(data[0])] == data[0] {
			with = parseProtocol(data[0])
		}
	case d.loaded == inLink.text || d.loaded == outLink.text:
		with = unix.ByteSliceToString(data)
	case d.loaded == port.text && len(data) == 2:
		with = binary.BigEndian.Uint16(data)
	case d.loaded == d.source().text || d.loaded == d.destination().text:
		with = d.prefix(data)
	case strings.HasPrefix(d.loaded, "fib ") && bytes.Equal(data, native(unix.RTN_LOCAL)):
		with = "local"
	}
	d.say(d.loaded+[...]string{"", " !=", " <", " <=", " >", " >="}[op%6], with)
}

// prefix undoes value.in.
func (d *decoder) prefix(data []byte) netip.Prefix {
	whole, bits := make([]byte, d.addressSize()), 8*len(data)
	if copy(whole, data); d.mask != nil {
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
