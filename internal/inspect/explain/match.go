package explain

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// truth is three-valued: "and" is the least of two, and "or" the greatest.
type truth int8

const (
	no truth = iota - 1
	unknown
	yes
)

func truthOf(b bool) truth {
	if b {
		return yes
	}
	return no
}

// A client's source port is taken to be somewhere in Linux's default range.
const firstSourcePort, lastSourcePort = 32768, 60999

// finding is what a rule's matches make of a packet.
type finding struct {
	truth
	chance float64 // of a match, where truth is yes
}

func (w *walker) judge(r *rule, p *packet) finding {
	f := finding{truth: yes, chance: 1}
	for _, m := range r.matches {
		t := yes
		switch m.module {
		case "comment":
		case "statistic":
			f.chance *= chanceOf(m.options)
		case "recent":
			t = w.recent(m.options, p)
		case "rpfilter":
			t = truthOf((p.in == loopback || m.options.has("--loose") || w.host.wayBack(p.source) == p.in) != m.options.has("--invert"))
		case "addrtype":
			t = w.addressTypes(m.options, p)
		default:
			t = w.all(m, p)
		}
		if f.truth = min(f.truth, t); t == no {
			break
		}
	}
	if f.chance == 0 {
		f.truth = no
	}
	return f
}

func (w *walker) all(m match, p *packet) truth {
	if len(m.options) == 0 && !slices.Contains([]string{"", "tcp", "udp", "sctp"}, m.module) {
		return unknown
	}
	if m.module == "connmark" && !p.tracked {
		return no // even when negated
	}
	t := yes
	for _, o := range m.options {
		one := w.one(m.module, o, p)
		if o.negated {
			one = -one
		}
		t = min(t, one)
	}
	return t
}

func (w *walker) one(module string, o option, p *packet) truth {
	value := o.value()
	switch module {
	case "":
		return w.builtIn(o.name, value, p)
	case "tcp", "udp", "sctp", "multiport":
		return transport(o.name, value, p)
	case "conntrack", "state":
		return w.conntrack(o.name, value, p)
	case "physdev":
		return w.physdev(o.name, value, p)
	case "mark":
		return marked(p.mark, value)
	case "connmark":
		return marked(p.connmark, value)
	case "pkttype":
		return truthOf(value == "unicast" || value == "host")
	case "iprange":
		if o.name == "--src-range" {
			return between(p.source, value)
		}
		return between(p.to.Addr(), value)
	case "owner":
		if w.client.forwarded() {
			return no
		}
	}
	return unknown
}

func (w *walker) builtIn(name, value string, p *packet) truth {
	switch name {
	case "-s":
		return within(p.source, value)
	case "-d":
		return within(p.to.Addr(), value)
	case "-p":
		return w.isProtocol(value)
	case "-i":
		return named(p.in, value)
	case "-o":
		return named(p.out, value)
	case "-f":
		return no
	}
	return unknown
}

func (w *walker) isProtocol(value string) truth {
	protocol := w.target.Protocol
	return truthOf(value == "all" || value == protocol.String() || value == [...]string{"6", "17", "132"}[protocol])
}

func transport(name, value string, p *packet) truth {
	port := int(p.to.Port())
	switch name {
	case "--dport", "--dports":
		return among(port, port, value)
	case "--sport", "--sports":
		return among(firstSourcePort, lastSourcePort, value)
	case "--ports":
		return max(among(port, port, value), among(firstSourcePort, lastSourcePort, value))
	case "--tcp-flags":
		looked, wanted, _ := strings.Cut(value, " ")
		if looked == "ALL" || slices.Contains(strings.Split(looked, ","), "SYN") {
			return truthOf(wanted == "SYN")
		}
		return truthOf(wanted == "NONE")
	}
	return unknown
}

func (w *walker) conntrack(name, value string, p *packet) truth {
	anyOf := func(held map[string]bool) truth {
		return truthOf(slices.ContainsFunc(strings.Split(value, ","), func(word string) bool { return held[word] }))
	}
	if name == "--ctstate" || name == "--state" {
		return anyOf(map[string]bool{
			"NEW": p.tracked, "UNTRACKED": p.exempt, "INVALID": !p.tracked && !p.exempt,
			"DNAT": p.to != w.target.To, "SNAT": p.source != w.client.source,
		})
	}
	if !p.tracked {
		return unknown
	}
	switch name {
	case "--ctstatus":
		return anyOf(map[string]bool{"CONFIRMED": p.looped})
	case "--ctproto":
		return w.isProtocol(value)
	case "--ctdir":
		return truthOf(value == "ORIGINAL")
	case "--ctorigsrc":
		return within(w.client.source, value)
	case "--ctorigdst":
		return within(w.target.To.Addr(), value)
	case "--ctreplsrc":
		return within(p.to.Addr(), value)
	case "--ctorigdstport":
		return among(int(w.target.To.Port()), int(w.target.To.Port()), value)
	case "--ctreplsrcport":
		return among(int(p.to.Port()), int(p.to.Port()), value)
	}
	return unknown
}

func (w *walker) physdev(name, value string, p *packet) truth {
	switch {
	case !w.client.bridgeFiltered:
		return no
	case name == "--physdev-is-in":
		return yes
	case name == "--physdev-is-bridged" || name == "--physdev-is-out":
		return truthOf(p.bridged)
	case name == "--physdev-in" && w.client.port != "":
		return named(w.client.port, value)
	case name == "--physdev-out" && !p.bridged:
		return no
	}
	return unknown
}

func (w *walker) addressTypes(all options, p *packet) truth {
	t := yes
	for _, o := range all {
		addr := p.source
		if o.name == "--dst-type" {
			addr = p.to.Addr()
		} else if o.name != "--src-type" {
			continue
		}
		kind := "UNICAST"
		switch w.host.lookUp(query{to: addr}).kind {
		case unix.RTN_LOCAL:
			owner := w.host.owner(addr)
			if (!all.has("--limit-iface-in") || owner == p.in) && (!all.has("--limit-iface-out") || owner == p.out) {
				kind = "LOCAL"
			}
		case unix.RTN_BROADCAST:
			kind = "BROADCAST"
		case unix.RTN_MULTICAST:
			kind = "MULTICAST"
		}
		t = min(t, truthOf(slices.Contains(strings.Split(o.value(), ","), kind) != o.negated))
	}
	return t
}

func chanceOf(all options) float64 {
	for _, o := range all {
		chance, err := strconv.ParseFloat(o.value(), 64)
		if err != nil || o.name == "--packet" {
			continue
		}
		if o.name == "--every" {
			chance = 1 / chance
		}
		if o.negated {
			return 1 - chance
		}
		return chance
	}
	return 1
}

func within(addr netip.Addr, value string) truth {
	if one, err := netip.ParseAddr(value); err == nil {
		return truthOf(one == addr)
	}
	if prefix, err := netip.ParsePrefix(value); err == nil {
		return truthOf(prefix.Contains(addr))
	}
	return unknown // a mask with holes
}

func between(addr netip.Addr, value string) truth {
	from, to, _ := strings.Cut(value, "-")
	first, _ := netip.ParseAddr(from)
	last, _ := netip.ParseAddr(to)
	if !first.IsValid() || !last.IsValid() {
		return unknown
	}
	return truthOf(first.Compare(addr) <= 0 && addr.Compare(last) <= 0)
}

// among judges a port that lies somewhere from first to last against a list such as "53,8000:8099".
func among(first, last int, list string) truth {
	t := no
	for item := range strings.SplitSeq(list, ",") {
		from, to, _ := strings.Cut(item, ":")
		low, err := strconv.Atoi(from)
		high, _ := strconv.Atoi(cmp.Or(to, from))
		if err == nil && low <= first && last <= high {
			return yes
		} else if err != nil || low <= last && first <= high {
			t = unknown
		}
	}
	return t
}

func named(link, pattern string) truth {
	if prefix, wild := strings.CutSuffix(pattern, "+"); wild {
		return truthOf(strings.HasPrefix(link, prefix))
	}
	return truthOf(link == pattern)
}

func marked(mark uint32, value string) truth {
	want, mask := valueAndMask(value)
	return truthOf(mark&mask == want)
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
