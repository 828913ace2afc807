package store

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"stillproxy/internal/source/files"
)

// ReadFile is os.ReadFile for regular files only, so that a pipe or a device cannot hang it.
func ReadFile(path string) ([]byte, error) {
	f, _, err := files.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return io.ReadAll(f)
}

// WriteFile replaces a file in one step, and syncs it. Nil data removes the file.
// One path takes one writer at a time.
func WriteFile(path string, data []byte) error {
	if data == nil {
		if err := os.Remove(path); !absent(err) {
			return err
		}
		return nil
	}
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	temporary := filepath.Join(dir, ".new-"+filepath.Base(path))
	_ = os.Remove(temporary) // left by a writer that was killed
	err := writeAndSync(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, data)
	if err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		_ = os.Remove(temporary)
		return err
	}
	return writeAndSync(dir, os.O_RDONLY, nil)
}

func writeAndSync(path string, flags int, data []byte) error {
	f, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return err
	}
	if data != nil {
		_, err = f.Write(data)
	}
	return errors.Join(err, f.Sync(), f.Close())
}

func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}
