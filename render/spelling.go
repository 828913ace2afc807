package render

import (
	"math"
	"net/netip"
	"strconv"
	"strings"

	"stillproxy/services"
)

// Each match below ends in a space, or is empty, so that they join by "+".
const (
	fromHost = "-m addrtype --src-type LOCAL "
	toHost   = "-m addrtype --dst-type LOCAL "

	translated   = "-m conntrack --ctstate DNAT "
	untranslated = "-m conntrack ! --ctstate DNAT "
)

// rules collects the text of one chain.
type rules struct{ strings.Builder }

func (r *rules) add(parts ...string) {
	for _, part := range parts {
		r.WriteString(part)
	}
	r.WriteByte('\n')
}

// text drops the builder's spare room, as chains are kept for long.
func (r *rules) text() string { return strings.Clone(r.String()) }

func lines(each ...string) string { return strings.Join(each, "\n") + "\n" }

func from(r netip.Prefix) string { return rangeMatch("-s ", r) }
func to(r netip.Prefix) string   { return rangeMatch("-d ", r) }

func rangeMatch(flag string, r netip.Prefix) string {
	if r.Bits() <= 0 {
		return ""
	}
	return flag + r.String() + " "
}

func only(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

func protocolMatch(p services.Protocol) string { return "-p " + p.String() + " " }

func portMatch(p services.Protocol, first, last uint16) string {
	if last > first {
		// iptables-nft 1.8.8 stores "--dport lo:hi" in a form that makes older
		// versions, as in other programs' images, refuse the whole table.
		return protocolMatch(p) + "-m multiport --dports " + portRange(first, last) + " "
	}
	return protocolMatch(p) + "-m " + p.String() + " --dport " + portRange(first, last) + " "
}

func portRange(first, last uint16) string {
	if last > first {
		return strconv.Itoa(int(first)) + ":" + strconv.Itoa(int(last))
	}
	return strconv.Itoa(int(first))
}

// dialledRange matches what the client asked for, also after translation.
func dialledRange(r netip.Prefix) string {
	if r.Bits() <= 0 {
		return ""
	}
	return "-m conntrack " + originalDestination(r)
}

func originalDestination(r netip.Prefix) string {
	if r.IsSingleIP() {
		return "--ctorigdst " + r.Addr().String() + " "
	}
	return rangeMatch("--ctorigdst ", r)
}

// comment needs no escaping: validation leaves only letters, digits and '-' in names.
func comment(text string) string { return `-m comment --comment "` + text + `" ` }

// chance matches weight out of total packets. The kernel keeps a 31-bit
// fraction, which iptables-save prints with 11 digits.
func chance(weight, total int) string {
	if weight == total {
		return ""
	}
	const one = 1 << 31
	fraction := math.Round(float64(weight)/float64(total)*one) / one
	return "-m statistic --mode random --probability " + strconv.FormatFloat(fraction, 'f', 11, 64) + " "
}

func recent(family services.Family, action, list string) string {
	mask := "255.255.255.255"
	if family == services.IPv6 {
		mask = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"
	}
	return "-m recent " + action + " --name " + list + " --mask " + mask + " --rsource "
}
