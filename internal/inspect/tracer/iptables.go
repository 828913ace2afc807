package tracer

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/bpf"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
)

var tablePriorities = map[string]int{"raw": -300, "mangle": -150, "nat": dnatPriority, "filter": 0, "security": 50}

// iptablesReader makes the chains of one table of iptables-save.
type iptablesReader struct {
	*Table
	dump   iptables.Table
	chains map[string]*Chain
}

func (s *Ruleset) attachIPTables(dump iptables.Dump, program string, other bool) {
	for name, priority := range tablePriorities {
		t := &iptablesReader{&Table{program, name, other}, dump[name], map[string]*Chain{}}
		for builtIn, policy := range t.dump.Policies {
			if at := slices.Index(hookNames, strings.ToLower(builtIn)); at >= 0 {
				c := t.chain(builtIn)
				c.Base, c.NAT, c.Drops, c.hook, c.priority = true, name == "nat", policy == "DROP", hook(at), priority
				if c.NAT && (c.hook == input || c.hook == postrouting) {
					c.priority = snatPriority
				}
				s.attach(c)
			}
		}
	}
}

// chain returns nil where the table has no such chain.
func (t *iptablesReader) chain(name string) *Chain {
	if _, exists := t.dump.Chains[name]; !exists || t.chains[name] != nil {
		return t.chains[name]
	}
	c := &Chain{Table: t.Table, Name: name}
	c.Role, _ = render.RoleOf(name)
	c.Rules = sync.OnceValue(func() (rules []*Rule) {
		for i, text := range t.dump.Rules(name) {
			rules = append(rules, t.parse(&Rule{Chain: c, Position: i + 1, Text: text}))
		}
		return rules
	})
	t.chains[name] = c
	return c
}

// clause is a match or target with its options. The built-in matches have no name.
type clause struct {
	flag, name string
	options    []option
}

type option struct {
	name, value string
	negated     bool
}

func (c clause) get(name string) string {
	for _, o := range c.options {
		if o.name == name {
			return o.value
		}
	}
	return ""
}

func (c clause) has(name string) bool {
	return slices.ContainsFunc(c.options, func(o option) bool { return o.name == name })
}

// freeText lists the options whose value may look like an option.
var freeText = []string{"--comment", "--log-prefix", "--nflog-prefix", "--string", "--name"}

func clausesOf(text string) []clause {
	clauses, words, negated := []clause{{}}, iptables.Words(text), false
	for len(words) > 0 {
		o := option{name: words[0], negated: negated}
		if words, negated = words[1:], o.name == "!"; negated {
			continue
		}
		n := 0
		for n < len(words) && (n == 0 && slices.Contains(freeText, o.name) || words[n] != "!" && !strings.HasPrefix(words[n], "-")) {
			n++
		}
		o.value, words = strings.Join(words[:n], " "), words[n:]
		if last := &clauses[len(clauses)-1]; o.name == "-m" || o.name == "-j" || o.name == "-g" {
			clauses = append(clauses, clause{flag: o.name, name: o.value})
		} else {
			last.options = append(last.options, o)
		}
	}
	return clauses
}

func (t *iptablesReader) parse(r *Rule) *Rule {
	for _, c := range clausesOf(r.Text) {
		switch {
		case c.flag == "-j" && t.Name == render.WatchTable && strings.HasPrefix(c.name, render.ChainPrefix):
			continue // Our chains there only log samples.
		case c.flag == "-j" || c.flag == "-g":
			if r.Next = t.chain(c.name); r.Next == nil {
				r.setTarget(c)
			} else if r.Action = Jump; c.flag == "-g" {
				r.Action = Goto
			}
			continue
		case c.name == "connmark":
			r.matches = append(r.matches, when((*Packet).tracked)) // even when negated
		case c.name == "rpfilter":
			r.matches = append(r.matches, when(func(p *Packet) bool { return c.has("--loose") || routesBack(p) }).unless(c.has("--invert")))
		case len(c.options) == 0 && !slices.Contains([]string{"", "tcp", "udp", "sctp"}, c.name):
			r.matches = append(r.matches, always(unknown))
		}
		for _, o := range c.options {
			if m := r.matchOf(c, o); m != nil {
				r.matches = append(r.matches, m.unless(o.negated))
			}
		}
	}
	return r
}

var fields = map[string]field{
	"-s": (*Packet).from, "--src-range": (*Packet).from, "--src-type": (*Packet).from, "--sport": (*Packet).from, "--sports": (*Packet).from,
	"-d": (*Packet).to, "--dst-range": (*Packet).to, "--dst-type": (*Packet).to, "--dport": (*Packet).to, "--dports": (*Packet).to,
	"--ctorigsrc": (*Packet).client, "--ctorigdst": (*Packet).dialled, "--ctorigdstport": (*Packet).dialled,
	"--ctreplsrc": (*Packet).endpoint, "--ctreplsrcport": (*Packet).endpoint,
}

// matchOf returns nil for an option that is no condition of its own.
func (r *Rule) matchOf(c clause, o option) match {
	items := strings.Split(o.value, ",")
	ports := func(of field) match {
		return anyOf(items, func(item string) match {
			first, last, _ := strings.Cut(item, ":")
			return r.portIn(of, int(number(first)), int(number(cmp.Or(last, first))))
		})
	}
	switch c.name {
	case "comment":
		r.Comment = o.value
		return nil
	case "rpfilter":
		return nil
	case "recent":
		return r.recent(c, o.name)
	case "statistic":
		if chance, _ := strconv.ParseFloat(o.value, 64); o.name == "--probability" || o.name == "--every" {
			if o.name == "--every" {
				chance = 1 / chance
			}
			if o.negated {
				chance = 1 - chance
			}
			r.byChance(chance)
		}
		return nil
	case "bpf":
		if !r.Foreign() {
			r.byProgram(o.value)
			return nil
		}
	case "mark", "connmark":
		value, mask := valueAndMask(o.value)
		return markIs(c.name == "connmark", value, mask)
	case "physdev":
		return func(p *Packet) truth { return physdev(o, p) }
	case "owner":
		return func(p *Packet) truth { return min(unknown, truthOf(p.hook == output || p.fromHost())) }
	}
	switch o.name {
	case "-s", "-d", "--src-range", "--dst-range", "--ctorigsrc", "--ctorigdst", "--ctreplsrc":
		return r.addressIn(fields[o.name], o.value)
	case "--sport", "--sports", "--dport", "--dports", "--ctorigdstport", "--ctreplsrcport":
		return ports(fields[o.name])
	case "--ports":
		return anyOf([]field{(*Packet).from, (*Packet).to}, ports)
	case "-p", "--ctproto":
		return protocolIs(o.value)
	case "-i", "-o":
		return when(func(p *Packet) bool { return named(p.link(o.name == "-o"), o.value) })
	case "-f", "--rt-type": // No fragment, and no routing header, which ufw drops.
		return always(no)
	case "--state", "--ctstate", "--ctstatus", "--ctdir":
		return anyOf(items, stateIs)
	case "--pkt-type":
		return always(truthOf(o.value == "unicast" || o.value == "host"))
	case "--tcp-flags":
		looked, wanted, _ := strings.Cut(o.value, " ")
		return when(func(p *Packet) bool {
			sees := func(flag string) bool { return looked == "ALL" || strings.Contains(looked, flag) }
			set := slices.DeleteFunc([]string{"SYN", "ACK"}, func(flag string) bool { return !sees(flag) || flag == "ACK" && !p.Reply })
			return wanted == cmp.Or(strings.Join(set, ","), "NONE")
		})
	case "--src-type", "--dst-type":
		return when(func(p *Packet) bool {
			addr, h := fields[o.name](p).Addr(), p.walk.host
			kind := cmp.Or(addressTypes[h.Hop(addr).Kind], "UNICAST")
			if kind == "LOCAL" && (c.has("--limit-iface-in") && h.owner(addr) != p.in || c.has("--limit-iface-out") && h.owner(addr) != p.out) {
				kind = "UNICAST"
			}
			return slices.Contains(items, kind)
		})
	case "--limit-iface-in", "--limit-iface-out":
		return nil
	}
	return always(unknown)
}

// byProgram lets the rule take the clients that pass a bpf match of ours.
func (r *Rule) byProgram(bytecode string) {
	var program []bpf.Instruction
	// A pick that compares hashes only with constants says its own share.
	r.spreads = r.Chain.Role == render.RoleSource
	for _, text := range strings.Split(bytecode, ",")[1:] {
		var raw bpf.RawInstruction
		_, _ = fmt.Sscan(text, &raw.Op, &raw.Jt, &raw.Jf, &raw.K)
		program = append(program, raw.Disassemble())
		switch i := raw.Disassemble().(type) {
		case bpf.JumpIf:
			r.byChance(float64(i.Val) / (1 << 32))
		case bpf.JumpIfX:
			r.spreads = true
		}
	}
	vm, err := bpf.NewVM(program)
	if err != nil || slices.Contains(program, bpf.Instruction(bpf.LoadIndirect{Size: 2})) {
		return // It needs more than the source address.
	}
	r.hashes = append(r.hashes, when(func(p *Packet) bool {
		header := append(make([]byte, [...]int{12, 8}[p.walk.rules.family]), p.Source.AsSlice()...)
		verdict, _ := vm.Run(header)
		return verdict > 0
	}))
}

func physdev(o option, p *Packet) truth {
	switch port := p.walk.Client.port; {
	case !p.offBridge:
		return no
	case o.name == "--physdev-is-in":
		return yes
	case o.name == "--physdev-is-bridged" || o.name == "--physdev-is-out":
		return truthOf(p.bridged)
	case o.name == "--physdev-in" && port != "" && !p.Reply:
		return truthOf(named(port, o.value))
	case o.name == "--physdev-out" && !p.bridged:
		return no
	}
	return unknown
}

// recent goes by the kernel's own list, so that a client with session affinity
// is told the endpoint that it really has.
func (r *Rule) recent(c clause, verb string) match {
	list, of := c.get("--name"), (*Packet).from
	if c.has("--rdest") {
		of = (*Packet).to
	}
	switch mask := c.get("--mask"); {
	case verb == "--set":
		return func(p *Packet) truth { p.listed = list; return yes }
	case verb != "--rcheck" && verb != "--update" && verb != "--remove":
		return nil
	case c.has("--rttl") || mask != "" && mask != "255.255.255.255" && strings.Count(mask, "ffff") != 8:
		return always(unknown)
	}
	r.affinity = verb == "--update" && !r.Foreign()
	return func(p *Packet) truth {
		text, err := os.ReadFile("/proc/self/net/xt_recent/" + list)
		if err != nil {
			return unknown
		}
		ages := iptables.RecentClients(string(text))[of(p).Addr()]
		if p.listed == list {
			ages = append(ages, 0)
		}
		if limit := time.Duration(number(c.get("--seconds"))) * time.Second; limit > 0 {
			ages = slices.DeleteFunc(ages, func(age time.Duration) bool { return age > limit })
		}
		return truthOf(len(ages) >= max(1, int(number(c.get("--hitcount")))))
	}
}

// harmless lists the targets that decide nothing about where a packet goes.
var harmless = strings.Fields("AUDIT CHECKSUM CLASSIFY CONNSECMARK CT DSCP ECN HL IDLETIMER LED LOG NFLOG RATEEST SECMARK SET TCPMSS TCPOPTSTRIP TEE TOS TRACE TTL ULOG")

func (r *Rule) setTarget(c clause) {
	switch with := c.get("--reject-with"); {
	case c.name == "ACCEPT", c.name == "DROP", c.name == "RETURN":
		r.Action = map[string]Action{"ACCEPT": Accept, "DROP": Drop, "RETURN": Return}[c.name]
	case with == "tcp-reset":
		r.Action = Reset
	case strings.HasSuffix(with, "port-unreachable"):
		r.Action = Refuse
	case c.name == "REJECT":
		r.Action = Reject
	case c.name == "NOTRACK" || c.has("--notrack"):
		r.Action = Untrack
	case c.name == "MARK" || c.name == "CONNMARK":
		r.change = func(p *Packet) { setMark(c, p) }
	case c.name == "MASQUERADE" || c.name == "SNAT":
		// Of a range, the first address stands for all.
		first, _, _ := strings.Cut(c.get("--to-source"), "-")
		addr, _, _ := parseDestination(first)
		r.Action, r.change = Masquerade, func(p *Packet) { p.masquerade(addr) }
	case c.name == "DNAT" || c.name == "REDIRECT":
		addr, port, single := parseDestination(cmp.Or(c.get("--to-destination"), ":"+c.get("--to-ports")))
		if r.Action = Opaque; single {
			r.Action, r.change = Translate, func(p *Packet) { p.translate(addr, port, c.name == "REDIRECT") }
		}
	case !slices.Contains(harmless, c.name) || c.has("--zone"): // Its replies may be in another zone.
		r.Action = Opaque
	}
}

func setMark(c clause, p *Packet) {
	value, bits := valueAndMask(c.get("--set-xmark"))
	mask := func(name string) uint32 { return number(cmp.Or(c.get(name), allBits)) }
	switch {
	case c.name == "MARK":
		p.mark = p.mark&^bits ^ value
	case !p.tracked():
	case c.has("--save-mark"):
		p.connmark = p.connmark&^mask("--ctmask") ^ p.mark&mask("--nfmask")
	case c.has("--restore-mark"):
		p.mark = p.mark&^mask("--nfmask") ^ p.connmark&mask("--ctmask")
	default:
		p.connmark = p.connmark&^bits ^ value
	}
}

// parseDestination reads "ip", "ip:port", "[ip]:port" or ":port". A range is not single.
func parseDestination(text string) (addr netip.Addr, port uint16, single bool) {
	if addr, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		return addr, 0, true
	}
	cut := strings.LastIndexByte(text, ':')
	addr, _ = netip.ParseAddr(strings.Trim(text[:max(cut, 0)], "[]"))
	return addr, uint16(number(text[cut+1:])), !strings.ContainsAny(text, "-/")
}

func valueAndMask(text string) (value, mask uint32) {
	v, m, _ := strings.Cut(text, "/")
	return number(v), number(cmp.Or(m, allBits))
}

const allBits = "0xffffffff"

func number(text string) uint32 {
	n, _ := strconv.ParseUint(text, 0, 32)
	return uint32(n)
}
