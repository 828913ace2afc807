package netfilter

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A transaction is one datagram. The buffer takes memory only as it fills.
const sendRoom = 1<<30 - 1

// Take empties a batch, and returns its messages without those that begin and end a transaction.
//
// The library only encodes. Its own socket code calls select, which panics on a
// descriptor above 1023, so no Conn may be flushed or asked a question elsewhere.
func Take(batch *nftables.Conn) (queued []netlink.Message, _ error) {
	// This is the library's one way to hand its messages over.
	batch.TestDial = func(messages []netlink.Message) ([]netlink.Message, error) {
		if len(messages) > 0 {
			queued = messages[1 : len(messages)-1]
		}
		return nil, nil
	}
	err := batch.Flush()
	return queued, err
}

// Commit sends some messages and then a batch as one transaction.
func (s Socket) Commit(batch *nftables.Conn, first ...netlink.Message) error {
	rest, err := Take(batch)
	if err != nil || len(first)+len(rest) == 0 {
		return err
	}
	return s.Send(slices.Concat(first, rest)...)
}

// Send writes messages as one transaction, and returns the kernel's first error.
func (s Socket) Send(messages ...netlink.Message) error {
	mark := func(kind netlink.HeaderType) []netlink.Message {
		return []netlink.Message{{Header: netlink.Header{Type: kind}, Data: []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}}}
	}
	var parts [][]byte
	for _, m := range slices.Concat(mark(unix.NFNL_MSG_BATCH_BEGIN), messages, mark(unix.NFNL_MSG_BATCH_END)) {
		// The library asks for an echo of every rule, and the kernel would hold 8 kB for each.
		m.Header.Flags = m.Header.Flags&^netlink.Echo | netlink.Request
		m.Header.Length = uint32(unix.NLMSG_HDRLEN + len(m.Data))
		header, _ := binary.Append(nil, binary.NativeEndian, m.Header)
		parts = append(parts, header, m.Data)
	}
	datagram := slices.Concat(parts...)
	s.Socket.Lock()
	defer s.Socket.Unlock()
	fd := s.Socket.GetFd()
	// A user namespace may not force the size, and then gets an error for a large write.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, sendRoom)
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendRoom)
	if err := unix.Sendto(fd, datagram, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	return firstError(fd)
}

// firstError empties a socket. The kernel has queued all its answers before a send returns.
func firstError(fd int) error {
	var first, overflow error
	// Each answer is a datagram that starts with a header and an error number. The rest is cut off.
	var answer [unix.NLMSG_HDRLEN + 4]byte
	for {
		_, _, err := unix.Recvfrom(fd, answer[:], unix.MSG_DONTWAIT)
		kind := binary.NativeEndian.Uint16(answer[4:])
		code := int32(binary.NativeEndian.Uint32(answer[unix.NLMSG_HDRLEN:]))
		switch {
		case errors.Is(err, unix.EAGAIN):
			return cmp.Or(first, overflow)
		case errors.Is(err, unix.ENOBUFS):
			overflow = err // more errors than fit; the earliest are still queued
		case err != nil:
			return err
		case first == nil && kind == unix.NLMSG_ERROR && code != 0:
			first = unix.Errno(-code)
		}
	}
}
