package labtest

import (
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
)

// ManyClients has a pod send one datagram to an IPv4 service from each of n addresses of
// 100.64.0.0/10. They meet the node's nat rules, and end at its reverse-path filter.
func ManyClients(t testing.TB, pod *lab.Host, to string, n int) {
	t.Helper()
	at := netip.MustParseAddrPort(to)
	Check(t, pod.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		err = unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1)
		for from := netip.MustParseAddr("100.64.0.1"); n > 0 && err == nil; from, n = from.Next(), n-1 {
			source := unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: from.As4()})
			err = unix.Sendmsg(fd, []byte{0}, source, &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}, 0)
		}
		return errors.Join(err, unix.Close(fd))
	}))
}
