package iptables

import (
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// legacyTable is the kernel's struct ipt_getinfo.
type legacyTable struct {
	name                 [32]byte
	validHooks           uint32
	hookEntry, underflow [5]uint32
	entries, size        uint32
}

func readLegacyTable(family services.Family, name string) (info legacyTable, err error) {
	const getInfo = 64 // IPT_SO_GET_INFO, and IP6T_SO_GET_INFO
	domain, level := unix.AF_INET, unix.SOL_IP
	if family == services.IPv6 {
		domain, level = unix.AF_INET6, unix.SOL_IPV6
	}
	socket, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return info, err
	}
	defer func() { _ = unix.Close(socket) }()
	copy(info.name[:], name)
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), uintptr(level), getInfo,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return info, errno
	}
	return info, nil
}

// LegacyTableInUse reports whether a legacy table may have a rule. Older kernels
// give every namespace each table that any has loaded, so that one exists says
// little. Ask only about one that does: asking would make it.
func LegacyTableInUse(family services.Family, name string) bool {
	info, err := readLegacyTable(family, name)
	// An empty table has a policy for each hook, and an end mark.
	return err != nil || int(info.entries) > bits.OnesCount32(info.validHooks)+1
}
