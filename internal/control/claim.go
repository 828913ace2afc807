package control

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// An abstract socket belongs to one network namespace and ends with its process,
// which is just the reach that the claim needs.
const claimName = "@stillproxy"

// holderLimit is how long a holder may keep silent, as a stopped process does.
const holderLimit = 10 * time.Second

// Claim is the right to write this network namespace's rules.
type Claim struct {
	listener net.Listener
	runDir   atomic.Pointer[string]
}

// TakeClaim fails if another stillproxy works on this network namespace.
func TakeClaim() (*Claim, error) {
	for range 5 {
		listener, err := net.Listen("unix", claimName)
		if err == nil {
			c := &Claim{listener: listener}
			go acceptAll(listener, c.tellRunDir)
			return c, nil
		} else if !errors.Is(err, unix.EADDRINUSE) {
			return nil, err
		}
		if pid, _, held := askHolder(); held {
			return nil, fmt.Errorf("another stillproxy (process %d) is working on this network namespace: stop it first, or have it read its files with \"stillproxy reload\"", pid)
		}
		time.Sleep(20 * time.Millisecond)
	}
	// Any user can take the name, and must not be able to keep the host from
	// having services.
	return &Claim{}, nil
}

// Release gives the claim up.
func (c *Claim) Release() {
	if c.listener != nil {
		_ = c.listener.Close()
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
	conn, pid := dialHolder()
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

func dialHolder() (conn net.Conn, pid int) {
	conn, err := net.Dial("unix", claimName)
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
