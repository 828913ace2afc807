// Package etcd reads services out of what etcd leaves in files: v3 databases,
// plain or zipped, and v3 and v2 key dumps. It never talks to etcd.
//
// These files hold Secrets. No value is decoded unless its key is one that
// kube.Wanted names, and no error quotes a value.
package etcd

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"stillproxy/services/internal/progress"
	"stillproxy/services/kube"
)

const (
	maxDatabase = 16 << 30
	// maxRecord is far above what etcd accepts; it keeps a damaged length from costing memory.
	maxRecord = 64 << 20
	// maxKeys bounds the index of a database that is all services.
	maxKeys = 1_000_000
)

const takeAnother = "copy it again, or take a new one with etcdctl snapshot save"

var (
	errCutShort    = errors.New("the snapshot is cut short: " + takeAnother)
	errLength      = errors.New("the database is damaged, as bytes were added or lost at its end: " + takeAnother)
	errChecksum    = errors.New("the snapshot is damaged, as its checksum does not match: " + takeAnother)
	errDamaged     = errors.New("the database is damaged: " + takeAnother)
	errNotDatabase = errors.New("this is not an etcd database, or its start is damaged: " + takeAnother)
	errNotEtcd     = errors.New("this is a bbolt database, but not etcd's: take one with etcdctl snapshot save")
	errLocked      = errors.New("the database is locked by a running etcd: use etcdctl snapshot save, and read the snapshot")
	errRewritten   = errors.New("the snapshot was rewritten while it was read: write it under another name, and rename it when it is whole")
	errTooLarge    = errors.New("the database is past the limit of 16 GiB: export only the services, with etcdctl get or kubectl")
)

// ReadDatabase reads a snapshot, or a copy of a member's database.
func ReadDatabase(ctx context.Context, f *os.File, r kube.Request) (*kube.Objects, error) {
	before, err := f.Stat()
	if err != nil {
		return nil, err
	}
	size := before.Size()
	if size > maxDatabase {
		return nil, errTooLarge
	}
	if !hasChecksum(size) && isLive(f) {
		return nil, errLocked
	}
	m, valid := latestMeta(f)
	rewritten := func() bool {
		// etcd overwrites no page of a transaction until it has written the next.
		latest, _ := latestMeta(f)
		now, err := f.Stat()
		return err != nil || latest != m || now.Size() != size || !now.ModTime().Equal(before.ModTime())
	}

	checksum := make(chan error, 1)
	go func() { checksum <- verifyChecksum(ctx, f, size) }()
	var objects *kube.Objects
	switch {
	case !valid && size < minPageSize && hasMagic(f):
		err = errCutShort
	case !valid:
		err = errNotDatabase
	case m.Pages > uint64(size)/uint64(m.PageSize):
		err = errCutShort
	case size%512 != 0 && !hasChecksum(size):
		err = errLength
	default:
		objects, err = readPages(ctx, r, &pages{file: f, meta: m, report: func(done int64) error {
			r.Progress(min(done, size), size)
			return ctx.Err()
		}})
	}
	mismatch := <-checksum

	switch {
	case rewritten():
		err = errRewritten
	case !errors.Is(err, errCutShort):
		err = cmp.Or(mismatch, err)
	}
	if err != nil {
		return nil, err
	}
	r.Progress(size, size)
	return objects, nil
}

// IsDatabase reports whether a file that starts with head is a bbolt database.
func IsDatabase(head []byte) bool {
	return len(head) > pageHeader && bytes.HasPrefix(head[pageHeader:], []byte{0xed, 0xda, 0x0c, 0xed})
}

func hasMagic(r io.ReaderAt) bool {
	var head [32]byte
	n, _ := r.ReadAt(head[:], 0)
	return IsDatabase(head[:n])
}

// hasChecksum goes by etcd's own rule: a snapshot is whole pages and their
// SHA-256, and a member's database is whole pages alone.
func hasChecksum(size int64) bool { return size%512 == sha256.Size }

func verifyChecksum(ctx context.Context, f *os.File, size int64) error {
	if !hasChecksum(size) {
		return nil
	}
	sum, end := sha256.New(), size-sha256.Size
	if _, err := io.CopyBuffer(sum, progress.Reader(ctx, io.NewSectionReader(f, 0, end), nil), make([]byte, 128<<10)); err != nil {
		return err
	}
	recorded := make([]byte, sha256.Size)
	if _, err := f.ReadAt(recorded, end); err != nil || !bytes.Equal(recorded, sum.Sum(nil)) {
		return errChecksum
	}
	return nil
}

func readPages(ctx context.Context, r kube.Request, db *pages) (*kube.Objects, error) {
	current, revision, err := replay(db)
	if err != nil {
		return nil, err
	}
	objects, err := kube.ReadValues(ctx, r, func(add kube.AddValue) error {
		for _, r := range current {
			if err := add(r.key, int(r.size), func() ([]byte, error) { return r.value(db.file) }); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		objects.Whole, objects.Revision = true, max(revision, compactedAt(db))
	}
	return objects, err
}

// compactedAt returns the revision of the last compaction, or zero. If the last
// writes were deletions, the keys have no trace of them any more.
func compactedAt(db *pages) (revision int64) {
	const name = "finishedCompactRev"
	_ = db.bucket("meta", func(key, value extent, _ bool) error { // the keys' revision is good without it
		if found, _ := key.first(db.file, int64(len(name))+1); string(found) == name {
			main, _ := value.first(db.file, 8)
			_, _ = binary.Decode(main, binary.BigEndian, &revision)
		}
		return nil
	})
	return revision
}

// record is one revision of a key: an mvccpb.KeyValue, still in the file.
type record struct {
	key         string
	start, size int64
	order       int
}

// replay goes through the history and returns the last revision of each wanted
// key that was not deleted, and the number of the last write to any key.
func replay(db *pages) (current []*record, lastWrite int64, err error) {
	const revisionSize = 8 + 1 + 8 // main, '_', sub; a deletion has a 't' after it
	latest := map[string]*record{}
	var before []byte
	order := 0
	err = db.bucket("key", func(id, kv extent, isBucket bool) error {
		revision, err := id.first(db.file, revisionSize+2)
		if err != nil {
			return err
		}
		deleted := len(revision) == revisionSize+1 && revision[revisionSize] == 't'
		if isBucket || len(revision) != revisionSize && !deleted || revision[8] != '_' || bytes.Compare(before, revision) >= 0 {
			return errDamaged
		}
		before, order = append(before[:0], revision...), order+1
		key, err := keyOf(db.file, kv)
		switch {
		case err != nil:
			return err
		case deleted:
			delete(latest, string(key))
		case latest[string(key)] != nil:
			r := latest[string(key)]
			r.start, r.size, r.order = kv.start, kv.size, order
		case kube.Wanted(string(key)):
			r := &record{string(key), kv.start, kv.size, order}
			if latest[r.key] = r; len(latest) > maxKeys {
				return fmt.Errorf("the database is past the limit of %d services, endpoints objects and nodes: export only the namespaces that this host needs", maxKeys)
			}
		}
		return nil
	})
	_, _ = binary.Decode(before, binary.BigEndian, &lastWrite) // zero without keys
	// In the order of the history, neighbours share pages.
	return slices.SortedFunc(maps.Values(latest), func(a, b *record) int { return cmp.Compare(a.order, b.order) }), lastWrite, err
}

// These fields of an mvccpb.KeyValue are read in place, as decoding all of it
// would copy every value in the database.
const keyField, valueField = 1, 5

func keyOf(file io.ReaderAt, kv extent) ([]byte, error) {
	for _, size := range []int64{128, 4 << 10, maxRecord} {
		head, err := kv.first(file, size)
		if err != nil {
			return nil, err
		}
		field, wireType, n := protowire.ConsumeTag(head)
		if n < 0 || field != keyField || wireType != protowire.BytesType {
			break
		}
		if key, n := protowire.ConsumeBytes(head[n:]); n >= 0 {
			return key, nil
		}
	}
	return nil, errDamaged
}

func (r *record) value(file io.ReaderAt) ([]byte, error) {
	if r.size > maxRecord {
		return nil, errDamaged
	}
	data := make([]byte, r.size)
	if err := readAt(file, data, r.start); err != nil {
		return nil, err
	}
	var value []byte
	for len(data) > 0 {
		field, wireType, n := protowire.ConsumeField(data)
		if n < 0 {
			return nil, errDamaged
		} else if field == valueField && wireType == protowire.BytesType {
			value, _ = protowire.ConsumeBytes(data[protowire.SizeTag(field):])
		}
		data = data[n:]
	}
	return value, nil
}
