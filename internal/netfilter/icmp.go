package netfilter

import (
	"fmt"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// ICMP is an ICMP error of either family, in words.
type ICMP string

// The errors that programs tell apart.
const (
	Prohibited      ICMP = "administratively prohibited"
	PortUnreachable ICMP = "port unreachable"
	TooBig          ICMP = "packet too big"
	Redirect        ICMP = "redirect"
)

// ICMPError names the error with a type and a code.
func ICMPError(ipv6 bool, kind, code byte) ICMP {
	const v4, v6 = 0, 1 << 16
	number := int(kind)<<8 | int(code)
	if ipv6 {
		number |= v6
	}
	switch number {
	case v4 | 0x300, v6 | 0x100:
		return "network unreachable"
	case v4 | 0x301, v6 | 0x103:
		return "host unreachable"
	case v4 | 0x303, v6 | 0x104:
		return PortUnreachable
	case v4 | 0x304, v6 | 0x200:
		return TooBig
	case v4 | 0x309, v4 | 0x30a, v4 | 0x30d, v6 | 0x101, v6 | 0x105, v6 | 0x106:
		return Prohibited
	case v4 | 0xb00, v6 | 0x300:
		return "time exceeded"
	case v4 | 0x500, v4 | 0x501, v6 | 0x8900:
		return Redirect
	}
	return ICMP(fmt.Sprintf("type %d, code %d", kind, code))
}

// IsRejection reports whether the error is one that a firewall's REJECT sends.
func (e ICMP) IsRejection() bool { return e == Prohibited || e == PortUnreachable }

// ErrorQueue holds a copy of each socket of a net.Dialer, so that the ICMP error
// behind a failed dial can be read. The error number does not tell: CentOS's "host
// prohibited" has that of a host which is off, and a plain REJECT that of a closed port.
type ErrorQueue []int

// Control is for the dialer's field of that name. The dialer must open one socket at a time.
func (q *ErrorQueue) Control(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) {
		// One of the two fails on a socket of the other family.
		_ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_RECVERR, 1)
		_ = unix.SetsockoptInt(int(fd), unix.SOL_IPV6, unix.IPV6_RECVERR, 1)
		if twin, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0); err == nil {
			*q = append(*q, twin)
		}
	})
}

// Close closes the copies.
func (q *ErrorQueue) Close() {
	for _, fd := range *q {
		unix.Close(fd)
	}
}

// Read returns a queued error and who sent it, or nothing. Of several, a rejection wins.
func (q *ErrorQueue) Read() (found ICMP, sender netip.Addr) {
	control := make([]byte, 256)
	for _, fd := range *q {
		_, _, _, _, err := unix.Recvmsg(fd, nil, control, unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
		if err != nil || found.IsRejection() {
			continue
		}
		// A sock_extended_err has the origin, type and code at 4. The sender's sockaddr follows at 16.
		data := control[unix.CmsgLen(0):]
		ipv6 := data[4] == unix.SO_EE_ORIGIN_ICMP6
		found, sender = ICMPError(ipv6, data[5], data[6]), Addr(data[20:24])
		if ipv6 {
			sender = Addr(data[24:40])
		}
	}
	return found, sender
}
