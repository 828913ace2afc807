package route

import (
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
)

// Neighbour is an address as seen from one link.
type Neighbour struct {
	Link *Link
	Addr netip.Addr
}

// Neighbours is the kernel's ARP and NDP entries, and the forwarding entries of its bridges and VXLAN links.
type Neighbours struct {
	entries    map[Neighbour]netlink.Neigh
	forwarding map[string][]netlink.Neigh // by hardware address
	// Err is set where the tables may not be whole.
	Err error
}

// ReadNeighbours reads those of the links.
func (all Links) ReadNeighbours() *Neighbours {
	n := &Neighbours{entries: map[Neighbour]netlink.Neigh{}, forwarding: map[string][]netlink.Neigh{}}
	for _, family := range []int{unix.AF_UNSPEC, unix.AF_BRIDGE} {
		entries, err := wholeDump(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, family) })
		if err != nil {
			n.Err = err
		}
		for _, e := range entries {
			if mac := string(e.HardwareAddr); family == unix.AF_BRIDGE {
				n.forwarding[mac] = append(n.forwarding[mac], e)
			} else {
				n.entries[Neighbour{all.Link(e.LinkIndex), netfilter.Addr(e.IP)}] = e
			}
		}
	}
	return n
}

// Knows reports whether the host has lately had a packet for the neighbour.
func (n *Neighbours) Knows(at Neighbour) bool { return n.entries[at].State != unix.NUD_NONE }

// MAC returns the neighbour's hardware address, or nil.
func (n *Neighbours) MAC(at Neighbour) []byte { return n.entries[at].HardwareAddr }

// Port returns the port of a bridge that the neighbour was last seen behind, or nil.
func (n *Neighbours) Port(at Neighbour) *Link {
	for _, e := range n.forwarding[string(n.MAC(at))] {
		if e.MasterIndex == at.Link.Index {
			return at.Link.Ports.Link(e.LinkIndex)
		}
	}
	return nil
}

// FarEnd returns the machine to which a VXLAN link sends a hardware address, if any.
func (n *Neighbours) FarEnd(l *Link, mac []byte) netip.Addr {
	for _, e := range n.forwarding[string(mac)] {
		if e.LinkIndex == l.Index && e.IP != nil {
			return netfilter.Addr(e.IP)
		}
	}
	return netip.Addr{}
}

// Silent has the kernel ask for the neighbours, as it does before it sends to
// them, and returns those that give no answer in time. Unlike a packet socket's
// question, the kernel's meets the host's firewall.
func (all Links) Silent(asked []Neighbour, limit time.Duration) (silent []Neighbour) {
	const answered = unix.NUD_REACHABLE | unix.NUD_PERMANENT | unix.NUD_NOARP
	silent = slices.Clone(asked)
	for began, first := time.Now(), true; ; first = false {
		n := all.ReadNeighbours()
		silent = slices.DeleteFunc(silent, func(at Neighbour) bool {
			e := n.entries[at]
			switch {
			case e.State&answered != 0 && (!first || e.State != unix.NUD_REACHABLE), e.Flags&netlink.NTF_EXT_LEARNED != 0:
				return true
			case e.State == unix.NUD_NONE || e.State == unix.NUD_FAILED:
				e = netlink.Neigh{LinkIndex: at.Link.Index, IP: at.Addr.AsSlice(), Flags: netlink.NTF_USE}
			case first && e.State != unix.NUD_INCOMPLETE:
				e.State = unix.NUD_PROBE // Packets still go to the known address meanwhile.
			default:
				return false
			}
			return netlink.NeighSet(&e) != nil // One that cannot be asked is not silent.
		})
		if len(silent) == 0 || time.Since(began) > limit {
			return silent
		}
		time.Sleep(max(5*time.Millisecond, time.Since(began)/4))
	}
}
