package iptables

import (
	"os"

	"golang.org/x/sys/unix"

	"stillproxy/services"
)

// loadLegacyModule brings back ip_tables or ip6_tables, which firewalld before
// 1.0 unloads when it stops. The kernel loads every other module when a rule
// needs it; for these iptables runs modprobe, which the unit does not allow.
//
// Asked for a link that it lacks, the kernel loads the module "netdev-NAME" for
// a caller with CAP_NET_ADMIN. The package's modprobe.conf has those aliases.
func loadLegacyModule(family services.Family) {
	module := [...]string{"ip_tables", "ip6_tables"}[family]
	if _, err := os.Stat("/proc/self/net/" + module + "_names"); err == nil {
		return
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer func() { _ = unix.Close(socket) }()
	if request, err := unix.NewIfreq("still-" + family.String()); err == nil {
		// There is never such a link. If the module stays away, iptables says so.
		_ = unix.IoctlIfreq(socket, unix.SIOCGIFINDEX, request)
	}
}
