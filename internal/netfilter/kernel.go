package netfilter

import (
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Release is a kernel's release, such as "3.10.0-229.el7.x86_64".
type Release string

// RunningRelease is empty where /proc does not tell.
func RunningRelease() Release {
	text, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	return Release(strings.TrimSpace(string(text)))
}

var digits = regexp.MustCompile(`\d+`)

// Before reports whether the release is known to be older than a version, such as 5, 10.
func (r Release) Before(version ...int) bool {
	var numbers []int
	for _, text := range digits.FindAllString(string(r), len(version)) {
		n, _ := strconv.Atoi(text)
		numbers = append(numbers, n)
	}
	return numbers != nil && slices.Compare(numbers, version) < 0
}

// Loaded reports whether nftables can be asked without loading its module, which
// taints CentOS 7's kernel. Until then no table exists, so code that only looks
// for one calls this first.
//
// Built-in code has no initstate, and nf_tables is a module wherever nfnetlink is.
func Loaded() bool {
	if _, err := os.Stat("/sys/module/nf_tables"); err == nil {
		return true
	}
	loadNetlink()
	_, err := os.Stat("/sys/module/nfnetlink/initstate")
	return err != nil
}

// loadNetlink makes the kernel load nfnetlink, which conntrack needs in either proxy mode.
var loadNetlink = sync.OnceFunc(func() {
	if socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER); err == nil {
		_ = unix.Close(socket)
	}
})
