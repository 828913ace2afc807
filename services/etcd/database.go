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
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"stillproxy/internal/conditions"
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

// fault is a message about the file as a whole.
type fault string

func (f fault) Error() string { return string(f) }

const (
	errCutShort    = fault("the snapshot is cut short: " + takeAnother)
	errLength      = fault("the database is damaged, as bytes were added or lost at its end: " + takeAnother)
	errChecksum    = fault("the snapshot is damaged, as its checksum does not match: " + takeAnother)
	errDamaged     = fault("the database is damaged: " + takeAnother)
	errNotDatabase = fault("this is not an etcd database, or its start is damaged: " + takeAnother)
	errNotEtcd     = fault("this is a bbolt database, but not etcd's: take one with etcdctl snapshot save")
	errLocked      = fault("the database is locked by a running etcd: use etcdctl snapshot save, and read the snapshot")
	errRewritten   = fault("the snapshot was rewritten while it was read: write it under another name, and rename it when it is whole")
	errTooLarge    = fault("the database is past the limit of 16 GiB: export only the services, with etcdctl get or kubectl")
)

// inFile makes a fault a problem of the file.
func inFile(file string, err error) error {
	if f, ok := errors.AsType[fault](err); ok {
		return conditions.Condition{File: file, Message: string(f)}
	}
	return err
}

// Prefix picks one of the clusters in an etcd, by its API server's
// --etcd-prefix. The empty one refuses a file that holds several.
type Prefix string

// ReadDatabase reads a snapshot, or a copy of a member's database. file is for
// messages. progress is called on the caller's goroutine.
func ReadDatabase(ctx context.Context, file string, f *os.File, progress func(done, total int64)) (*kube.Objects, error) {
	return Prefix("").ReadDatabase(ctx, file, f, progress)
}

// ReadDatabase is the function of that name, for one cluster.
func (p Prefix) ReadDatabase(ctx context.Context, file string, f *os.File, progress func(done, total int64)) (*kube.Objects, error) {
	before, err := f.Stat()
	if err != nil {
		return nil, err
	}
	size := before.Size()
	if size > maxDatabase {
		return nil, inFile(file, errTooLarge)
	}
	if !hasChecksum(size) && isLive(f) {
		return nil, inFile(file, errLocked)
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
	case !valid:
		err = errNotDatabase
	case m.Pages > uint64(size)/uint64(m.PageSize):
		err = errCutShort
	case size%512 != 0 && !hasChecksum(size):
		err = errLength
	default:
		objects, err = p.readPages(ctx, file, &pages{file: f, meta: m, report: func(done int64) error {
			progress(done, size)
			return ctx.Err()
		}})
	}
	mismatch := <-checksum

	switch {
	case ctx.Err() != nil:
		err = ctx.Err()
	case rewritten():
		err = errRewritten
	case errors.Is(err, errCutShort):
	case errors.Is(err, errNotDatabase) && hasMagic(f) && size < minPageSize:
		err = errCutShort
	default:
		err = cmp.Or(mismatch, err)
	}
	if err != nil {
		return nil, inFile(file, err)
	}
	progress(size, size)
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
	const step = 4 << 20
	sum, buffer := sha256.New(), make([]byte, 128<<10)
	end := size - sha256.Size
	for at := int64(0); at < end && ctx.Err() == nil; at += step {
		if _, err := io.CopyBuffer(sum, io.NewSectionReader(f, at, min(step, end-at)), buffer); err != nil {
			return err
		}
	}
	recorded := make([]byte, sha256.Size)
	if _, err := f.ReadAt(recorded, end); err != nil || !bytes.Equal(recorded, sum.Sum(nil)) {
		return errChecksum
	}
	return nil
}

func (p Prefix) readPages(ctx context.Context, file string, db *pages) (*kube.Objects, error) {
	current, err := replay(db)
	if err != nil {
		return nil, err
	}
	return kube.ReadCluster(ctx, file, string(p), func(add kube.AddValue) error {
		for _, r := range current {
			if err := add(r.key, int(r.size), func() ([]byte, error) { return r.value(db.file) }); err != nil {
				return err
			}
		}
		return nil
	})
}

// record is one revision of a key: an mvccpb.KeyValue, still in the file.
type record struct {
	key         string
	start, size int64
	order       int
}

// replay goes through the history and returns the last revision of each wanted
// key that was not deleted.
func replay(db *pages) ([]*record, error) {
	const revisionSize = 8 + 1 + 8 // main, '_', sub; a deletion has a 't' after it
	latest := map[string]*record{}
	var before []byte
	order := 0
	err := db.bucket("key", func(id, kv extent, isBucket bool) error {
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
		case kube.Wanted(key):
			r := &record{string(key), kv.start, kv.size, order}
			if latest[r.key] = r; len(latest) > maxKeys {
				return fault(fmt.Sprintf("the database is past the limit of %d services, endpoints objects and nodes: export only the namespaces that this host needs", maxKeys))
			}
		}
		return nil
	})
	// In the order of the history, neighbours share pages.
	return slices.SortedFunc(maps.Values(latest), func(a, b *record) int { return cmp.Compare(a.order, b.order) }), err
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
