package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// claimName is the abstract socket at which a writer says who it is. For earlier
// releases it is the whole claim. Any user can take it, so a writer also answers
// at a name with its guard's token, which nobody knows beforehand.
const claimName = "@stillproxy"

func tokenName(token uint32) string { return fmt.Sprintf("%s-%d", claimName, token) }

// holderLimit is how long a holder may keep silent, as a stopped process does.
const holderLimit = 10 * time.Second

// A killed holder's sockets may outlive it by a moment.
const claimPause = 20 * time.Millisecond

// Claim is the right to write this network namespace's rules.
type Claim struct {
	guard     *nl.SocketHandle // nil on a kernel without NFLOG
	runDir    atomic.Pointer[string]
	release   context.CancelFunc
	listening sync.WaitGroup
}

// TakeClaim fails if another stillproxy works on this network namespace.
func TakeClaim() (*Claim, error) {
	ctx, release := context.WithCancel(context.Background())
	c := &Claim{release: release}
	err := c.guardNamespace(ctx)
	if err == nil {
		err = c.takeName(ctx)
	}
	if err != nil {
		c.Release()
		return nil, err
	}
	return c, nil
}

func (c *Claim) guardNamespace(ctx context.Context) (err error) {
	token := rand.Uint32N(1 << 31)
	// The guard holds without the socket.
	_ = c.listen(ctx, tokenName(token))
	for range 50 {
		if c.guard, err = takeGuard(token); !errors.Is(err, unix.EPERM) {
			return nil
		}
		if pid, _, held := askHolder(); held {
			return heldBy(pid)
		}
		time.Sleep(claimPause)
	}
	if _, held := guardToken(); held {
		return fmt.Errorf("another stillproxy is working on this network namespace, or another program has its NFLOG group %d: stop it first", guardGroup)
	}
	return nil // Without CAP_NET_ADMIN, the first write names the cause.
}

func (c *Claim) takeName(ctx context.Context) error {
	for range 5 {
		if err := c.listen(ctx, claimName); !errors.Is(err, unix.EADDRINUSE) {
			return err
		}
		if pid, _, held := askAt(claimName); held {
			return heldBy(pid)
		}
		time.Sleep(claimPause)
	}
	if c.guard == nil {
		slog.Warn("a second stillproxy would not be noticed: another user holds the socket " + claimName + ", and NFLOG is not available; load the module nfnetlink_log")
	}
	// An earlier release sees us once the name comes free.
	c.listening.Go(func() {
		for c.listen(ctx, claimName) != nil {
			select {
			case <-ctx.Done():
				return
			case <-time.After(10 * claimPause):
			}
		}
	})
	return nil
}

func (c *Claim) listen(ctx context.Context, name string) error {
	listener, err := net.Listen("unix", name)
	if err != nil {
		return err
	}
	go acceptAll(listener, c.tellRunDir)
	c.listening.Go(func() {
		<-ctx.Done()
		_ = listener.Close()
	})
	return nil
}

func heldBy(pid int) error {
	return fmt.Errorf("another stillproxy (process %d) is working on this network namespace: stop it first, or have it read its files with \"stillproxy reload\"", pid)
}

// Release gives the claim up.
func (c *Claim) Release() {
	c.release()
	c.listening.Wait()
	if c.guard != nil {
		c.guard.Close()
	}
}

// tellRunDir lets commands find a daemon whose settings file now names another
// run_dir, or cannot be read.
func (c *Claim) tellRunDir(conn net.Conn) {
	if dir := c.runDir.Load(); dir != nil {
		_, _ = io.WriteString(conn, *dir)
	}
}

// askHolder returns the process that has the claim, and its run_dir if it tells that.
func askHolder() (pid int, runDir string, held bool) {
	if token, guarded := guardToken(); guarded {
		return askAt(tokenName(token))
	}
	return askAt(claimName)
}

func askAt(name string) (pid int, runDir string, held bool) {
	conn, pid := dialHolder(name)
	if conn == nil {
		return 0, "", false
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(holderLimit))
	dir, err := io.ReadAll(io.LimitReader(conn, unix.PathMax))
	// After kill -9, a child between fork and exec has the socket a moment
	// longer. It never accepts, so its end resets the connection.
	if errors.Is(err, unix.ECONNRESET) {
		return 0, "", false
	}
	return pid, string(dir), true
}

func dialHolder(name string) (conn net.Conn, pid int) {
	conn, err := net.Dial("unix", name)
	if err != nil {
		return nil, 0
	}
	pid, trusted := peer(conn)
	if !trusted {
		_ = conn.Close()
		return nil, 0
	}
	return conn, pid
}

// peer trusts root, and this process's own user.
func peer(conn net.Conn) (pid int, trusted bool) {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0, false
	}
	_ = raw.Control(func(fd uintptr) {
		if cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid, trusted = int(cred.Pid), cred.Uid == 0 || int(cred.Uid) == os.Geteuid()
		}
	})
	return pid, trusted
}

// acceptAll serves each trusted connection, until the listener is closed.
func acceptAll(listener net.Listener, serve func(net.Conn)) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors
			continue
		}
		if _, trusted := peer(conn); !trusted {
			_ = conn.Close()
			continue
		}
		go func() {
			defer func() { _ = conn.Close() }()
			serve(conn)
		}()
	}
}
