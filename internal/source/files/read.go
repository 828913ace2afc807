package files

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"
	"unicode"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/export"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

const (
	// quickSize is the largest file that is read in step with the others that
	// changed. Larger ones are read in the background.
	quickSize = 512 << 10
	// checksumSize bounds the exports that are compared with their last reading.
	// Larger ones are snapshots, which differ each time.
	checksumSize = 256 << 20
	headSize     = 4 << 10
)

// attempt is a reading, with the stamp that it is sure to be of, if any.
type attempt struct {
	Reading
	stamp stamp
	slow  bool // nothing was read, as it would take long
}

// job is one file to read.
type job struct {
	path       string // as the configuration knows it
	from       string // where the bytes are
	isSettings bool
	prefix     string
	previous   *Content         // returned again if the file still holds it
	basis      tomlfile.Earlier // of previous
	patient    bool             // the read may take long
	progress   func(done, total int64)
}

func failed(state ReadState, message string) attempt {
	return attempt{Reading: Reading{State: state, Error: message}}
}

func faulty(err error) attempt {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return failed(Missing, "there is no such file or directory: put it in place, or stop naming it")
	case errors.Is(err, syscall.EWOULDBLOCK):
		return stillWritten
	case errors.As(err, new(irregular)):
		return failed(Unreadable, err.Error()+": save the content as a file, and use that")
	}
	return failed(Unreadable, fmt.Sprintf("it cannot be read (%v): check the path and its permissions", err))
}

var stillWritten = failed(Busy, "another program is still writing it: close it, or write a copy and rename that "+
	"into place (for a running etcd, use `etcdctl snapshot save`)")

// Open opens a regular file for reading, and refuses anything else.
func Open(path string) (*os.File, fs.FileInfo, error) {
	// Merely opening a device or a pipe has effects, so look first.
	info, err := os.Stat(path)
	if err != nil {
		return nil, nil, err
	}
	if info.Mode().IsRegular() {
		f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
		if err != nil {
			return nil, nil, err
		}
		info, err = f.Stat()
		if err == nil && info.Mode().IsRegular() {
			return f, info, nil
		}
		_ = f.Close()
		if err != nil {
			return nil, nil, err
		}
	}
	return nil, nil, &fs.PathError{Op: "open", Path: path, Err: irregular(info.Mode().Type())}
}

// irregular is the error for something other than a file.
type irregular fs.FileMode

func (i irregular) Error() string {
	kinds := map[fs.FileMode]string{fs.ModeDir: "directory", fs.ModeNamedPipe: "pipe", fs.ModeSocket: "socket"}
	return "it is a " + cmp.Or(kinds[fs.FileMode(i)], "device") + ", not a regular file"
}

// read reads one file, unless it is being written.
func read(ctx context.Context, j job, o *Options) attempt {
	if j.patient && !j.previous.IsPublished() {
		// A settled stamp saves reading the file a second time. For a published file, that costs less than the wait.
		time.Sleep(clockTick - stampAt(j.from).age())
	}
	f, info, err := Open(j.from)
	if err != nil {
		return faulty(err)
	}
	defer func() { _ = f.Close() }()
	before := stampOf(info)
	settled := before.settled()
	if beingWritten(f, before) {
		return stillWritten
	}
	a := j.decode(ctx, f, before, o)
	if after, err := f.Stat(); err != nil {
		return faulty(err)
	} else if stampOf(after).writtenSince(before) {
		return stillWritten
	}
	a.Modified = info.ModTime()
	if settled && a.Content != nil {
		a.stamp = before
	}
	return a
}

func (j job) decode(ctx context.Context, f *os.File, s stamp, o *Options) attempt {
	if s.size == 0 {
		return failedWrite("zero bytes")
	}
	head, err := readStart(f, min(s.size, headSize))
	if err != nil {
		return faulty(err)
	}
	// A small archive may unpack to any size.
	quick := j.isSettings || s.size <= quickSize && !bytes.HasPrefix(head, []byte("PK"))
	if !quick && !j.patient {
		return attempt{slow: true}
	}
	isExport := !j.isSettings && export.Recognise(j.path, head)
	if isExport && !quick {
		return holding(j.decodeLargeExport(ctx, f, s))
	}
	if s.size > tomlfile.MaxSize {
		return failed(Unreadable, fmt.Sprintf("it is past the limit of %d MiB for a TOML file: split it into several", tomlfile.MaxSize>>20))
	}
	data, err := readStart(f, s.size)
	if err != nil {
		return faulty(err)
	}
	if len(bytes.TrimFunc(data, isBlank)) == 0 {
		return failedWrite("only white space or zeros")
	}
	identity := Sum(data)
	if isExport {
		identity += j.prefix
	}
	switch {
	case j.previous != nil && j.previous.Identity == identity:
		return holding(j.previous)
	case isExport:
		return holding(j.decodeExport(ctx, f, identity))
	case j.isSettings:
		return holding(ParseSettings(j.path, data, o.Flags))
	default:
		return holding(reparse(j.path, data, identity, j.basis))
	}
}

func holding(c *Content) attempt { return attempt{Reading: Reading{Content: c}} }

func failedWrite(what string) attempt {
	return failed(Unreadable, "the file has "+what+", as after a failed write: write it again, or put a comment in it if it is meant to be empty")
}

// isBlank covers the byte order marks of UTF-8 and UTF-16, and the zeros that a crash leaves.
func isBlank(r rune) bool {
	return unicode.IsSpace(r) || r == 0 || r == '\ufeff' || r == unicode.ReplacementChar
}

func readStart(f *os.File, size int64) ([]byte, error) {
	data := make([]byte, size)
	n, err := f.ReadAt(data, 0)
	if errors.Is(err, io.EOF) {
		err = nil // the stamp tells whether it has shrunk
	}
	return data[:n], err
}

var checksumSeed = maphash.MakeSeed()

// decodeLargeExport does not decode the same bytes twice: a timer that exports
// a quiet cluster gives a new file every few seconds.
func (j job) decodeLargeExport(ctx context.Context, f *os.File, s stamp) *Content {
	var checksum uint64
	if s.size <= checksumSize {
		var h maphash.Hash
		h.SetSeed(checksumSeed)
		if _, err := io.Copy(&h, io.NewSectionReader(f, 0, s.size)); err == nil {
			checksum = h.Sum64()
		}
	}
	if j.previous != nil && checksum != 0 && j.previous.checksum == checksum && j.previous.prefix == j.prefix {
		return j.previous
	}
	identity := ""
	if s.settled() {
		identity = s.identity() + j.prefix
	}
	c := j.decodeExport(ctx, f, identity)
	if len(c.Problems) == 0 {
		c.checksum = checksum
	}
	return c
}

func (j job) decodeExport(ctx context.Context, f *os.File, identity string) *Content {
	request := kube.Request{File: j.path, Prefix: j.prefix, Progress: j.progress}
	if j.previous != nil {
		request.Earlier = j.previous.Objects
	}
	objects, format, err := export.Read(ctx, f, request)
	c := &Content{Kind: Export, Format: format, prefix: j.prefix}
	if err == nil {
		c.Identity, c.Objects, c.Revision = identity, objects, objects.Revision
		return c
	}
	// It has no identity, as the cause may lie outside the file and pass.
	problem := services.Invalid.In(j.path, "%v", err)
	errors.As(err, &problem)
	c.Problems = []conditions.Condition{problem}
	return c
}
