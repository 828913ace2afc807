package etcd

import (
	"archive/zip"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"stillproxy/services/internal/progress"
	"stillproxy/services/kube"
)

// maxEntries is far above the two or three of a backup.
const maxEntries = 1000

var (
	errZipNoIndex = errors.New("the zip file is cut short, or its end is damaged: copy it again, or take a new backup")
	errZipDamaged = errors.New("the zip file is damaged: copy it again, or take a new backup")
	errZipEmpty   = errors.New("the zip file holds no etcd database that can be read: unpack it, and name the file that is needed")
	errZipSeveral = errors.New("the zip file holds several databases: unpack it, and name the one that is needed")
	errZipLocked  = errors.New("the zip file is encrypted: unpack it with its password, and name the snapshot")
)

// ReadZip reads the one database in a zip file, such as a k3s or RKE backup.
func ReadZip(ctx context.Context, f *os.File, r kube.Request) (*kube.Objects, error) {
	entry, err := findDatabase(f)
	if err != nil {
		return nil, err
	}
	packed, err := entry.Open()
	if err != nil {
		return nil, errZipDamaged
	}
	defer packed.Close()
	size := int64(entry.UncompressedSize64)
	unpacked, err := scratchFile(size)
	if err != nil {
		return nil, noRoom(size, err)
	}
	defer unpacked.Close()
	// Unpacking is the first half of the progress. archive/zip stops at the size that the entry states.
	report := r.Progress
	_, err = io.Copy(unpacked, progress.Reader(ctx, packed, func(done int64) { report(min(done, size)/2, size) }))
	if failed, ok := errors.AsType[*os.PathError](err); ok && failed.Op == "write" {
		return nil, noRoom(size, err)
	} else if err != nil {
		return nil, errZipDamaged
	}
	r.Progress = func(done, _ int64) { report((size+done)/2, size) }
	return ReadDatabase(ctx, unpacked, r)
}

func findDatabase(f *os.File) (*zip.File, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() > maxDatabase {
		return nil, errTooLarge
	}
	archive, err := zip.NewReader(f, info.Size())
	// No name in the archive is ever used as a path.
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return nil, errZipNoIndex
	}
	var found *zip.File
	missing := errZipEmpty
	for _, entry := range archive.File[:min(len(archive.File), maxEntries)] {
		const encrypted = 1
		head, err := headOf(entry)
		switch {
		case entry.Flags&encrypted != 0:
			missing = errZipLocked
		case errors.Is(err, zip.ErrAlgorithm):
		case err != nil:
			missing = errZipDamaged
		case !IsDatabase(head):
		case found != nil:
			return nil, errZipSeveral
		case entry.UncompressedSize64 > maxDatabase:
			return nil, errTooLarge
		default:
			found = entry
		}
	}
	if found == nil {
		return nil, missing
	}
	return found, nil
}

func headOf(entry *zip.File) ([]byte, error) {
	r, err := entry.Open()
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(io.LimitReader(r, 32))
}

// scratchFile returns a file that has no name by the time anything is written
// to it, so that not even a crash leaves Secrets behind. /var/tmp comes first
// because /tmp is often small, or memory.
func scratchFile(size int64) (_ *os.File, err error) {
	for _, dir := range []string{cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "/var/tmp", "/tmp"} {
		var space unix.Statfs_t
		if unix.Statfs(dir, &space) == nil && space.Bavail*uint64(space.Bsize) < uint64(size) {
			err = cmp.Or(err, fmt.Errorf("%s: %w", dir, unix.ENOSPC))
			continue
		}
		f, failed := os.CreateTemp(dir, ".stillproxy-")
		if failed == nil {
			return f, os.Remove(f.Name())
		}
		err = cmp.Or(err, failed)
	}
	return nil, err
}

func noRoom(size int64, cause error) error {
	// Without the random file name, the message is the same at every try.
	if inPath, ok := errors.AsType[*os.PathError](cause); ok {
		cause = inPath.Err
	}
	return fmt.Errorf("there is no place to unpack %d MiB (%v): make room in /var/tmp, set TMPDIR, or unzip the file", size>>20+1, cause)
}
