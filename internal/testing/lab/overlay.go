package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A member is a node on the overlay, with the pod subnets that it holds.
type member struct {
	host            *Host
	subnet, subnet6 netip.Prefix
	vxlan           *netlink.Vxlan
}

func (m *member) gateway() dualStack {
	return nth(m.subnet, m.subnet6, m.subnet.Addr().As4()[3]+1)
}

func (l *Lab) member(node *Host) (*member, error) {
	for _, m := range l.members {
		if m.host == node {
			return m, nil
		}
	}
	return nil, fmt.Errorf("%s is not a node", node.Name)
}

// joinOverlay gives a node the next /26, and sets up what flannel's VXLAN back end would.
func (l *Lab) joinOverlay(h *Host) (*member, error) {
	offset := 64 * (len(l.members) + 1)
	m := &member{
		host:    h,
		subnet:  netip.MustParsePrefix(fmt.Sprintf("172.20.%d.%d/26", 10+offset/256, offset%256)),
		subnet6: netip.MustParsePrefix(fmt.Sprintf("fd00:20:%d::/64", offset)),
		vxlan:   &netlink.Vxlan{LinkAttrs: linkAttrs(Overlay), VxlanId: 1, Port: 8472, SrcAddr: h.IP.AsSlice()},
	}
	m.vxlan.MTU, m.vxlan.HardwareAddr = overlayMTU, randomMAC()
	err := inTurn(
		func() error { return h.SetSysctls("net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1") },
		func() error { return h.Netlink.LinkAdd(m.vxlan) },
		func() error { return h.raise(Overlay, netip.PrefixFrom(m.subnet.Addr(), 32)) },
	)
	if err != nil {
		return nil, fmt.Errorf("%s: joining the overlay: %w", h.Name, err)
	}
	for _, peer := range l.members {
		if err := errors.Join(m.learn(peer), peer.learn(m)); err != nil {
			return nil, fmt.Errorf("joining %s to %s: %w", h.Name, peer.host.Name, err)
		}
	}
	l.members = append(l.members, m)
	if !l.opts.OverlayMasquerade {
		return m, nil
	}
	pods := PodRange.String()
	return m, h.Run("iptables", "-t", "nat", "-A", "POSTROUTING", "-s", pods, "!", "-d", pods, "-j", "MASQUERADE")
}

// learn adds the neighbour, forwarding entry and routes that lead to a peer's pods.
func (m *member) learn(peer *member) error {
	nl, link := m.host.Netlink, m.vxlan.Index
	mac, next := peer.vxlan.HardwareAddr, net.IP(peer.subnet.Addr().AsSlice())
	return errors.Join(
		nl.NeighSet(&netlink.Neigh{LinkIndex: link, State: netlink.NUD_PERMANENT, IP: next, HardwareAddr: mac}),
		nl.NeighSet(&netlink.Neigh{
			LinkIndex: link, State: netlink.NUD_PERMANENT, Family: unix.AF_BRIDGE, Flags: netlink.NTF_SELF,
			IP: peer.host.IP.AsSlice(), HardwareAddr: mac,
		}),
		nl.RouteAdd(&netlink.Route{LinkIndex: link, Dst: ipNet(peer.subnet), Gw: next, Flags: int(netlink.FLAG_ONLINK)}),
		m.host.AddRoute(peer.subnet6, peer.host.IP6),
	)
}

// WriteFlannelEnv writes a node's subnet.env as flannel does. Until then the file is missing.
func (l *Lab) WriteFlannelEnv(node *Host) error {
	m, err := l.member(node)
	if err != nil {
		return err
	}
	text := fmt.Sprintf("FLANNEL_NETWORK=%s\nFLANNEL_SUBNET=%s\nFLANNEL_MTU=%d\nFLANNEL_IPMASQ=%t\n",
		PodRange, m.gateway().v4, overlayMTU, l.opts.OverlayMasquerade)
	return replaceFile(node.FlannelEnv(), []byte(text), 0o644)
}
