package route

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"

	"stillproxy/services"
)

// Sysctl reads a number such as "net/ipv4/ip_forward". Slashes part the name,
// because a device's name may hold dots.
func Sysctl(name string) (int, error) { return readNumber("/proc/sys/" + name) }

// IsOn reports whether a switch can be read, and is on.
func IsOn(name string) bool {
	value, _ := Sysctl(name)
	return value != 0
}

// IsOff reports whether a switch can be read, and is off.
func IsOff(name string) bool {
	value, err := Sysctl(name)
	return err == nil && value == 0
}

func readNumber(path string) (int, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// sysctl sets one, and reports whether it has the value now.
func (o *Outcome) sysctl(name string, value int) bool {
	if now, err := Sysctl(name); err == nil && now == value {
		return true
	}
	shown := name
	if !strings.Contains(name, ".") {
		shown = strings.ReplaceAll(name, "/", ".")
	}
	return o.write("/proc/sys/"+name, shown, value)
}

func (o *Outcome) write(path, shown string, value int) bool {
	if err := os.WriteFile(path, []byte(strconv.Itoa(value)), 0); err != nil {
		o.warn(sysctlFailed, "cannot set %s to %d: %v", shown, value, err)
		return false
	}
	o.Switched = append(o.Switched, fmt.Sprintf("%s=%d", shown, value))
	return true
}

// tuneConntrack raises conntrack's limits to kube-proxy's figures.
func tuneConntrack(out *Outcome) {
	// By default, a half-closed connection loses its translation after a minute.
	out.raise("net/netfilter/nf_conntrack_tcp_timeout_close_wait", 3600)
	// The table is the whole machine's, and older kernels let any namespace
	// set its limit. This sysctl exists in the first namespace alone.
	if _, err := Sysctl("net/core/netdev_max_backlog"); err != nil {
		return
	}
	entries := conntrackEntries(runtime.NumCPU())
	out.raise("net/netfilter/nf_conntrack_max", entries)
	// Before Linux 4.8 the sysctl for the hash size is read-only.
	const hashSize = "/sys/module/nf_conntrack/parameters/hashsize"
	if now, err := readNumber(hashSize); err == nil && now < entries/4 {
		out.write(hashSize, "nf_conntrack.hashsize", entries/4)
	}
}

// preparePickUp lets conntrack follow connections of which it has missed a part.
func preparePickUp(out *Outcome) {
	// A node that gets an address back still has its old entries, and would take every packet for out of window.
	out.sysctl("net/netfilter/nf_conntrack_tcp_be_liberal", 1)
	// It is on by default. SYNPROXY needs it off, and would stop all its connections if we changed it.
	if IsOff("net/netfilter/nf_conntrack_tcp_loose") {
		out.warn(sysctlFailed, "open connections will not survive a move to this node, as net.netfilter.nf_conntrack_tcp_loose is 0: "+
			"set it to 1, or run conntrackd")
	}
}

// conntrackEntries has a cap, as each entry may take memory.
func conntrackEntries(cores int) int { return min(max(32768*cores, 131072), 1<<20) }

func (o *Outcome) raise(name string, value int) {
	if now, _ := Sysctl(name); now != 0 && now < value {
		o.sysctl(name, value)
	}
}

// HasIPv6 reports whether the kernel knows IPv6 at all.
func HasIPv6() bool {
	_, err := Sysctl(ForwardingSysctl(services.IPv6))
	return err == nil
}
