package health

import (
	"context"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
)

// portLife bounds the use of one source port. A conntrack entry that is kept
// alive also keeps its NAT decision, which may be why there is no answer.
const portLife = 2 * time.Minute

// sourcePort lets successive probes of a target share one conntrack entry. An
// unanswered SYN stays there for 120 s and a UDP exchange for 30 s, so a new
// port each time would fill the table.
type sourcePort struct {
	keep   bool // false: the kernel picks a port when connecting
	number int
	chosen time.Time
}

// dial opens the socket of one probe.
func dial(ctx context.Context, network string, to netip.AddrPort, deadline time.Time, port *sourcePort) (net.Conn, error) {
	dialer := net.Dialer{Deadline: deadline, KeepAlive: -1, Control: func(_, _ string, raw syscall.RawConn) (err error) {
		if failed := raw.Control(func(fd uintptr) { err = port.prepare(int(fd), to.Addr().Is4()) }); failed != nil {
			return failed
		}
		return err
	}}
	port.keep = port.keep || network == "udp"
	conn, err := dialer.DialContext(ctx, network, to.String())
	// A TCP connection that was made ends in a reset and soon leaves the table.
	// Its port is not used again, as firewalls on the way may take that amiss.
	port.keep = err != nil || network == "udp"
	return conn, err
}

func (p *sourcePort) prepare(fd int, ipv4 bool) error {
	// Closing then sends a reset: no TIME_WAIT, and 10 s in conntrack for 120.
	if err := syscall.SetsockoptLinger(fd, syscall.SOL_SOCKET, syscall.SO_LINGER, &syscall.Linger{Onoff: 1}); err != nil {
		return os.NewSyscallError("setsockopt", err)
	}
	if !p.keep {
		p.number = 0
		return nil
	}
	// Between two probes the kernel may give the port to another target.
	if err := syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1); err != nil {
		return os.NewSyscallError("setsockopt", err)
	}
	if p.number != 0 && time.Since(p.chosen) < portLife && bind(fd, ipv4, p.number) == nil {
		return nil
	}
	if err := bind(fd, ipv4, 0); err != nil {
		return err
	}
	local, err := syscall.Getsockname(fd)
	switch local := local.(type) {
	case *syscall.SockaddrInet4:
		p.number = local.Port
	case *syscall.SockaddrInet6:
		p.number = local.Port
	}
	p.chosen = time.Now()
	return os.NewSyscallError("getsockname", err)
}

func bind(fd int, ipv4 bool, port int) error {
	if ipv4 {
		return os.NewSyscallError("bind", syscall.Bind(fd, &syscall.SockaddrInet4{Port: port}))
	}
	return os.NewSyscallError("bind", syscall.Bind(fd, &syscall.SockaddrInet6{Port: port}))
}
