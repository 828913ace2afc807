package etcd

import (
	"encoding/binary"
	"errors"
	"io"

	"go.etcd.io/bbolt"
)

// bbolt's file format, which is frozen.
const (
	pageHeader   = 16 // id uint64, flags uint16, count uint16, overflow uint32
	elementSize  = 16
	bucketHeader = 16 // root uint64, sequence uint64; with root 0 a page follows inline

	branchPage    = 1
	leafPage      = 2
	bucketElement = 1

	// maxDepth is past any balanced tree of maxDatabase.
	maxDepth = 64
)

var native = binary.NativeEndian

// checkPages makes sure that the pages form a tree, and that each element lies
// within its page. bbolt trusts both: a circle would take all memory or
// overflow the stack, which cannot be recovered from. Its own Check has the
// same trust, and panics on a goroutine of its own.
func checkPages(file io.ReaderAt, tx *bbolt.Tx, report func(done int64) error) error {
	pageSize := int64(tx.DB().Info().PageSize)
	if pageSize < 512 || pageSize > 1<<24 || tx.Size() <= 0 {
		return errDamaged
	}
	c := pageCheck{file: file, pageSize: pageSize, used: make([]bool, tx.Size()/pageSize), report: report}
	return c.tree(uint64(tx.Cursor().Bucket().Root()), 0)
}

type pageCheck struct {
	file           io.ReaderAt
	pageSize       int64
	used           []bool
	buffers        [maxDepth][]byte
	done, reported int64
	report         func(done int64) error
}

func (c *pageCheck) tree(id uint64, depth int) error {
	if id >= uint64(len(c.used)) || depth >= maxDepth {
		return errDamaged
	}
	start := int64(id) * c.pageSize
	// Enough for the elements of most pages.
	page, err := c.read(depth, start, 512)
	if err != nil {
		return err
	}
	flags, count, pages := native.Uint16(page[8:]), int64(native.Uint16(page[10:])), 1+uint64(native.Uint32(page[12:]))
	span, head := int64(pages)*c.pageSize, pageHeader+count*elementSize
	if native.Uint64(page) != id || id+pages > uint64(len(c.used)) || head > span || flags != leafPage && (flags != branchPage || count == 0) {
		return errDamaged
	}
	if err := c.use(id, pages); err != nil {
		return err
	}
	if head > int64(len(page)) {
		if page, err = c.read(depth, start, head); err != nil {
			return err
		}
	}
	for at := int64(pageHeader); at < head && err == nil; at += elementSize {
		field := func(i int64) int64 { return int64(native.Uint32(page[at+4*i:])) }
		switch {
		case flags == branchPage && at+field(0)+field(1) <= span: // position, key size, page id
			err = c.tree(native.Uint64(page[at+8:]), depth+1)
		case flags == branchPage || at+field(1)+field(2)+field(3) > span: // flags, position, key size, value size
			err = errDamaged
		case field(0)&bucketElement != 0:
			err = c.bucket(start+at+field(1)+field(2), field(3), depth+1)
		}
	}
	return err
}

func (c *pageCheck) bucket(start, size int64, depth int) error {
	if size < bucketHeader || size > 2*c.pageSize || depth >= maxDepth {
		return errDamaged
	}
	value, err := c.read(depth, start, size)
	if err != nil {
		return err
	}
	if root := native.Uint64(value); root != 0 {
		return c.tree(root, depth)
	}
	page := value[bucketHeader:]
	if len(page) < pageHeader || native.Uint16(page[8:]) != leafPage {
		return errDamaged
	}
	for i := range int(native.Uint16(page[10:])) {
		at := pageHeader + i*elementSize
		if at+elementSize > len(page) {
			return errDamaged
		}
		field := func(i int) int64 { return int64(native.Uint32(page[at+4*i:])) }
		if int64(at)+field(1)+field(2)+field(3) > int64(len(page)) {
			return errDamaged
		}
	}
	return nil
}

func (c *pageCheck) use(first, pages uint64) error {
	for id := first; id < first+pages; id++ {
		if c.used[id] {
			return errDamaged
		}
		c.used[id] = true
	}
	if c.done += int64(pages) * c.pageSize; c.done-c.reported < 1<<20 {
		return nil
	}
	c.reported = c.done
	return c.report(c.done)
}

// read returns bytes that last until the next read at that depth.
func (c *pageCheck) read(depth int, start, size int64) ([]byte, error) {
	if int64(cap(c.buffers[depth])) < size {
		c.buffers[depth] = make([]byte, size)
	}
	buffer := c.buffers[depth][:size]
	_, err := c.file.ReadAt(buffer, start)
	if errors.Is(err, io.EOF) {
		return nil, errCutShort
	}
	return buffer, err
}
