package control

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// tokenName is the abstract socket at which a writer says who it is. Any user could
// take a fixed name, so this one holds the guard's token, which nobody knows beforehand.
func tokenName(token uint32) string { return fmt.Sprint("@stillproxy-", token) }

// plainName is the whole claim on a kernel without NFLOG.
const plainName = "@stillproxy"

// holderLimit is how long a holder may keep silent, as a stopped process does.
const holderLimit = 10 * time.Second

// Claim is the right to write this network namespace's rules.
type Claim struct {
	guard    *nl.SocketHandle // nil on a kernel without NFLOG
	listener net.Listener
	runDir   atomic.Pointer[string]
}

// TakeClaim fails if another stillproxy works on this network namespace.
func TakeClaim() (*Claim, error) { return takeClaim(takeGuard) }

func takeClaim(guard func(token uint32) (*nl.SocketHandle, error)) (*Claim, error) {
	token := rand.Uint32N(1 << 31)
	c := &Claim{}
	if err := c.listen(tokenName(token)); err != nil {
		return nil, err
	}
	err := contend(unix.EPERM, func() (err error) {
		c.guard, err = guard(token)
		return err
	})
	if err != nil && !errors.Is(err, errClaimed) {
		err = c.withoutGuard()
	}
	if err != nil {
		c.Release()
		return nil, err
	}
	return c, nil
}

var errClaimed = errors.New("another stillproxy")

// contend calls take while it fails with busy, as a killed holder's sockets may outlive it by a moment.
func contend(busy error, take func() error) (err error) {
	for range 50 {
		if err = take(); !errors.Is(err, busy) {
			break
		}
		if pid, _, held := askHolder(); held {
			return fmt.Errorf("%w (process %d) is working on this network namespace: "+
				`stop it first, or have it read its files with "stillproxy reload"`, errClaimed, pid)
		}
		time.Sleep(20 * time.Millisecond)
	}
	return err
}

// withoutGuard takes the plain name. Any user can hold that, so only a trusted holder counts.
func (c *Claim) withoutGuard() error {
	if _, held := guardToken(); held {
		return fmt.Errorf("%w is working on this network namespace, "+
			"or another program has its NFLOG group %d: stop it first", errClaimed, guardGroup)
	}
	err := contend(unix.EADDRINUSE, func() error { return c.listen(plainName) })
	if err == nil || errors.Is(err, errClaimed) {
		return err
	}
	slog.Warn("a second stillproxy would not be noticed: load the module nfnetlink_log", "error", err)
	return nil
}

// listen answers at a name, in place of the one before.
func (c *Claim) listen(name string) error {
	listener, err := net.Listen("unix", name)
	if err != nil {
		return err
	}
	if c.listener != nil {
		_ = c.listener.Close()
	}
	c.listener = listener
	go acceptAll(listener, c.tellRunDir)
	return nil
}

// Release gives the claim up.
func (c *Claim) Release() {
	_ = c.listener.Close()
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
	name := plainName
	if token, guarded := guardToken(); guarded {
		name = tokenName(token)
	}
	conn, err := net.Dial("unix", name)
	if err != nil {
		return 0, "", false
	}
	defer func() { _ = conn.Close() }()
	pid, trusted := peer(conn)
	if !trusted {
		return 0, "", false
	}
	_ = conn.SetDeadline(time.Now().Add(holderLimit))
	dir, err := io.ReadAll(io.LimitReader(conn, unix.PathMax))
	// After kill -9, a child between fork and exec has the socket a moment
	// longer. It never accepts, so its end resets the connection.
	if errors.Is(err, unix.ECONNRESET) {
		return 0, "", false
	}
	return pid, string(dir), true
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
		go func() {
			defer func() { _ = conn.Close() }()
			if _, trusted := peer(conn); trusted {
				serve(conn)
			}
		}()
	}
}
