package lab

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ndp"
)

// WhoHas asks the host's LAN for an address, by ARP or NDP. It returns the MAC addresses that answer, sorted.
func (h *Host) WhoHas(addr netip.Addr) (macs []string, err error) {
	err = h.Do(func() (err error) { macs, err = whoHas(addr); return err })
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, err
	}
	slices.Sort(macs)
	return slices.Compact(macs), nil
}

// whoHas asks once, and collects MAC addresses until its deadline.
func whoHas(addr netip.Addr) (macs []string, err error) {
	uplink, err := net.InterfaceByName(Uplink)
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(200 * time.Millisecond)
	if addr.Is4() {
		client, err := arp.Dial(uplink)
		if err != nil {
			return nil, err
		}
		defer client.Close()
		for err = errors.Join(client.SetDeadline(deadline), client.Request(addr)); err == nil; {
			var p *arp.Packet
			if p, _, err = client.Read(); err == nil && p.Operation == arp.OperationReply && p.SenderIP == addr {
				macs = append(macs, p.SenderHardwareAddr.String())
			}
		}
		return macs, err
	}
	conn, _, err := ndp.Listen(uplink, ndp.LinkLocal)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	group, _ := ndp.SolicitedNodeMulticast(addr)
	question := &ndp.NeighborSolicitation{TargetAddress: addr, Options: []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Source, Addr: uplink.HardwareAddr}}}
	for err = errors.Join(conn.SetDeadline(deadline), conn.WriteTo(question, nil, group)); err == nil; {
		var m ndp.Message
		m, _, _, err = conn.ReadFrom()
		if a, ok := m.(*ndp.NeighborAdvertisement); ok && a.TargetAddress == addr && len(a.Options) > 0 {
			macs = append(macs, a.Options[0].(*ndp.LinkLayerAddress).Addr.String())
		}
	}
	return macs, err
}
