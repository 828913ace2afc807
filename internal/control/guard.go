package control

import (
	"fmt"
	"os"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// guardGroup is the NFLOG group that a writer binds; no rule logs to it. A group
// belongs to one network namespace, takes one socket, ends with its process, and
// needs CAP_NET_ADMIN. The number never changes, as releases must see each other.
const guardGroup = 54115

// From linux/netfilter/nfnetlink_log.h.
const (
	nflogConfig      = 1
	nflogAttrCommand = 1
	nflogAttrTimeout = 4
	nflogBind        = 1
)

// takeGuard binds the group. It fails with EPERM while someone else has it.
// The token is stored as the group's time-out, where only root can read it.
func takeGuard(token uint32) (*nl.SocketHandle, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, err
	}
	guard := &nl.SocketHandle{Socket: socket}
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_ULOG<<8|nflogConfig, unix.NLM_F_ACK)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: guard}
	request.AddData(&nl.Nfgenmsg{Version: nl.NFNETLINK_V0, ResId: nl.Swap16(guardGroup)})
	request.AddData(nl.NewRtAttr(nflogAttrCommand, []byte{nflogBind}))
	request.AddData(nl.NewRtAttr(nflogAttrTimeout, nl.BEUint32Attr(token)))
	if _, err := request.Execute(unix.NETLINK_NETFILTER, 0); err != nil {
		guard.Close()
		return nil, err
	}
	return guard, nil
}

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
