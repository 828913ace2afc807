// Package etcd reads services out of what etcd leaves in files: v3 databases,
// plain or zipped, and v3 and v2 key dumps. It never talks to etcd.
//
// These files hold Secrets. No value is decoded unless its key is one that
// kube.Wanted names, and no error quotes the input.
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

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"stillproxy/services"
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
		return services.Problem{File: file, Message: string(f)}
	}
	return err
}

// ReadDatabase reads a snapshot, or a copy of a member's database. file is for
// messages. progress is called on the caller's goroutine.
func ReadDatabase(ctx context.Context, file string, f *os.File, progress func(done, total int64)) (*kube.Objects, error) {
	before, err := f.Stat()
	if err != nil {
		return nil, err
	}
	size := before.Size()
	if size > maxDatabase {
		return nil, inFile(file, errTooLarge)
	}
	rewritten := func() bool {
		now, err := f.Stat()
		return err != nil || now.Size() != size || !now.ModTime().Equal(before.ModTime())
	}

	checksum := make(chan error, 1)
	go func() { checksum <- verifyChecksum(ctx, f, size) }()
	var objects *kube.Objects
	err = withMapping(ctx, f, size, rewritten, func(m *mapping, tx *bbolt.Tx) (err error) {
		r := &database{ctx: ctx, mapping: m, size: size, progress: progress}
		objects, err = r.read(file, f, tx)
		return err
	})
	mismatch := <-checksum

	switch {
	case ctx.Err() != nil:
		err = ctx.Err()
	case errors.Is(err, errLocked):
	case rewritten():
		err = errRewritten
	case errors.Is(err, errCutShort):
	case errors.Is(err, errNotDatabase) && hasMagic(f) && size < 1<<16:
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

// verifyChecksum goes by etcd's own rule: a snapshot is whole pages and their
// SHA-256, and a member's database is whole pages alone.
func verifyChecksum(ctx context.Context, f *os.File, size int64) error {
	if size%512 != sha256.Size {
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

type database struct {
	ctx      context.Context
	mapping  *mapping
	size     int64
	progress func(done, total int64)
}

func (d *database) read(file string, f *os.File, tx *bbolt.Tx) (*kube.Objects, error) {
	if rest := d.size % 512; tx.Size() > d.size || rest != 0 && rest != sha256.Size {
		return nil, errCutShort
	}
	err := checkPages(f, tx, func(done int64) error {
		d.progress(done/2, d.size)
		return d.ctx.Err()
	})
	if err != nil {
		return nil, err
	}
	bucket := tx.Bucket([]byte("key"))
	if bucket == nil {
		return nil, errNotEtcd
	}
	current, err := d.replay(bucket.Cursor())
	if err != nil {
		return nil, err
	}
	return kube.ReadValues(d.ctx, file, func(add kube.AddValue) error {
		for _, r := range current {
			if err := add(r.key, len(r.mapped), func() ([]byte, error) { return d.value(r) }); err != nil {
				return err
			}
		}
		return nil
	})
}

// record is one revision of a key: an mvccpb.KeyValue, still in the mapping.
type record struct {
	key    string
	mapped []byte
	order  int
}

// replay goes through the history and returns the last revision of each wanted
// key that was not deleted.
func (d *database) replay(cursor *bbolt.Cursor) ([]*record, error) {
	const revisionSize = 8 + 1 + 8 // main, '_', sub; a deletion has a 't' after it
	latest := map[string]*record{}
	var before []byte
	var seen, reported int64
	order := 0
	for revision, mapped := cursor.First(); revision != nil; revision, mapped = cursor.Next() {
		deleted := len(revision) == revisionSize+1 && revision[revisionSize] == 't'
		if len(revision) != revisionSize && !deleted || revision[8] != '_' || bytes.Compare(before, revision) >= 0 {
			return nil, errDamaged
		}
		before, order = revision, order+1
		key, ok := keyOf(mapped)
		switch {
		case !ok:
			return nil, errDamaged
		case deleted:
			delete(latest, string(key))
		case latest[string(key)] != nil:
			r := latest[string(key)]
			r.mapped, r.order = mapped, order
		case kube.Wanted(key):
			r := &record{string(key), mapped, order}
			if latest[r.key] = r; len(latest) > maxKeys {
				return nil, fault(fmt.Sprintf("the database is past the limit of %d services, endpoints objects and nodes: export only the namespaces that this host needs", maxKeys))
			}
		}
		d.mapping.touched(len(mapped))
		if seen += int64(len(mapped)); seen-reported > 1<<20 {
			reported = seen
			d.progress((d.size+min(seen, d.size))/2, d.size)
		}
	}
	// In the order of the history, neighbours share pages.
	return slices.SortedFunc(maps.Values(latest), func(a, b *record) int { return cmp.Compare(a.order, b.order) }), nil
}

// keyOf reads only the first field of an mvccpb.KeyValue, as decoding all of it
// would copy every value in the database.
func keyOf(mapped []byte) ([]byte, bool) {
	field, wireType, n := protowire.ConsumeTag(mapped)
	if n < 0 || field != 1 || wireType != protowire.BytesType {
		return nil, false
	}
	key, n := protowire.ConsumeBytes(mapped[n:])
	return key, n >= 0
}

func (d *database) value(r *record) ([]byte, error) {
	var kv mvccpb.KeyValue
	err := guarded(func() error {
		if len(r.mapped) > maxRecord || proto.Unmarshal(r.mapped, &kv) != nil {
			return errDamaged
		}
		return nil
	})
	d.mapping.touched(len(r.mapped))
	return kv.Value, err
}
