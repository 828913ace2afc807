package control

import (
	"fmt"
	"os"
	"strings"

	"stillproxy/internal/netfilter"

	"github.com/vishvananda/netlink/nl"
)

// guardGroup is the NFLOG group that a writer binds; no rule logs to it. A group
// belongs to one network namespace, takes one socket, ends with its process, and
// needs CAP_NET_ADMIN. The number never changes, as releases must see each other.
const guardGroup = 54115

// takeGuard binds the group. It fails with EPERM while someone else has it.
// The token is stored as the group's time-out, where only root can read it.
func takeGuard(token uint32) (*nl.SocketHandle, error) { return netfilter.BindLog(guardGroup, token) }

// guardToken returns the token of whoever has the group.
func guardToken() (token uint32, held bool) {
	groups, _ := os.ReadFile("/proc/self/net/netfilter/nfnetlink_log")
	for line := range strings.Lines(string(groups)) {
		var group, other int64
		// The group, its socket, queue length, copy mode, copy range and time-out.
		if _, err := fmt.Sscan(line, &group, &other, &other, &other, &other, &token); err == nil && group == guardGroup {
			return token, true
		}
	}
	return 0, false
}
