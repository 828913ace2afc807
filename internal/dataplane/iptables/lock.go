package iptables

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
)

const lockPause = 20 * time.Millisecond

func lockPath() string { return cmp.Or(os.Getenv("XTABLES_LOCKFILE"), "/run/xtables.lock") }

// lockXtables takes the lock for an iptables-restore that takes none itself.
// It takes both kinds: 1.4.21 used an abstract socket until CentOS 7 moved to a file.
func lockXtables(ctx context.Context) (unlock func(), err error) {
	file, err := os.OpenFile(lockPath(), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, fmt.Errorf("opening the xtables lock: %w", err)
	}
	if !waitForLock(ctx, func() bool { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil }) {
		_ = file.Close()
		return nil, errors.New("another program is holding the xtables lock")
	}
	// Any user can bind the socket, and old kernels do not say who has. One that
	// outlasts the wait is no iptables, and is not waited for again.
	var socket net.Listener
	waitForLock(ctx, func() bool {
		socket, _ = net.Listen("unix", "@xtables")
		return socket != nil || socketStuck.Load()
	})
	socketStuck.Store(socket == nil)
	return func() {
		if socket != nil {
			_ = socket.Close()
		}
		_ = file.Close()
	}, nil
}

var socketStuck atomic.Bool

func waitForLock(ctx context.Context, taken func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, lockSeconds*time.Second)
	defer cancel()
	backend.KeepAlive(ctx)
	for !taken() {
		select {
		case <-time.After(lockPause):
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// makeLockFile makes the lock file before an iptables of ours does, so as to label it.
func makeLockFile() {
	if file, err := os.OpenFile(lockPath(), os.O_CREATE|os.O_RDONLY, 0o600); err == nil {
		labelLockFile(file)
		_ = file.Close()
	}
}

// labelLockFile gives the file the SELinux label that the policy has for it.
//
// Our iptables stays in the daemon's domain, whose files in /run are var_run_t.
// firewalld's may not open such a file, and then writes without the lock. Any
// other label is the policy's or an operator's, and stays. Without SELinux this
// has no effect.
func labelLockFile(file *os.File) {
	const attribute, wanted = "security.selinux", "system_u:object_r:iptables_var_run_t:s0\x00"
	label := make([]byte, 256)
	n, err := unix.Fgetxattr(int(file.Fd()), attribute, label)
	if err != nil || strings.Contains(string(label[:n]), ":var_run_t:") {
		_ = unix.Fsetxattr(int(file.Fd()), attribute, []byte(wanted), 0)
	}
}

// freeLockFile replaces the lock file with a private one if an unprivileged user
// holds it, which stops every iptables on the host. iptables makes the file
// private, but a pod's hostPath mount makes it readable. In any other case the
// file stays, as containers that have mounted it would keep the old one.
func freeLockFile() {
	makeLockFile()
	path := lockPath()
	// Several looks tell a holder that is not root from one that has just left.
	for range 10 {
		if !heldByUser(path) {
			return
		}
		time.Sleep(lockPause)
	}
	// On a failure, iptables reports the lock.
	if private, err := os.CreateTemp(filepath.Dir(path), ".xtables.lock"); err == nil {
		labelLockFile(private)
		_, _, _ = private.Close(), os.Rename(private.Name(), path), os.Remove(private.Name())
	}
}

func heldByUser(path string) bool {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || stat.Mode&0o066 == 0 && int(stat.Uid) == os.Geteuid() {
		return false
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }()
	if !errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		return false
	}
	locks, err := os.ReadFile("/proc/locks")
	for line := range strings.Lines(string(locks)) {
		// Such as "1: FLOCK ADVISORY WRITE 815 00:19:1207 0 EOF". A waiter's has "->".
		fields := strings.Fields(line)
		if len(fields) > 5 && fields[1] == "FLOCK" && strings.HasSuffix(fields[5], fmt.Sprintf(":%d", stat.Ino)) {
			if status, _ := os.ReadFile("/proc/" + fields[4] + "/status"); strings.Contains(string(status), "\nUid:\t0\t") {
				return false
			}
		}
	}
	return err == nil
}
