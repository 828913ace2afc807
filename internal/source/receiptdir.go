package source

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// ReceiptDir returns where the receipt of this boot and network namespace is kept.
// Rules end with either, and run_dir may outlive them or be shared, so both are in
// the name: no other receipt is ever found.
func ReceiptDir(runDir string) string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	var namespace unix.Stat_t
	_ = unix.Stat("/proc/self/ns/net", &namespace)
	// The kernel reuses the inode of a namespace that has ended. From Linux 5.14 on
	// it also gives a number that it never reuses.
	var cookie uint64
	if socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err == nil {
		cookie, _ = unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		_ = unix.Close(socket)
	}
	return filepath.Join(runDir, "receipt", strings.TrimSpace(string(boot)), fmt.Sprintf("%d-%d", namespace.Ino, cookie))
}

// RemoveOldReceipts deletes those of earlier boots, which a run_dir on a disk keeps.
func RemoveOldReceipts(runDir string) {
	thisBoot := filepath.Dir(ReceiptDir(runDir))
	all := filepath.Dir(thisBoot)
	boots, _ := os.ReadDir(all)
	for _, boot := range boots {
		if boot.Name() != filepath.Base(thisBoot) {
			_ = os.RemoveAll(filepath.Join(all, boot.Name()))
		}
	}
}
