package nodes

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"stillproxy/services"
)

const defaultPort = "10256"

// Target is a node to ask.
type Target struct {
	Name    string // what the sources call it, if anything
	Address string // "host:port"
}

var hostName = regexp.MustCompile(`^[a-z0-9_]([a-z0-9_.-]{0,252})$`)

// Parse reads addresses written as "host" or "host:port", and drops repeats.
func Parse(addresses []string) ([]Target, error) {
	var targets []Target
	var errs []error
	seen := map[string]bool{}
	for _, text := range addresses {
		address, ok := withPort(strings.TrimSpace(text))
		switch {
		case !ok:
			errs = append(errs, fmt.Errorf("%.80q is not a node's address: write one such as node-a, 10.0.0.1:10256 or [fd00::1]:10256", text))
		case !seen[address]:
			seen[address] = true
			targets = append(targets, Target{Address: address})
		}
	}
	return targets, errors.Join(errs...)
}

func withPort(text string) (string, bool) {
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(text, "["), "]"), defaultPort
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return "", false
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		return netip.AddrPortFrom(addr, uint16(number)).String(), true
	}
	host = strings.ToLower(host)
	return host + ":" + strconv.FormatUint(number, 10), hostName.MatchString(host)
}

// Recorded returns the nodes that the sources record, without repeats.
func Recorded(list []services.Node) []Target {
	var targets []Target
	seen := map[netip.Addr]bool{}
	for _, n := range list {
		if n.Address.IsValid() && !seen[n.Address] {
			seen[n.Address] = true
			targets = append(targets, Target{n.Name, net.JoinHostPort(n.Address.String(), defaultPort)})
		}
	}
	return targets
}
