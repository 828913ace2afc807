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

	"stillproxy/services/kube"
)

// maxEntries is far above the two or three of a backup.
const maxEntries = 1000

const (
	errZipNoIndex = fault("the zip file is cut short, or its end is damaged: copy it again, or take a new backup")
	errZipDamaged = fault("the zip file is damaged: copy it again, or take a new backup")
	errZipEmpty   = fault("the zip file holds no etcd database that can be read: unpack it, and name the file that is needed")
	errZipSeveral = fault("the zip file holds several databases: unpack it, and name the one that is needed")
	errZipLocked  = fault("the zip file is encrypted: unpack it with its password, and name the snapshot")
)

// ReadZip reads the one database in a zip file, such as a k3s or RKE backup.
// file is for messages. progress is called on the caller's goroutine.
func ReadZip(ctx context.Context, file string, f *os.File, progress func(done, total int64)) (*kube.Objects, error) {
	return Prefix("").ReadZip(ctx, file, f, progress)
}

// ReadZip is the function of that name, for one cluster.
func (p Prefix) ReadZip(ctx context.Context, file string, f *os.File, progress func(done, total int64)) (*kube.Objects, error) {
	unpacked, err := unzip(ctx, f, func(done, size int64) { progress(done/2, size) })
	if err != nil {
		return nil, inFile(file, err)
	}
	defer unpacked.Close()
	return p.ReadDatabase(ctx, file, unpacked, func(done, size int64) { progress((size+done)/2, size) })
}

// unzip returns the database in a zip file.
func unzip(ctx context.Context, f *os.File, progress func(done, total int64)) (*os.File, error) {
	entry, err := findDatabase(f)
	if err != nil {
		return nil, err
	}
	size := int64(entry.UncompressedSize64)
	unpacked, err := scratchFile(size)
	if err != nil {
		return nil, err
	}
	err = unpack(entry, unpacked, func(done int64) error {
		progress(done, size)
		return ctx.Err()
	})
	if err != nil {
		_ = unpacked.Close()
		return nil, err
	}
	return unpacked, nil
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
func scratchFile(size int64) (*os.File, error) {
	var first error
	for _, dir := range []string{cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "/var/tmp", "/tmp"} {
		f, err := scratchFileIn(dir, size)
		if err == nil {
			return f, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, noRoom(size, first)
}

func scratchFileIn(dir string, size int64) (*os.File, error) {
	var space unix.Statfs_t
	if err := unix.Statfs(dir, &space); err == nil && space.Bavail*uint64(space.Bsize) < uint64(size) {
		return nil, fmt.Errorf("%s: %w", dir, unix.ENOSPC)
	}
	f, err := os.CreateTemp(dir, ".stillproxy-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func noRoom(size int64, cause error) error {
	// Without the random file name, the message is the same at every try.
	if inPath, ok := errors.AsType[*os.PathError](cause); ok {
		cause = inPath.Err
	}
	return fault(fmt.Sprintf("there is no place to unpack %d MiB (%v): make room in /var/tmp, set TMPDIR, or unzip the file", size>>20+1, cause))
}

// unpack relies on archive/zip to stop at the size that the entry states.
func unpack(entry *zip.File, to *os.File, report func(done int64) error) error {
	r, err := entry.Open()
	if err != nil {
		return errZipDamaged
	}
	defer r.Close()
	buffer := make([]byte, 256<<10)
	for done := int64(0); ; {
		n, readErr := r.Read(buffer)
		if _, err := to.Write(buffer[:n]); err != nil {
			return noRoom(int64(entry.UncompressedSize64), err)
		}
		done += int64(n)
		switch err := report(done); {
		case err != nil:
			return err
		case errors.Is(readErr, io.EOF):
			return nil
		case readErr != nil:
			return errZipDamaged
		}
	}
}
