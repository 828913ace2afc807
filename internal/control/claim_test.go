package control

import (
	"net"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestClaimOfAKilledDaemonIsWaitedFor(t *testing.T) {
	labtest.EachBackendInside(t, func(t *testing.T, _ lab.Backend) {
		// As a child between fork and exec holds it: never accepting, and soon gone.
		orphan, err := net.ListenUnix("unix", &net.UnixAddr{Name: tokenName(7), Net: "unix"})
		labtest.Check(t, err)
		guard, err := takeGuard(7)
		labtest.Check(t, err)
		raw, err := orphan.SyscallConn()
		labtest.Check(t, err)
		go func() {
			_ = raw.Control(func(fd uintptr) {
				for waiting := 0; waiting <= 0; {
					waiting, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1)
				}
			})
			_ = orphan.Close()
			guard.Close()
		}()
		claim, err := TakeClaim()
		labtest.Check(t, err)
		defer claim.Release()
		if _, err := TakeClaim(); err == nil || !strings.Contains(err.Error(), "another stillproxy") {
			t.Errorf("a second claim gives %v", err)
		}
	})
}

func TestClaimOfAnEarlierReleaseIsSeen(t *testing.T) {
	labtest.EachBackendInside(t, func(t *testing.T, _ lab.Backend) {
		// The group and the name are those of e2cb9a1.
		guard, guardErr := takeGuard(7)
		earlier, err := net.Listen("unix", "@stillproxy-7")
		labtest.Check(t, err, guardErr)
		go acceptAll(earlier, func(net.Conn) {})
		if _, err := TakeClaim(); err == nil || !strings.Contains(err.Error(), "another stillproxy (process") {
			t.Errorf("a second claim gives %v", err)
		}
		if groups, _ := os.ReadFile("/proc/self/net/netfilter/nfnetlink_log"); !strings.HasPrefix(string(groups), "54115 ") {
			t.Errorf("the groups are %q", groups)
		}
		guard.Close()
		labtest.Check(t, earlier.Close())
		claim, err := TakeClaim()
		labtest.Check(t, err)
		claim.Release()
	})
}

func TestClaimOnAKernelWithoutNFLOG(t *testing.T) {
	labtest.EachBackendInside(t, func(t *testing.T, _ lab.Backend) {
		noModule := func(uint32) (*nl.SocketHandle, error) { return nil, unix.EINVAL }
		claim, err := takeClaim(noModule)
		labtest.Check(t, err)
		claim.runDir.Store(new("/run/elsewhere"))
		if _, err := takeClaim(noModule); err == nil || !strings.Contains(err.Error(), "another stillproxy (process") {
			t.Errorf("a second claim gives %v", err)
		}
		if _, runDir, _ := askHolder(); runDir != "/run/elsewhere" {
			t.Errorf("commands are sent to %q", runDir)
		}
		claim.Release()
		claim, err = takeClaim(noModule)
		labtest.Check(t, err)
		claim.Release()
	})
}
