package etcd

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"io"

	"stillproxy/services/internal/progress"
)

// bbolt's file format, which is frozen. The library cannot read it for us: it
// refuses a file that any reader has locked, and it trusts the pages, so that a
// damaged one can crash it or send it round in a circle.
const (
	pageHeader   = 16 // id uint64, flags uint16, count uint16, overflow uint32
	elementSize  = 16
	bucketHeader = 16 // root uint64, sequence uint64; with root 0 a page follows inline

	branchPage    = 1
	leafPage      = 2
	bucketElement = 1

	formatVersion            = 2
	minPageSize, maxPageSize = 512, 1 << 24
	// maxDepth is past any balanced tree of maxDatabase.
	maxDepth = 64
)

var native = binary.NativeEndian

// meta is the body of each of the first two pages.
type meta struct {
	Magic, Version, PageSize, Flags uint32
	Root, Sequence, FreeList        uint64
	Pages, Transaction, Checksum    uint64
}

func metaAt(file io.ReaderAt, start int64) (m meta, valid bool) {
	page := make([]byte, pageHeader+binary.Size(m))
	if _, err := file.ReadAt(page, start); err != nil || !IsDatabase(page) {
		return m, false
	}
	_, _ = binary.Decode(page[pageHeader:], native, &m)
	sum := fnv.New64a()
	_, _ = sum.Write(page[pageHeader : len(page)-8])
	return m, m.Checksum == sum.Sum64() && m.Version == formatVersion && m.PageSize >= minPageSize && m.PageSize <= maxPageSize
}

// latestMeta returns the last transaction that was written in full.
func latestMeta(file io.ReaderAt) (meta, bool) {
	first, valid := metaAt(file, 0)
	for size := uint32(minPageSize); size <= maxPageSize; size *= 2 {
		if valid && size != first.PageSize {
			continue
		}
		if second, ok := metaAt(file, int64(size)); ok && second.PageSize == size && (!valid || second.Transaction > first.Transaction) {
			return second, true
		}
	}
	return first, valid
}

// extent is a stretch of the file.
type extent struct {
	start, size int64
	head        []byte // its first bytes, if they are at hand
}

func (e extent) part(offset, size int64) extent {
	have := int64(len(e.head))
	return extent{e.start + offset, size, e.head[min(offset, have):min(offset+size, have)]}
}

// first returns the first n bytes, or all if there are fewer.
func (e extent) first(file io.ReaderAt, n int64) ([]byte, error) {
	if n = min(n, e.size); n <= int64(len(e.head)) {
		return e.head[:n], nil
	}
	data := make([]byte, n)
	return data, readAt(file, data, e.start)
}

func readAt(file io.ReaderAt, data []byte, start int64) error {
	_, err := file.ReadAt(data, start)
	if errors.Is(err, io.EOF) {
		return errCutShort
	}
	return err
}

// visitor is given one element of a bucket. The heads last only until it returns.
type visitor func(key, value extent, isBucket bool) error

// pages walks a database's trees, and reads no page twice.
type pages struct {
	file           io.ReaderAt
	meta           meta
	used           []bool
	buffers        [maxDepth][]byte
	done, reported int64
	report         func(done int64) error
}

// bucket visits the elements of a top-level bucket, in the order of their keys.
func (p *pages) bucket(name string, visit visitor) error {
	p.used = make([]bool, p.meta.Pages)
	var found []byte
	var place extent
	err := p.tree(p.meta.Root, 0, func(key, value extent, isBucket bool) error {
		text, err := key.first(p.file, int64(len(name))+1)
		if err == nil && isBucket && string(text) == name {
			found, err = value.first(p.file, 2*int64(p.meta.PageSize))
			found = bytes.Clone(found)
			place = extent{value.start, value.size, found}
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case found == nil:
		return errNotEtcd
	case len(found) >= bucketHeader && native.Uint64(found) != 0:
		return p.tree(native.Uint64(found), 0, visit)
	case len(found) < bucketHeader+pageHeader || native.Uint16(found[bucketHeader+8:]) != leafPage:
		return errDamaged
	}
	return p.elements(place.part(bucketHeader, place.size-bucketHeader), 0, visit)
}

func (p *pages) tree(id uint64, depth int, visit visitor) error {
	if id >= p.meta.Pages || depth >= maxDepth {
		return errDamaged
	}
	size := int64(p.meta.PageSize)
	if p.buffers[depth] == nil {
		p.buffers[depth] = make([]byte, size)
	}
	head := p.buffers[depth]
	if err := readAt(p.file, head, int64(id)*size); err != nil {
		return err
	}
	count := 1 + uint64(native.Uint32(head[12:]))
	if native.Uint64(head) != id || id+count > p.meta.Pages {
		return errDamaged
	}
	if err := p.use(id, count); err != nil {
		return err
	}
	return p.elements(extent{int64(id) * size, int64(count) * size, head}, depth, visit)
}

func (p *pages) elements(page extent, depth int, visit visitor) error {
	flags, count := native.Uint16(page.head[8:]), int64(native.Uint16(page.head[10:]))
	end := pageHeader + count*elementSize
	if end > page.size || flags != leafPage && (flags != branchPage || count == 0) {
		return errDamaged
	}
	table, err := page.first(p.file, end)
	for at := int64(pageHeader); at < end && err == nil; at += elementSize {
		field := func(i int64) int64 { return int64(native.Uint32(table[at+4*i:])) }
		switch {
		case flags == branchPage && at+field(0)+field(1) <= page.size: // position, key size, page id
			err = p.tree(native.Uint64(table[at+8:]), depth+1, visit)
		case flags == branchPage || at+field(1)+field(2)+field(3) > page.size: // flags, position, key size, value size
			err = errDamaged
		default:
			err = visit(page.part(at+field(1), field(2)), page.part(at+field(1)+field(2), field(3)), field(0)&bucketElement != 0)
		}
	}
	return err
}

func (p *pages) use(first, count uint64) error {
	for id := first; id < first+count; id++ {
		if p.used[id] {
			return errDamaged
		}
		p.used[id] = true
	}
	p.done += int64(count) * int64(p.meta.PageSize)
	if p.done-p.reported < progress.Step {
		return nil
	}
	p.reported = p.done
	return p.report(p.done)
}
