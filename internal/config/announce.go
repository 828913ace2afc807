package config

import (
	"fmt"
	"net/netip"
	"slices"

	"stillproxy/internal/tomlvalue"
)

// Announce are the settings of floating addresses.
type Announce struct {
	Addresses []netip.Prefix // none: off
	Peers     []netip.Addr
	KeyFile   string // absolute; may be empty with a single peer
	Interface string // empty: the one whose subnet holds the address
	Port      uint16
}

const (
	defaultAnnouncePort = 7956
	maxPeers            = 16
)

var announceKeys = tomlvalue.Keys{
	Known: []string{"addresses", "peers", "key_file", "interface", "port"},
	Aliases: map[string]string{
		"vip": "addresses", "vips": "addresses", "virtualipaddress": "addresses", "nodes": "peers", "unicastpeer": "peers",
		"key": "key_file", "secret": "key_file", "dev": "interface", "device": "interface",
	},
	Guess:   true,
	Example: `an [announce] header, and below it addresses, peers and key_file`,
}

// announce reads the table. With any error, announcing is off.
func (r reader) announce(table tomlvalue.Value) Announce {
	a, valid, given := Announce{Port: defaultAnnouncePort}, true, map[string]bool{}
	table.Fields(&announceKeys, func(v tomlvalue.Value) {
		given[v.Key] = true
		switch v.Key {
		case "addresses":
			valid = tomlvalue.SetList(&a.Addresses, v, floatingRange) && valid
		case "peers":
			valid = setPeers(&a.Peers, v) && valid
		case "key_file":
			valid = tomlvalue.Set(&a.KeyFile, v, r.path) && valid
		case "interface":
			valid = tomlvalue.Set(&a.Interface, v, interfaceName) && valid
		case "port":
			valid = tomlvalue.Set(&a.Port, v, tomlvalue.Port) && valid
		}
	})
	switch {
	case !valid:
		// With a part of the settings, this node would work against its peers.
	case !given["addresses"] && len(given) > 0:
		table.Fail(`[announce] has no addresses: list the external IPs that may be announced, such as addresses = ["10.0.0.100"]`)
	case len(a.Addresses) == 0:
	case len(a.Peers) == 0:
		table.Fail(`[announce] has no peers: list every node that may hold the addresses, this one too, such as peers = ["10.0.0.1", "10.0.0.2"]`)
	case len(a.Peers) > 1 && a.KeyFile == "":
		table.Fail(`[announce] has no key_file: name a file that holds the same secret text on every node, such as key_file = "announce.key"`)
	default:
		return a
	}
	return Announce{}
}

func floatingRange(v tomlvalue.Value) (netip.Prefix, error) {
	r, err := tomlvalue.Range(v)
	switch typed, _ := netip.ParsePrefix(v.Peek()); {
	case err != nil:
	case typed.IsValid() && typed != r:
		// keepalived's spelling of one address, which here would be a whole subnet.
		err = fmt.Errorf("%s is neither one address nor a range: write %q for the address, or %q for the range", v, typed.Addr(), r)
	case r.Bits() > 0 && !onLAN(r.Addr()):
		err = fmt.Errorf("%s cannot be announced: use free addresses of the nodes' LAN", v)
	}
	return r, err
}

func onLAN(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() && !addr.Is4In6() && addr.Zone() == ""
}

func setPeers(peers *[]netip.Addr, v tomlvalue.Value) bool {
	if v.Len() > maxPeers {
		v.Fail("peers has %d nodes: list at most %d", v.Len(), maxPeers)
		return false
	}
	var seen []netip.Addr
	return tomlvalue.SetList(peers, v, func(item tomlvalue.Value) (netip.Addr, error) {
		addr, err := tomlvalue.Address(item)
		switch {
		case err != nil:
		case !onLAN(addr):
			err = fmt.Errorf("other nodes cannot reach %s: give the node's address on the LAN", item)
		case slices.Contains(seen, addr):
			err = fmt.Errorf("%s is listed twice: keep one", item)
		case len(seen) > 0 && seen[0].Is4() != addr.Is4():
			err = fmt.Errorf("%s is not of the first peer's family: list each node once, all by IPv4 or all by IPv6; either serves addresses of both", item)
		default:
			seen = append(seen, addr)
		}
		return addr, err
	})
}

func interfaceName(v tomlvalue.Value) (string, error) {
	name, err := tomlvalue.Text(v)
	if err != nil || name != "" && !deviceName.MatchString(name) {
		return "", fmt.Errorf(`%s is not an interface's name: write one such as "eth0"`, v)
	}
	return name, nil
}
