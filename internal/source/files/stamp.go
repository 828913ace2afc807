package files

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// stamp changes whenever a file does. Unlike the time of modification, the time
// of change cannot be set back.
type stamp struct {
	device, inode     uint64
	size              int64
	modified, changed int64 // nanoseconds
	links             uint64
}

func stampOf(info fs.FileInfo) stamp {
	st := info.Sys().(*syscall.Stat_t)
	//nolint:unconvert // The fields' types differ between architectures.
	return stamp{uint64(st.Dev), st.Ino, st.Size, st.Mtim.Nano(), st.Ctim.Nano(), uint64(st.Nlink)}
}

// stampAt returns the zero stamp for a path that cannot be looked at.
func stampAt(path string) stamp {
	info, err := os.Stat(path)
	if err != nil {
		return stamp{}
	}
	return stampOf(info)
}

func (s stamp) sameFile(other stamp) bool { return s.device == other.device && s.inode == other.inode }

// clockTick is the longest step of the clock that Linux stamps files with.
const clockTick = 12 * time.Millisecond

func (s stamp) age() time.Duration { return time.Since(time.Unix(0, s.changed)).Abs() }

// settled reports whether a later write is sure to give another stamp.
func (s stamp) settled() bool {
	if s.changed%int64(time.Second) == 0 {
		return s.age() > 2*time.Second // the file system counts in seconds
	}
	return s.age() > clockTick
}

// writtenSince compares two stamps of one open file. Being renamed over is no
// write, or a file that is replaced faster than it is read would never be used.
func (s stamp) writtenSince(earlier stamp) bool {
	return s.size != earlier.size || s.modified != earlier.modified || s.changed != earlier.changed && s.links == earlier.links
}

// identity leaves out the device, whose number may change with a reboot.
func (s stamp) identity() string {
	return fmt.Sprintf("inode %d, %d bytes, modified %d, changed %d", s.inode, s.size, s.modified, s.changed)
}

// beingWritten reports whether some process has the file open for writing,
// which is when the kernel refuses a read lease.
func beingWritten(f *os.File, s stamp) bool {
	_, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	switch {
	case err == nil:
		// A lease that is held blocks writers.
		_, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
		return false
	case errors.Is(err, unix.EAGAIN) && !onNetwork(f):
		return true
	}
	// No lease is to be had, so a short silence must do.
	return s.age() < clockTick
}

// onNetwork tells the file systems that refuse a lease with EAGAIN whenever the
// server has not delegated the file.
func onNetwork(f *os.File) bool {
	var info unix.Statfs_t
	if unix.Fstatfs(int(f.Fd()), &info) != nil {
		return false
	}
	switch uint32(info.Type) { //nolint:gosec // The magic numbers have 32 bits.
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC:
		return true
	}
	return false
}
