package tracer

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables/userdata"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// compiler turns one rule's expressions into matches and an action. An
// expression that it does not know becomes a match that cannot be judged.
type compiler struct {
	*nftTable
	rule *Rule
	operand
	// lookups return the element that a packet meets in each of our sets that the rule asks.
	lookups []func(*Packet) []byte
}

// operand is what the rule has loaded so far.
type operand struct {
	// registers gives their bytes for a packet. It is nil where they cannot be known.
	registers func(*Packet) []byte
	joined    bool // they hold several values
	// ends are set for addresses or ports, each of a size, which may stand for a whole range.
	ends    []field
	size    int
	mask    []byte
	modulus uint32 // of a random number, a counter or a hash
	seed    uint32 // of a hash of the client's address alone
}

// compile returns the rule, or one rule for each entry of a verdict map that is written in it.
func (t *nftTable) compile(r *Rule, expressions []byte) []*Rule {
	c := &compiler{nftTable: t, rule: r}
	for _, expression := range netfilter.All(expressions) {
		name, data := netfilter.Text(expression, unix.NFTA_EXPR_NAME), netfilter.Get(expression, unix.NFTA_EXPR_DATA)
		if name != "lookup" {
			c.read(name, data)
		} else if entries := c.lookup(data); entries != nil {
			return entries
		}
		if r.Action != Continue {
			break
		}
	}
	if c.lookups != nil {
		r.resolve = c.resolver()
	}
	return []*Rule{r}
}

func (c *compiler) require(m match) { c.rule.matches = append(c.rule.matches, m) }

func (c *compiler) read(name string, data []byte) {
	r := c.rule
	number := func(kind uint16) uint32 { return netfilter.Uint32(data, kind) }
	value := func(kind uint16) []byte { return netfilter.Get(data, kind, unix.NFTA_DATA_VALUE) }
	switch name {
	case "counter", "log", "dynset": // A client for whom a set has no room goes the same way.
	case "payload", "meta", "ct", "fib":
		// These number their destination register and their key alike. With no destination they set the key.
		into, key := number(unix.NFTA_META_DREG), number(unix.NFTA_META_KEY)
		if into != 0 {
			c.store(into, c.load(name, key, data))
		} else if name == "meta" && key == unix.NFT_META_MARK || name == "ct" && key == unix.NFT_CT_MARK {
			c.setMark(name == "ct")
		}
	case "numgen":
		c.operand = operand{modulus: number(unix.NFTA_NG_MODULUS)}
	case "hash":
		c.operand = operand{}
		if c.ours {
			c.modulus = number(unix.NFTA_HASH_MODULUS)
		}
		if number(unix.NFTA_HASH_LEN) == [...]uint32{4, 16}[c.packets] {
			c.seed = number(unix.NFTA_HASH_SEED)
		}
	case "byteorder":
		c.registers = nil
	case "bitwise":
		mask, xor := value(unix.NFTA_BITWISE_MASK), value(unix.NFTA_BITWISE_XOR)
		if bytes.Equal(mask, make([]byte, 4)) { // a constant, such as a server's id
			c.store(number(unix.NFTA_BITWISE_DREG), operand{registers: func(*Packet) []byte { return xor }})
		} else {
			c.bitwise(mask, xor)
		}
	case "cmp":
		c.compare(number(unix.NFTA_CMP_OP), value(unix.NFTA_CMP_DATA))
	case "range":
		inRange := c.within(r, value(unix.NFTA_RANGE_FROM_DATA), value(unix.NFTA_RANGE_TO_DATA))
		c.require(inRange.unless(number(unix.NFTA_RANGE_OP) == unix.NFT_RANGE_NEQ))
	case "immediate":
		if constant := value(unix.NFTA_IMMEDIATE_DATA); constant != nil {
			c.store(number(unix.NFTA_IMMEDIATE_DREG), operand{registers: func(*Packet) []byte { return constant }})
		}
		c.takeVerdict(r, netfilter.Get(data, unix.NFTA_IMMEDIATE_DATA))
	case "masq", "nat":
		address, port := number(unix.NFTA_NAT_REG_ADDR_MIN), number(unix.NFTA_NAT_REG_PROTO_MIN)
		if name == "masq" {
			c.rewriteSource(0)
		} else if number(unix.NFTA_NAT_TYPE) == unix.NFT_NAT_SNAT {
			c.rewriteSource(address)
		} else if number(unix.NFTA_NAT_REG_ADDR_MAX) == address && number(unix.NFTA_NAT_REG_PROTO_MAX) == port {
			c.translate(address, port, false)
		} else {
			r.Action = Opaque
		}
	case "redir":
		c.translate(0, number(unix.NFTA_REDIR_REG_PROTO_MIN), true)
	case "reject":
		r.Action = Reject
		if number(unix.NFTA_REJECT_TYPE) == unix.NFT_REJECT_TCP_RST {
			r.Action = Reset
		} else if bytes.Equal(netfilter.Get(data, unix.NFTA_REJECT_ICMP_CODE), []byte{[...]byte{3, 4}[c.packets]}) && c.ours {
			r.Action = Refuse // ICMP port unreachable
		}
	case "notrack":
		r.Action = Untrack
	case "queue", "tproxy", "target":
		r.Action = Opaque
	default:
		c.operand = operand{}
		c.require(always(unknown))
	}
}

// offset returns where a register begins, in bytes.
func offset(register uint32) int {
	if register >= unix.NFT_REG32_00 {
		return 4 * int(register-unix.NFT_REG32_00)
	}
	return 16 * int(max(register, 1)-1)
}

// padded returns the first bytes of data, filled up with zeros.
func padded(data []byte, size int) []byte {
	whole := make([]byte, size)
	copy(whole, data)
	return whole
}

// store relies on nft's habit of loading each value, or the first of several, into the first register.
func (c *compiler) store(register uint32, loaded operand) {
	at, earlier := offset(register), c.registers
	if at == 0 {
		c.operand = loaded
		return
	}
	c.operand = operand{joined: true}
	if earlier != nil && loaded.registers != nil {
		c.registers = func(p *Packet) []byte {
			last := loaded.registers(p)
			return append(padded(earlier(p), at), padded(last, (len(last)+3)&^3)...)
		}
	}
}

func (c *compiler) load(name string, key uint32, data []byte) operand {
	from, to, addressSize := (*Packet).from, (*Packet).to, [...]int{4, 16}[c.packets]
	raw := func(get func(*Packet) []byte) operand { return operand{registers: get} }
	word := func(get func(*Packet) uint32) operand {
		return raw(func(p *Packet) []byte { return nl.Uint32Attr(get(p)) })
	}
	// bits takes a word for each bit, from the lowest.
	bits := func(words string) operand {
		names := strings.Fields(words)
		return word(func(p *Packet) (all uint32) {
			for i, name := range names {
				if holds := states[name]; holds != nil && holds(p) {
					all |= 1 << i
				}
			}
			return all
		})
	}
	protocol := raw(func(p *Packet) []byte { return []byte{cmp.Or(p.walk.Carrier, netfilter.Protocols[p.walk.Protocol])} })

	switch name {
	case "payload":
		length, source := int(netfilter.Uint32(data, unix.NFTA_PAYLOAD_LEN)), [...]int{12, 8}[c.packets]
		const network, transport = unix.NFT_PAYLOAD_NETWORK_HEADER, unix.NFT_PAYLOAD_TRANSPORT_HEADER
		switch [2]int{int(key), int(netfilter.Uint32(data, unix.NFTA_PAYLOAD_OFFSET))} {
		case [2]int{network, source}:
			return header(length, addressSize, from, to)
		case [2]int{network, source + addressSize}:
			return header(length, addressSize, to)
		case [2]int{network, [...]int{9, 6}[c.packets]}:
			return protocol
		case [2]int{transport, 0}:
			return header(length, 2, from, to)
		case [2]int{transport, 2}:
			return header(length, 2, to)
		case [2]int{transport, 13}: // TCP's flags: SYN, and in the reply ACK too
			return raw(func(p *Packet) []byte { return []byte{0x02 | flag(p.Reply)[0]<<4} })
		}
	case "meta":
		switch key {
		case unix.NFT_META_L4PROTO:
			return protocol
		case unix.NFT_META_NFPROTO:
			return raw(func(*Packet) []byte { return []byte{netfilter.Family(c.packets)} })
		case unix.NFT_META_MARK:
			return word(func(p *Packet) uint32 { return p.mark })
		case unix.NFT_META_IIF, unix.NFT_META_OIF:
			return word(func(p *Packet) uint32 { return uint32(p.walk.host.Named(p.link(key == unix.NFT_META_OIF)).Index) })
		case unix.NFT_META_IIFNAME, unix.NFT_META_OIFNAME:
			return raw(func(p *Packet) []byte { return padded([]byte(p.link(key == unix.NFT_META_OIFNAME)), unix.IFNAMSIZ) })
		}
	case "ct":
		if bytes.Equal(netfilter.Get(data, unix.NFTA_CT_DIRECTION), []byte{1}) {
			break // of the reply's addresses
		}
		switch key {
		case unix.NFT_CT_MARK:
			return word(func(p *Packet) uint32 { return p.connmark })
		case unix.NFT_CT_STATE:
			return bits("invalid established related new - - untracked")
		case unix.NFT_CT_STATUS:
			return bits("expected seen_reply assured confirmed snat dnat")
		case unix.NFT_CT_DIRECTION:
			return raw(func(p *Packet) []byte { return flag(p.Reply) })
		case unix.NFT_CT_DST, unix.NFT_CT_DST_IP, unix.NFT_CT_DST_IP6:
			return header(addressSize, addressSize, (*Packet).dialled)
		case unix.NFT_CT_PROTO_DST:
			return header(2, 2, (*Packet).dialled)
		}
	case "fib":
		flags := netfilter.Uint32(data, unix.NFTA_FIB_FLAGS)
		if key == unix.NFT_FIB_RESULT_OIF && flags&unix.NFTA_FIB_F_SADDR != 0 && flags&unix.NFTA_FIB_F_IIF != 0 {
			return raw(func(p *Packet) []byte { return flag(routesBack(p)) })
		}
		if end := map[uint32]field{unix.NFTA_FIB_F_SADDR: from, unix.NFTA_FIB_F_DADDR: to}[flags]; end != nil && key == unix.NFT_FIB_RESULT_ADDRTYPE {
			return word(func(p *Packet) uint32 { return uint32(cmp.Or(p.walk.host.Hop(end(p).Addr()).Kind, unix.RTN_UNICAST)) })
		}
	}
	return operand{}
}

func flag(set bool) []byte {
	if set {
		return []byte{1}
	}
	return []byte{0}
}

// header loads length bytes of addresses, or with size 2 of ports. nft loads
// only the first bytes for a prefix, and two neighbours at once where it can.
func header(length, size int, ends ...field) operand {
	if length > size*len(ends) {
		return operand{}
	}
	return operand{ends: ends, size: size, registers: func(p *Packet) []byte {
		if size == 2 {
			return nl.BEUint16Attr(ends[0](p).Port())
		}
		return ends[0](p).Addr().AsSlice()
	}}
}

func (c *compiler) bitwise(mask, xor []byte) {
	earlier := c.registers
	// Of an address or a port, only a prefix can be judged.
	_, prefixBits := net.IPMask(mask).Size()
	if earlier == nil || xor == nil || c.ends != nil && (prefixBits == 0 || len(mask) > c.size) {
		c.operand = operand{}
		return
	}
	c.mask, c.registers = mask, func(p *Packet) []byte {
		data := padded(earlier(p), len(mask))
		for i := range data {
			data[i] = data[i]&mask[i] ^ xor[i]
		}
		return data
	}
}

func (c *compiler) compare(op uint32, with []byte) {
	first, last := with, with
	switch op {
	case unix.NFT_CMP_LT, unix.NFT_CMP_GTE:
		last = highest(len(with))
	case unix.NFT_CMP_LTE, unix.NFT_CMP_GT:
		first = make([]byte, len(with))
	}
	// Only for "less than" is a number turned into network order.
	limit, of := int(binary.BigEndian.Uint32(padded(with, 4))), float64(c.modulus)
	switch {
	case of > 0 && op == unix.NFT_CMP_LT && c.seed != 0:
		c.rule.byHash(c.seed, int(of), float64(limit)/of, func(hash int) bool { return hash < limit })
	case of > 0 && op == unix.NFT_CMP_LT:
		c.rule.byChance(min(1, float64(limit)/of))
	case of > 0 && op == unix.NFT_CMP_NEQ:
		c.rule.byChance(1 - 1/of)
	case of > 0 && op == unix.NFT_CMP_EQ && c.seed != 0:
		place := int(binary.NativeEndian.Uint32(padded(with, 4)))
		c.rule.byHash(c.seed, int(of), 1/of, func(hash int) bool { return hash == place })
	case of > 0 && op == unix.NFT_CMP_EQ:
		c.rule.byChance(1 / of)
	default:
		c.require(c.within(c.rule, first, last).unless(op == unix.NFT_CMP_NEQ || op == unix.NFT_CMP_LT || op == unix.NFT_CMP_GT))
	}
}

// within returns the match of a rule for the operand being in a range.
func (o operand) within(r *Rule, first, last []byte) match {
	if o.registers == nil || o.joined {
		return always(unknown)
	}
	if o.ends == nil {
		return when(func(p *Packet) bool {
			data := padded(o.registers(p), len(first))
			return bytes.Compare(first, data) <= 0 && bytes.Compare(data, last) <= 0
		})
	}
	low, high := padded(first, o.size), highest(o.size)
	copy(high, last)
	for i, bits := range o.mask {
		high[i] |= ^bits
	}
	var this match
	if o.size == 2 {
		this = r.portIn(o.ends[0], int(binary.BigEndian.Uint16(low)), int(binary.BigEndian.Uint16(high)))
	} else {
		lowAddr, _ := netip.AddrFromSlice(low)
		highAddr, _ := netip.AddrFromSlice(high)
		this = r.addressBetween(o.ends[0], lowAddr, highAddr)
	}
	if len(first) <= o.size || len(o.ends) == 1 {
		return this
	}
	o.ends = o.ends[1:]
	next := o.within(r, first[o.size:], last[o.size:])
	return func(p *Packet) truth { return min(this(p), next(p)) }
}

// lookup returns rules only for a verdict map that is written in the rule.
func (c *compiler) lookup(data []byte) (entries []*Rule) {
	set, into := netfilter.Text(data, unix.NFTA_LOOKUP_SET), netfilter.Get(data, unix.NFTA_LOOKUP_DREG)
	inverted := netfilter.Uint32(data, unix.NFTA_LOOKUP_FLAGS)&unix.NFT_LOOKUP_F_INV != 0
	givesVerdict := bytes.Equal(into, nl.BEUint32Attr(unix.NFT_REG_VERDICT))
	var members []member
	if strings.HasPrefix(set, "__") && (into == nil || givesVerdict) {
		members, _ = c.members(set) // Without them it cannot be judged.
	}
	key := c.operand
	switch {
	case members != nil && givesVerdict:
		for _, m := range members {
			entry := *c.rule
			entry.addresses, entry.ports = slices.Clip(entry.addresses), slices.Clip(entry.ports)
			if m.first != nil {
				entry.matches = append(slices.Clip(entry.matches), key.within(&entry, m.first, m.last))
			}
			c.takeVerdict(&entry, m.data)
			entries = append(entries, &entry)
		}
	case members != nil:
		c.require(anyOf(members, func(m member) match { return key.within(c.rule, m.first, m.last) }).unless(inverted))
	case c.ours && key.registers != nil:
		element := func(p *Packet) []byte {
			found, _ := c.element(set, key.registers(p))
			return found
		}
		c.lookups, c.rule.affinity = append(c.lookups, element), strings.HasPrefix(set, "clients/")
		c.require(func(p *Packet) truth {
			found, err := c.element(set, key.registers(p))
			if err != nil {
				return unknown
			}
			return truthOf((found == nil) == inverted)
		})
		if into != nil && !givesVerdict {
			c.store(binary.BigEndian.Uint32(into), operand{registers: func(p *Packet) []byte {
				return netfilter.Get(element(p), unix.NFTA_SET_ELEM_DATA, unix.NFTA_DATA_VALUE)
			}})
		}
	default:
		// Other programs change their named sets at any time.
		c.operand = operand{}
		c.require(always(unknown))
		if givesVerdict {
			c.rule.Action = Opaque
		}
	}
	return entries
}

// resolver gives the rule as it is for a packet: with the verdict of the element
// that the packet meets, and with its comment, which names the service.
func (c *compiler) resolver() func(*Packet) *Rule {
	made := map[[2]string]*Rule{}
	return func(p *Packet) *Rule {
		if slices.ContainsFunc(c.rule.matches, func(m match) bool { return m(p) == no }) {
			return nil
		}
		r, data := *c.rule, []byte(nil)
		for _, lookUp := range c.lookups {
			element := lookUp(p)
			comment, _ := userdata.GetString(netfilter.Get(element, unix.NFTA_SET_ELEM_USERDATA), userdata.NFTNL_UDATA_SET_ELEM_COMMENT)
			r.Comment, data = cmp.Or(comment, r.Comment), netfilter.Get(element, unix.NFTA_SET_ELEM_DATA)
		}
		id := [2]string{r.Comment, string(data)}
		if made[id] == nil {
			c.takeVerdict(&r, data)
			made[id] = &r
		}
		return made[id]
	}
}

// The first two are NF_DROP and NF_ACCEPT.
var verdicts = map[int32]Action{0: Drop, 1: Accept, unix.NFT_RETURN: Return, unix.NFT_JUMP: Jump, unix.NFT_GOTO: Goto}

// takeVerdict leaves the rule as it is if the data is no verdict.
func (c *compiler) takeVerdict(r *Rule, data []byte) {
	if verdict := netfilter.Get(data, unix.NFTA_DATA_VERDICT); verdict != nil {
		r.Action = verdicts[int32(netfilter.Uint32(verdict, unix.NFTA_VERDICT_CODE))]
		r.Next = c.chain(netfilter.Text(verdict, unix.NFTA_VERDICT_CHAIN))
	}
}

// onMatch adds to what the rule changes in a packet.
func (c *compiler) onMatch(change func(*Packet)) {
	earlier := c.rule.change
	c.rule.change = func(p *Packet) {
		if earlier != nil {
			earlier(p)
		}
		change(p)
	}
}

func (c *compiler) setMark(ofConnection bool) {
	registers := c.registers
	if registers == nil {
		c.rule.Action = Opaque // Later rules may go by the mark.
		return
	}
	c.onMatch(func(p *Packet) {
		mark := binary.NativeEndian.Uint32(padded(registers(p), 4))
		if ofConnection {
			p.connmark = mark
		} else {
			p.mark = mark
		}
	})
}

// rewriteSource takes the register of the new address, or 0 for the one that the kernel would pick.
func (c *compiler) rewriteSource(address uint32) {
	registers := c.registers
	if address != 0 && c.ends != nil {
		// "snat to ip saddr" keeps the source, and keeps later nat chains from changing it.
		c.rule.Action = Accept
		c.onMatch(func(p *Packet) { p.settled = true })
		return
	}
	c.rule.Action, c.rule.spreads = Masquerade, c.ours && c.rule.skips > 0
	c.onMatch(func(p *Packet) {
		var to netip.Addr
		if address != 0 && registers != nil {
			to, _ = netip.AddrFromSlice(padded(registers(p), p.Source.BitLen()/8))
		}
		p.masquerade(to)
	})
}

// translate takes the registers of the address and the port. With register 0, that part stays as it is.
func (c *compiler) translate(address, port uint32, redirect bool) {
	registers := c.registers
	if !c.ours || registers == nil && address+port != 0 {
		c.rule.Action = Opaque
		return
	}
	c.rule.Action = Translate
	c.onMatch(func(p *Packet) {
		at := func(register uint32, size int) []byte {
			if register == 0 {
				return nil
			}
			return padded(registers(p), offset(register)+size)[offset(register):]
		}
		addr, _ := netip.AddrFromSlice(at(address, p.To.Addr().BitLen()/8))
		p.translate(addr, binary.BigEndian.Uint16(padded(at(port, 2), 2)), redirect)
	})
}
