package etcd

import (
	"context"
	"encoding/binary"
	"os"
)

// Revision returns the revision of a database, plain or zipped.
// Read it with ReadDatabase or ReadZip first, which check it.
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
	note := func(id extent) error {
		main, err := id.first(f, 8)
		if len(main) == 8 {
			revision = max(revision, int64(binary.BigEndian.Uint64(main)))
		}
		return err
	}
	db := &pages{file: f, meta: m, lastLeaf: true, report: func(int64) error { return ctx.Err() }}
	if err := db.bucket("key", func(id, _ extent, _ bool) error { return note(id) }); err != nil {
		return 0, err
	}
	// If the last writes were deletions, a compaction has removed their trace from the keys.
	const compacted = "finishedCompactRev"
	db.lastLeaf, db.descending = false, false
	_ = db.bucket("meta", func(key, value extent, _ bool) error { // the keys' revision is good without it
		if name, _ := key.first(f, int64(len(compacted))+1); string(name) == compacted {
			return note(value)
		}
		return nil
	})
	return revision, nil
}
