package nodes

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"stillproxy/internal/netfilter"
)

var errFirewall = errors.New("rejected by a firewall")

// dial connects, and tells a firewall's rejection from other failures.
func dial(ctx context.Context, network, address string) (net.Conn, error) {
	var queue netfilter.ErrorQueue
	defer queue.Close()
	// With no fallback, a name's addresses are tried one after the other.
	dialer := net.Dialer{FallbackDelay: -1, Control: queue.Control}
	conn, err := dialer.DialContext(ctx, network, address)
	if err == nil {
		return conn, nil
	}
	icmp, _ := queue.Read()
	if icmp.IsRejection() || errors.Is(err, syscall.EACCES) ||
		icmp == "" && errors.Is(err, syscall.EHOSTUNREACH) && prohibitsUDP(ctx, address) {
		return nil, errFirewall
	}
	return nil, err
}

// prohibitsUDP is for kernels before 5.8, which keep the ICMP message only for
// datagrams. A firewall's last rule rejects those alike.
func prohibitsUDP(ctx context.Context, address string) bool {
	var queue netfilter.ErrorQueue
	defer queue.Close()
	dialer := net.Dialer{Control: queue.Control}
	conn, err := dialer.DialContext(ctx, "udp", address)
	if err != nil {
		return false
	}
	defer conn.Close()
	if _, err := conn.Write([]byte{0}); err == nil {
		_ = conn.SetDeadline(time.Now().Add(500 * time.Millisecond))
		_, _ = conn.Read(make([]byte, 1)) // until the error comes
	}
	icmp, _ := queue.Read()
	return icmp == netfilter.Prohibited
}
