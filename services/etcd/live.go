package etcd

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// isLive reports whether a running etcd has the file. Its lock alone proves
// nothing, as whoever may read a file may lock it. But only a writer makes the
// kernel refuse a read lease. Where we may not ask for one, the read goes
// ahead, and fails if a transaction falls into it.
func isLive(f *os.File) bool {
	if !errors.Is(unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK) {
		_ = unix.Flock(int(f.Fd()), unix.LOCK_UN)
		return false
	}
	_, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		_, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	}
	return errors.Is(err, unix.EAGAIN)
}
