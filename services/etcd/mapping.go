package etcd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"golang.org/x/sys/unix"
)

// mapping is the memory into which bbolt has mapped the file.
type mapping struct {
	address, size uintptr
	resident      atomic.Int64
}

// withMapping calls read with the open database. A fault or panic becomes an error.
func withMapping(ctx context.Context, f *os.File, size int64, rewritten func() bool, read func(*mapping, *bbolt.Tx) error) error {
	// bbolt closes the file that it is given.
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	own := os.NewFile(uintptr(fd), f.Name())
	defer own.Close()
	// The lock is shared with f, and would keep etcd from starting while f is open.
	defer unix.Flock(int(f.Fd()), unix.LOCK_UN) //nolint:errcheck // closing f releases it too

	return guarded(func() error {
		db, err := open(own, size)
		if err != nil {
			return err
		}
		return viewOnce(db, func(tx *bbolt.Tx) error {
			m := &mapping{address: db.Info().Data, size: uintptr(size)}
			// bbolt turns read-ahead off, which is slow for a file that is not cached.
			m.call(unix.SYS_MADVISE, unix.MADV_NORMAL)
			defer m.breakOffWhen(func() bool { return ctx.Err() != nil || rewritten() })()
			return read(m, tx)
		})
	})
}

// viewOnce calls read in a transaction, and closes the database.
func viewOnce(db *bbolt.DB, read func(*bbolt.Tx) error) error {
	// Where the file has just been emptied, Begin panics with locks held for
	// which Close would wait for ever. Its unused mapping is the lesser loss.
	tx, err := db.Begin(false)
	defer db.Close()
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // nothing was written
	return read(tx)
}

func open(f *os.File, size int64) (*bbolt.DB, error) {
	db, err := bbolt.Open(f.Name(), 0, &bbolt.Options{
		ReadOnly: true,
		// The mapping must cover mapping.size, even if the file has just shrunk.
		InitialMmapSize: int(size),
		Timeout:         time.Nanosecond, // one try; zero would wait for ever
		OpenFile:        func(string, int, os.FileMode) (*os.File, error) { return f, nil },
	})
	errno, fromKernel := errors.AsType[unix.Errno](err)
	switch {
	case err == nil:
		return db, nil
	case errors.Is(err, bolterrors.ErrTimeout):
		return nil, errLocked
	case fromKernel && errno != unix.EBADF: // EBADF: bbolt tried to set up an empty file
		return nil, fault(fmt.Sprintf("the database cannot be locked and mapped (%v): copy it to a local disk, and allow as much address space as it is large", errno))
	}
	return nil, errNotDatabase
}

// guarded turns bbolt's panics over damaged pages into an error, and so the
// fault that comes of reading a mapped file which was cut short. The panic's
// own text could quote the file.
func guarded(do func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = errDamaged
		}
	}()
	return do()
}

// breakOffWhen makes the mapping unreadable once the condition holds. That is
// the only way to stop bbolt, which pages that change under it can send round
// in a circle.
func (m *mapping) breakOffWhen(condition func() bool) (stop func()) {
	done := make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() {
		ticker := time.NewTicker(10 * time.Millisecond)
		defer ticker.Stop()
		for !condition() {
			select {
			case <-done:
				return
			case <-ticker.C:
			}
		}
		m.call(unix.SYS_MPROTECT, unix.PROT_NONE)
	})
	return func() {
		close(done)
		watching.Wait()
	}
}

// touched counts bytes that were read, and now and then lets go of their pages,
// or the process would seem as large as the file.
func (m *mapping) touched(size int) {
	const limit = 16 << 20
	if m.resident.Add(int64(size)) > limit {
		m.resident.Store(0)
		m.call(unix.SYS_MADVISE, unix.MADV_DONTNEED)
	}
}

// call applies a system call to the whole mapping. None is needed for a right result.
func (m *mapping) call(trap, argument uintptr) {
	_, _, _ = unix.Syscall(trap, m.address, m.size, argument)
}
