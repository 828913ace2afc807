package tomlvalue

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Text reads a string.
func Text(v Value) (string, error) {
	switch {
	case !v.isText():
		return "", fmt.Errorf("%s is not text: write one value, in quotes", v)
	case strings.ContainsRune(v.Peek(), utf8.RuneError):
		return "", errors.New(notUTF8)
	}
	return strings.Clone(v.Peek()), nil
}

// Verbatim reads a string, and keeps the white space at its ends.
func Verbatim(v Value) (string, error) {
	_, err := Text(v)
	return strings.Clone(v.node.text), err
}

// Bool reads true or false.
func Bool(v Value) (bool, error) {
	text := v.Peek()
	if set := strings.EqualFold(text, "true"); set || strings.EqualFold(text, "false") {
		return set, nil
	}
	return false, fmt.Errorf("%s is neither true nor false: write one of them", v)
}

// Between returns a converter for whole numbers from least to most.
func Between[T ~int | ~uint8 | ~uint16 | ~uint32](least, most T) func(Value) (T, error) {
	return func(v Value) (T, error) {
		n, err := strconv.Atoi(v.Peek())
		if err != nil || n < int(least) || n > int(most) {
			return 0, fmt.Errorf("%s is not valid: use a whole number from %d to %d", v, least, most)
		}
		return T(n), nil
	}
}

// Port reads a port's number.
func Port(v Value) (uint16, error) {
	if port, ok := ParsePort(v.Peek()); ok {
		return port, nil
	}
	return 0, fmt.Errorf("%s is not a port: use a number from 1 to 65535", v)
}

// ParsePort reads a number from 1 to 65535.
func ParsePort(text string) (uint16, bool) {
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 16)
	return uint16(n), err == nil && n > 0
}

// Address reads an IP address.
func Address(v Value) (netip.Addr, error) {
	text := v.Peek()
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		text = text[1 : len(text)-1]
	}
	address, err := netip.ParseAddr(text)
	if err != nil {
		return netip.Addr{}, cmp.Or(v.RangeForAddress(), v.notAddress("an IP address", `"10.0.0.1" or "fd00::1"`, err))
	}
	return address, nil
}

// AddressPort reads "ip", "ip:port" or "[ip6]:port". The first gives port zero.
func AddressPort(v Value) (netip.AddrPort, error) {
	text := v.Peek()
	colon := strings.LastIndexByte(text, ':')
	if colon < 0 || strings.IndexByte(text, ':') != colon && !strings.Contains(text, "]:") {
		address, err := Address(v)
		return netip.AddrPortFrom(address, 0), err
	}
	address, err := Address(v.withText(v.node.kind, text[:colon]))
	if err != nil {
		return netip.AddrPort{}, err
	}
	port, ok := ParsePort(text[colon+1:])
	if !ok {
		return netip.AddrPort{}, cmp.Or(v.RangeForAddress(), v.notAddress("an address with a port from 1 to 65535", `"10.0.0.1:8080" or "[fd00::1]:8080"`, nil))
	}
	return netip.AddrPortFrom(address, port), nil
}

// Range reads an address range, and drops its host bits. A bare address is a
// range of one.
func Range(v Value) (netip.Prefix, error) {
	text := v.Peek()
	r, err := netip.ParsePrefix(text)
	if !strings.ContainsAny(text, "/%") {
		var address netip.Addr
		address, err = netip.ParseAddr(text)
		r = netip.PrefixFrom(address, address.BitLen())
	}
	if err != nil || r.Addr().Is4In6() {
		return netip.Prefix{}, v.notAddress("an address range", `"10.0.0.0/8" or "fd00::/64"`, err)
	}
	return r.Masked(), nil
}

var withPrefixLength = regexp.MustCompile(`^\[?[[:xdigit:]]*[.:][[:xdigit:].:\]]+(/[\d.]{1,15})\]?(:\d+)?$`)

// RangeForAddress returns an error for an address as "ip addr" prints it, such
// as 10.0.0.5/24, and nil for any other value.
func (v Value) RangeForAddress() error {
	match := withPrefixLength.FindStringSubmatch(v.Peek())
	if match == nil {
		return nil
	}
	return fmt.Errorf("%s is a range (CIDR), not an IP address: give one host's address, without the prefix length %s", v, match[1])
}

func (v Value) notAddress(what, example string, cause error) error {
	fix := "write one such as " + example
	switch text := v.Peek(); {
	case strings.ContainsAny(text, ", "):
		fix += `, and several as a list: ["a", "b"]`
	case cause != nil && strings.Contains(cause.Error(), "leading zero"):
		fix = "remove the leading zeros, which some programs read as octal"
	case !strings.Contains(text, ":") && strings.ContainsAny(text, "abcdefghijklmnopqrstuvwxyz"):
		fix += "; host names are not looked up"
	}
	return fmt.Errorf("%s is not %s: %s", v, what, fix)
}
