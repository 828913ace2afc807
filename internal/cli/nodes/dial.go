package nodes

import (
	"context"
	"errors"
	"net"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

var errFirewall = errors.New("rejected by a firewall")

// dial connects, and tells a firewall's rejection from the rest. The error
// number cannot: CentOS's "host prohibited" has that of a host which is off,
// and iptables' plain REJECT that of a closed port. The ICMP message can.
func dial(ctx context.Context, network, address string) (net.Conn, error) {
	var errs errorQueue
	defer errs.close()
	conn, err := errs.dialer().DialContext(ctx, network, address)
	if err == nil {
		return conn, nil
	}
	switch message := errs.read(); {
	case message == prohibited, message == portUnreachable, errors.Is(err, syscall.EACCES):
		return nil, errFirewall
	case message == noMessage && errors.Is(err, syscall.EHOSTUNREACH) && prohibitsUDP(ctx, address):
		return nil, errFirewall
	}
	return nil, err
}

// prohibitsUDP is for kernels before 5.8, which keep the ICMP message only for
// datagrams. A firewall's last rule rejects those alike.
func prohibitsUDP(ctx context.Context, address string) bool {
	var errs errorQueue
	defer errs.close()
	conn, err := errs.dialer().DialContext(ctx, "udp", address)
	if err != nil {
		return false
	}
	defer conn.Close()
	if _, err := conn.Write([]byte{0}); err == nil {
		_ = conn.SetDeadline(time.Now().Add(500 * time.Millisecond))
		_, _ = conn.Read(make([]byte, 1)) // until the error comes
	}
	return errs.read() == prohibited
}

type icmpMessage uint8

const (
	noMessage icmpMessage = iota
	otherMessage
	prohibited
	portUnreachable
)

// errorQueue holds on to a dialer's sockets, which it closes when they fail,
// so that the ICMP errors queued on them can be read.
type errorQueue struct{ fds []int }

func (q *errorQueue) dialer() *net.Dialer {
	// With no fallback, a name's addresses are tried one after the other.
	return &net.Dialer{FallbackDelay: -1, Control: func(network, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			level, option := unix.SOL_IP, unix.IP_RECVERR
			if network[len(network)-1] == '6' {
				level, option = unix.SOL_IPV6, unix.IPV6_RECVERR
			}
			if unix.SetsockoptInt(int(fd), level, option, 1) != nil {
				return
			}
			if twin, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0); err == nil {
				q.fds = append(q.fds, twin)
			}
		})
	}}
}

func (q *errorQueue) close() {
	for _, fd := range q.fds {
		unix.Close(fd)
	}
}

// read returns the most telling of the queued messages.
func (q *errorQueue) read() (found icmpMessage) {
	control := make([]byte, 256)
	for _, fd := range q.fds {
		_, n, _, _, err := unix.Recvmsg(fd, make([]byte, 1), control, unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
		if err == nil && n >= unix.CmsgLen(8) {
			// struct sock_extended_err: the error number, origin, type and code.
			data := control[unix.CmsgLen(0):]
			found = max(found, classify(data[4], data[5], data[6]))
		}
	}
	return found
}

func classify(origin, kind, code byte) icmpMessage {
	unreachable4 := origin == unix.SO_EE_ORIGIN_ICMP && kind == 3
	unreachable6 := origin == unix.SO_EE_ORIGIN_ICMP6 && kind == 1
	switch {
	case unreachable4 && slices.Contains([]byte{9, 10, 13}, code), unreachable6 && slices.Contains([]byte{1, 5, 6}, code):
		return prohibited
	case unreachable4 && code == 3, unreachable6 && code == 4:
		return portUnreachable
	}
	return otherMessage
}
