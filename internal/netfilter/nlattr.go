// Package netfilter is the one owner of NETLINK_NETFILTER: it asks and writes
// nftables, receives its events and traces, and reads and deletes conntrack
// entries. It also runs the firewall's programs, and reads its ICMP errors.
//
// Attributes are read and written in place. The netlink libraries allocate for each one,
// which is most of the cost of reading a conntrack table.
package netfilter

import (
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// All yields the type and value of each attribute.
func All(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(data) >= unix.SizeofNlAttr {
			size := int(binary.NativeEndian.Uint16(data))
			kind := binary.NativeEndian.Uint16(data[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if size < unix.SizeofNlAttr || size > len(data) || !yield(kind, data[unix.SizeofNlAttr:size]) {
				return
			}
			data = data[min(len(data), (size+3)&^3):]
		}
	}
}

// Append adds an attribute. With a path, each attribute holds the next, and the last one the value.
func Append[T string | []byte](data []byte, value T, path ...uint16) []byte {
	padding := -len(value) & 3
	for i, kind := range path {
		size := unix.SizeofNlAttr*(len(path)-i) + len(value)
		if i < len(path)-1 {
			size, kind = size+padding, kind|unix.NLA_F_NESTED
		}
		data = binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint16(data, uint16(size)), kind)
	}
	return append(append(data, value...), make([]byte, padding)...)
}

// Get returns the value at a path of nested attributes, or nil.
func Get(data []byte, path ...uint16) []byte {
	if len(path) == 0 {
		return data
	}
	for kind, value := range All(data) {
		if kind == path[0] {
			return Get(value, path[1:]...)
		}
	}
	return nil
}

// Text is Get for a string.
func Text(data []byte, path ...uint16) string { return unix.ByteSliceToString(Get(data, path...)) }

// Uint32 is Get for one of netfilter's big-endian numbers. A missing one is zero.
func Uint32(data []byte, path ...uint16) uint32 {
	if value := Get(data, path...); len(value) == 4 {
		return binary.BigEndian.Uint32(value)
	}
	return 0
}
