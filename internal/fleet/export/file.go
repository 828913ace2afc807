package export

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// hidden names a dot file beside the file, which the daemon skips.
func (e *Exporter) hidden(suffix string) string {
	return filepath.Join(filepath.Dir(e.File), "."+filepath.Base(e.File)+suffix)
}

// lock takes a file that only this user can open, as any user could lock a directory.
// The holder deletes it at the end, so whoever gets it must check that it still counts.
func (e *Exporter) lock(ctx context.Context) (unlock func(), err error) {
	ctx, cancel := e.limited(ctx)
	defer cancel()
	path := e.hidden(".lock")
	for {
		f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|syscall.O_NOFOLLOW, 0o600)
		if errors.Is(err, syscall.ELOOP) {
			return nil, errors.New(path + " is a symbolic link: remove it")
		} else if err != nil {
			return nil, err
		}
		err = syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		held, _ := f.Stat()
		named, _ := os.Lstat(path)
		if err == nil && os.SameFile(held, named) {
			return func() { _, _ = os.Remove(path), f.Close() }, nil
		}
		_ = f.Close()
		if !pause(ctx, 50*time.Millisecond) {
			return nil, errors.New("another export to this file is still running")
		}
	}
}

// mode keeps a chmod of the file.
func (e *Exporter) mode(usual fs.FileMode) fs.FileMode {
	if info, err := os.Stat(e.File); err == nil {
		return info.Mode().Perm()
	}
	return usual
}

// makePublic makes the directories that are missing. A web server can enter them whatever the
// umask, and they get the SELinux labels of their paths, which the files in them inherit.
func makePublic(ctx context.Context, directory string) error {
	if _, err := os.Stat(directory); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	err := cmp.Or(makePublic(ctx, filepath.Dir(directory)), os.MkdirAll(directory, 0o755), os.Chmod(directory, 0o755))
	_ = exec.CommandContext(ctx, "restorecon", "--", directory).Run() // a host without SELinux lacks it
	return err
}

func empty(f *os.File) error {
	_, err := f.Seek(0, io.SeekStart)
	return cmp.Or(err, f.Truncate(0))
}
