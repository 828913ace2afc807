package etcd

import (
	"context"
	"encoding/binary"
	"os"
)

// Revision returns the revision of the last write in a database, plain or
// zipped. Read it with ReadDatabase or ReadZip first, which check it.
func Revision(ctx context.Context, f *os.File) (revision int64, err error) {
	if !hasMagic(f) {
		if f, err = unzip(ctx, f, func(int64, int64) {}); err != nil {
			return 0, err
		}
		defer f.Close()
	}
	m, valid := latestMeta(f)
	if !valid {
		return 0, errNotDatabase
	}
	db := &pages{file: f, meta: m, lastLeaf: true, report: func(int64) error { return ctx.Err() }}
	err = db.bucket("key", func(id, _ extent, _ bool) error {
		main, err := id.first(f, 8)
		if len(main) == 8 {
			revision = int64(binary.BigEndian.Uint64(main))
		}
		return err
	})
	return revision, err
}
