package config

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"

	"stillproxy/internal/tomlvalue"
	"stillproxy/services"
)

// The kernel allows more, but iptables reads + and ! in its own way.
var deviceName = regexp.MustCompile(`^\w[\w.-]{0,14}$`)

func isHost(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil || services.IsHostName(text) && strings.Trim(text, "0123456789.") != ""
}

var urlScheme = regexp.MustCompile(`^\s*([A-Za-z][\w+.-]{1,20})://`)

// RefuseURL returns an error if a path is a URL. It quotes only the scheme, as the rest may hold a password.
func RefuseURL(path string) error {
	if found := urlScheme.FindStringSubmatch(path); found != nil {
		return fmt.Errorf("%s://... is a URL, and stillproxy reads only local files: save the export as a file and give its path, "+
			"or let stillproxy-export.timer fetch it from etcd or the API server", found[1])
	}
	return nil
}

func (r reader) path(v tomlvalue.Value) (string, error) {
	path, err := tomlvalue.Text(v)
	switch {
	case err != nil:
		return "", err
	case path == "" || strings.ContainsFunc(path, unicode.IsControl):
		return "", fmt.Errorf("%s is not a path: give one, or remove the key for its default", v)
	case RefuseURL(path) != nil:
		return "", RefuseURL(path)
	case filepath.IsAbs(path):
		return filepath.Clean(path), nil
	}
	return filepath.Join(r.dir, path), nil
}

func bridge(v tomlvalue.Value) (string, error) {
	name, err := tomlvalue.Text(v)
	if word := strings.ToLower(name); word == "auto" || word == "none" {
		return word, nil
	}
	if err != nil || !deviceName.MatchString(name) {
		return "", fmt.Errorf(`%s is not a device name: write one such as "docker0", or "auto" or "none"`, v)
	}
	return name, nil
}

// nodeName takes "" for the host's name, as kube-proxy does.
func (r reader) nodeName(v tomlvalue.Value) (string, error) {
	name, err := tomlvalue.Text(v)
	if err != nil || name != "" && !services.IsHostName(name) {
		return "", fmt.Errorf(`%s is not a host name: write one such as "node-a"`, v)
	}
	return cmp.Or(strings.ToLower(name), r.NodeName), nil
}

func syncPeriod(v tomlvalue.Value) (time.Duration, error) {
	const shortest = 10 * time.Millisecond
	d, err := tomlvalue.ShortDuration(v)
	if err == nil && d < shortest {
		err = fmt.Errorf(`%s is too short: use at least %s, such as "30s"`, v, shortest)
	}
	return d, err
}

func durationOrOff(v tomlvalue.Value) (time.Duration, error) {
	if word := strings.ToLower(v.Peek()); word == "off" || word == "false" {
		return 0, nil
	}
	return tomlvalue.Duration(v)
}

func fraction(v tomlvalue.Value) (float64, error) {
	if f, err := strconv.ParseFloat(v.Peek(), 64); err == nil && f >= 0 && f <= 1 {
		return f, nil
	}
	return 0, fmt.Errorf("%s is not a share: use a number from 0 to 1, such as 0.5 for half", v)
}

func node(v tomlvalue.Value) (string, error) {
	text, _ := tomlvalue.Text(v)
	if address, err := tomlvalue.Address(v); err == nil {
		return address.String(), nil
	}
	host, port, err := net.SplitHostPort(text)
	if _, ok := tomlvalue.ParsePort(port); isHost(text) || err == nil && ok && isHost(host) {
		return text, nil
	}
	return "", cmp.Or(v.RangeForAddress(), fmt.Errorf(`%s is not a node's address: write one such as "10.0.0.1", "node-a" or "node-a:10256"`, v))
}

// listenAddress returns a converter that takes a missing host or port from the
// usual address, as kube-proxy's flags do.
func listenAddress(usual string) func(tomlvalue.Value) (string, error) {
	return func(v tomlvalue.Value) (string, error) {
		host, port, _ := strings.Cut(usual, ":")
		if text, err := tomlvalue.Text(v); err == nil && text == "" {
			return "", nil
		}
		if address, err := tomlvalue.Address(v); err == nil {
			host = address.String()
		} else if _, ok := tomlvalue.ParsePort(v.Peek()); ok {
			port = v.Peek()
		} else {
			host, port, _ = net.SplitHostPort(v.Peek())
		}
		number, err := strconv.ParseUint(port, 10, 16)
		if err != nil || host != "" && !isHost(host) {
			return "", cmp.Or(v.RangeForAddress(), fmt.Errorf(`%s is not an address to listen on: write one such as %q, or "" for none`, v, usual))
		}
		return net.JoinHostPort(host, strconv.FormatUint(number, 10)), nil
	}
}

func dnsAddress(v tomlvalue.Value, seen *[2]bool) (netip.Addr, error) {
	address, err := tomlvalue.Address(v)
	family := services.FamilyOf(address)
	switch {
	case err != nil:
		return address, err
	case !address.IsGlobalUnicast() && !address.IsLinkLocalUnicast() || address.Is4In6() || address.Zone() != "":
		return address, fmt.Errorf("pods cannot ask %s: use a free address in the service range", v)
	case seen[family]:
		return address, fmt.Errorf("%s is a second %s address: keep one for each family", v, family)
	}
	seen[family] = true
	return address, nil
}

func domain(v tomlvalue.Value) (string, error) {
	name, err := tomlvalue.Text(v)
	if name = strings.Trim(name, "."); err != nil || !services.IsHostName(name) {
		return "", fmt.Errorf(`%s is not a domain: write one such as "cluster.local"`, v)
	}
	return strings.ToLower(name), nil
}

func upstream(v tomlvalue.Value) (netip.AddrPort, error) {
	at, err := tomlvalue.AddressPort(v)
	if err == nil && (at.Addr().IsUnspecified() || at.Addr().IsMulticast()) {
		err = fmt.Errorf("%s is no server's address: give that of a DNS server", v)
	}
	return netip.AddrPortFrom(at.Addr().Unmap(), cmp.Or(at.Port(), 53)), err
}

func ttl(v tomlvalue.Value) (time.Duration, error) {
	d, err := tomlvalue.Duration(v)
	if err == nil && (d%time.Second != 0 || d > 24*time.Hour) {
		err = fmt.Errorf("%s is not valid: use whole seconds, from 0s to 24h", v)
	}
	return d, err
}
