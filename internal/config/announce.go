package config

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/internal/tomlvalue"
	"stillproxy/services"
)

// Announce are the settings of floating addresses.
type Announce struct {
	Addresses []netip.Prefix // sorted, and none within another; none: off
	Peers     []netip.Addr
	KeyFile   string // absolute; may be empty with a single peer
	Interface string // empty: the one whose subnet holds the address
	Port      uint16
	// Together lists groups of addresses that have one holder.
	Together [][]netip.Addr
	// RouteTable, unless zero, is the kernel table that gets a route for each address, in place of ARP and peers.
	RouteTable uint32
}

// Covers reports whether an address may be announced.
func (a Announce) Covers(addr netip.Addr) bool {
	i, starts := slices.BinarySearchFunc(a.Addresses, addr, func(r netip.Prefix, addr netip.Addr) int { return r.Addr().Compare(addr) })
	return starts || i > 0 && a.Addresses[i-1].Contains(addr)
}

const (
	defaultAnnouncePort = 7956
	maxPeers            = 16
)

var announceAdvice = tomlvalue.Advice{
	Aliases: map[string]string{
		"vip": "addresses", "vips": "addresses", "virtualipaddress": "addresses", "nodes": "peers", "unicastpeer": "peers",
		"key": "key_file", "secret": "key_file", "dev": "interface", "device": "interface",
		"vrrpsyncgroup": "together", "group": "together", "authpass": "key_file",
	},
	Guess:   true,
	Example: `an [announce] header, and below it addresses, peers and key_file`,
}

// setAnnounce reads the table. With any error, announcing is off.
func (r reader) setAnnounce(table tomlvalue.Value) {
	a := Announce{Port: defaultAnnouncePort}
	given := table.Read(&announceAdvice, tomlvalue.Fields{
		"addresses", tomlvalue.List(&a.Addresses, floatingRange),
		"peers", a.setPeers,
		"key_file", tomlvalue.One(&a.KeyFile, r.path),
		"interface", tomlvalue.One(&a.Interface, interfaceName),
		"port", &a.Port,
		"together", a.setTogether,
		"route_table", tomlvalue.One(&a.RouteTable, tomlvalue.Between[uint32](0, math.MaxInt32)),
	})
	listed := services.SortedRanges(a.Addresses)
	a.Addresses = nil
	for _, r := range listed {
		if !a.Covers(r.Addr()) {
			a.Addresses = append(a.Addresses, r)
		}
	}
	members := slices.Concat(a.Together...)
	outside := slices.IndexFunc(members, func(addr netip.Addr) bool { return !a.Covers(addr) })
	switch {
	case given.Failed():
		// With a part of the settings, this node would work against its peers.
	case !given.Has("addresses") && len(given) > 0:
		table.Fail(`[announce] has no addresses: list the external IPs that may be announced, such as addresses = ["10.0.0.100"]`)
	case len(a.Addresses) == 0:
	case outside >= 0:
		table.Fail("together has %s, which may not be announced: add it to addresses under [announce]", members[outside])
	case a.RouteTable >= unix.RT_TABLE_DEFAULT && a.RouteTable <= unix.RT_TABLE_LOCAL:
		table.Fail("route_table cannot be %d, as 253 to 255 are the kernel's default, main and local tables: "+
			"choose a free one, such as 115", a.RouteTable)
	case a.RouteTable != 0:
		r.Announce = a
	case len(a.Peers) == 0:
		table.Fail(`[announce] has no peers: list every node that may hold the addresses, this one too, such as peers = ["10.0.0.1", "10.0.0.2"]`)
	case len(a.Peers) > 1 && a.KeyFile == "":
		table.Fail(`[announce] has no key_file: name a file that holds the same secret text on every node, such as key_file = "announce.key"`)
	default:
		r.Announce = a
	}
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

func (a *Announce) setPeers(v tomlvalue.Value) {
	if count := len(v.Items()); count > maxPeers {
		v.Fail("peers has %d nodes: list at most %d", count, maxPeers)
		return
	}
	var seen []netip.Addr
	tomlvalue.List(&a.Peers, func(item tomlvalue.Value) (netip.Addr, error) {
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
	})(v)
}

func (a *Announce) setTogether(v tomlvalue.Value) {
	tomlvalue.List(&a.Together, func(item tomlvalue.Value) (group []netip.Addr, err error) {
		if len(item.Items()) < 2 {
			return nil, fmt.Errorf(`%s is not a group: write each as a list in the list, such as together = [["10.0.0.100", "10.1.0.100"]]`, item)
		}
		tomlvalue.List(&group, tomlvalue.Address)(item)
		return group, nil
	})(v)
}

func interfaceName(v tomlvalue.Value) (string, error) {
	name, err := tomlvalue.Text(v)
	if err != nil || name != "" && !deviceName.MatchString(name) {
		return "", fmt.Errorf(`%s is not an interface's name: write one such as "eth0"`, v)
	}
	return name, nil
}
