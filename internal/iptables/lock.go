package iptables

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// lockXtables takes the lock for an iptables-restore that takes none itself.
// It takes both kinds: 1.4.21 used an abstract socket until CentOS 7 moved to a file.
func lockXtables(ctx context.Context) (unlock func(), err error) {
	file, err := os.OpenFile(cmp.Or(os.Getenv("XTABLES_LOCKFILE"), "/run/xtables.lock"), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, fmt.Errorf("opening the xtables lock: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, lockSeconds*time.Second)
	defer cancel()
	for {
		if unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			if socket, err := net.Listen("unix", "@xtables"); err == nil {
				return func() { _, _ = socket.Close(), file.Close() }, nil
			}
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-ctx.Done():
			_ = file.Close()
			return nil, errors.New("another program is holding the xtables lock")
		}
	}
}
