package iptables

import (
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// LegacyTableInUse reports whether a legacy table may have a rule. Older kernels
// give every namespace each table that any has loaded, so that one exists says
// little. Ask only about one that does: asking would make it.
func LegacyTableInUse(family services.Family, name string) bool {
	const getInfo = 64 // IPT_SO_GET_INFO, and IP6T_SO_GET_INFO
	socket, err := unix.Socket([...]int{unix.AF_INET, unix.AF_INET6}[family], unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return true
	}
	defer func() { _ = unix.Close(socket) }()
	var info legacyTable
	copy(info.name[:], name)
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), [...]uintptr{unix.SOL_IP, unix.SOL_IPV6}[family], getInfo,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	// An empty table has a policy for each hook, and an end mark.
	return errno != 0 || int(info.entries) > bits.OnesCount32(info.validHooks)+1
}
