package etcd_test

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"stillproxy/services"
	"stillproxy/services/export"
	"stillproxy/services/kube"
)

func check(t testing.TB, errs ...error) {
	t.Helper()
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

// put adds a revision to the history. A nil value deletes the key.
type put func(key string, value []byte)

// build writes a member's database as etcd lays it out, and returns its path.
func build(t testing.TB, history func(put)) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "db")
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true, NoFreelistSync: true})
	check(t, err)
	var tx *bbolt.Tx
	var bucket *bbolt.Bucket
	begin := func() {
		tx, err = db.Begin(true)
		check(t, err)
		bucket, err = tx.CreateBucketIfNotExists([]byte("key"))
		check(t, err)
		bucket.FillPercent = 0.9
	}
	begin()
	var revision uint64
	history(func(key string, value []byte) {
		revision++
		id := binary.BigEndian.AppendUint64(append(binary.BigEndian.AppendUint64(nil, revision), '_'), 0)
		if value == nil {
			id = append(id, 't')
		}
		record, err := proto.Marshal(&mvccpb.KeyValue{Key: []byte(key), Value: value, ModRevision: int64(revision)})
		check(t, err, bucket.Put(id, record))
		if revision%2000 == 0 {
			check(t, tx.Commit())
			begin()
		}
	})
	var size int64
	check(t, tx.Commit(), db.View(func(tx *bbolt.Tx) error { size = tx.Size(); return nil }))
	check(t, db.Close(), os.Truncate(path, size))
	return path
}

// seal makes a snapshot of a member's database.
func seal(t testing.TB, path string) string {
	t.Helper()
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	check(t, err)
	sum := sha256.New()
	_, err = io.Copy(sum, f)
	check(t, err)
	_, err = f.Write(sum.Sum(nil))
	check(t, err, f.Close())
	return path
}

func save(t testing.TB, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "db")
	check(t, os.WriteFile(path, data, 0o600))
	return path
}

func load(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return data
}

func quiet(int64, int64) {}

func readDatabase(t testing.TB, path string, progress func(done, total int64)) (*services.Document, error) {
	t.Helper()
	f, err := os.Open(path)
	check(t, err)
	defer f.Close()
	objects, _, err := export.Read(t.Context(), f, kube.Request{File: "a.db", Progress: progress})
	if err != nil {
		return nil, err
	}
	return kube.Join([]*kube.Objects{objects})[0], nil
}

func serviceJSON(lastByte int) []byte {
	return fmt.Appendf(nil, `{"kind":"Service","spec":{"clusterIP":"10.0.0.%d","ports":[{"port":80}]}}`, lastByte)
}
