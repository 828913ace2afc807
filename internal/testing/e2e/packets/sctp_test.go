package packets

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// Many kernels have SCTP in netfilter but no SCTP sockets, so the test speaks it over raw ones.
func TestSCTPClientMovesWithItsEndpoint(t *testing.T) {
	eachCluster(t, func(t *testing.T, c cluster) {
		service := func(endpoint string) string {
			return `
				[services.signalling]
				cluster_ip = [$1]
				ports = [{ port = 2905, target_port = 3905, protocol = "sctp" }]
				endpoints = [` + endpoint + "]"
		}
		c.serve(c.NodeA, service("$b1"))
		labtest.Check(t, c.NodeA.SetSysctls("net.netfilter.nf_conntrack_sctp_timeout_closed=900"))
		for _, endpoint := range []*lab.Host{c.B1, c.B2} {
			c.change(c.NodeA, service("$"+endpoint.Name))
			labtest.Check(t,
				sctpArrives(c.A1, endpoint, "ip4:132", "172.21.1.1"),
				sctpArrives(c.A1, endpoint, "ip6:132", "fd00:21::1"))
		}
	})
}

// sctpArrives sends an INIT chunk, always from the same port, which must reach the endpoint's port 3905.
func sctpArrives(client, endpoint *lab.Host, network, address string) error {
	receiver, err := endpoint.ListenPacket(network, "")
	if err != nil {
		return err
	}
	defer receiver.Close()
	sender, err := client.ListenPacket(network, "")
	if err != nil {
		return err
	}
	defer sender.Close()

	packet := []byte{
		0x9c, 0x40, 0x0b, 0x59, 0, 0, 0, 0, 0, 0, 0, 0, // ports 40000 and 2905, tag, checksum
		1, 0, 0, 20, 0, 0, 0, 7, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, // INIT: tag, window, streams, sequence number
	}
	binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
	if _, err := sender.WriteTo(packet, &net.IPAddr{IP: net.ParseIP(address)}); err != nil {
		return err
	}
	if err := receiver.SetDeadline(time.Now().Add(10 * time.Second)); err != nil {
		return err
	}
	received := make([]byte, 1500)
	if _, _, err := receiver.ReadFrom(received); err != nil {
		return fmt.Errorf("SCTP to %s did not reach %s: %w", address, endpoint.Name, err)
	}
	if port := binary.BigEndian.Uint16(received[2:]); port != 3905 {
		return fmt.Errorf("SCTP to %s reached port %d of %s", address, port, endpoint.Name)
	}
	return nil
}
