package etcd_test

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/testing/fixtures"
	"stillproxy/services/etcd"
	"stillproxy/services/export"
	"stillproxy/services/kube"
)

const (
	specs  = "/registry/services/specs/default/"
	canary = "CANARY"
)

var pageSize = os.Getpagesize()

func refused(t *testing.T, err error, want string) {
	t.Helper()
	if _, ok := errors.AsType[conditions.Condition](err); !ok || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want a problem with %q", err, want)
	}
}

func TestHistoryIsReplayed(t *testing.T) {
	d, err := readDatabase(t, build(t, func(put put) {
		put(specs+"changed", serviceJSON(9))
		put(specs+"deleted", serviceJSON(8))
		put(specs+"back", serviceJSON(7))
		put(specs+"decrypted", []byte("k8s:enc:aescbc:v1:"))
		put(specs+"back", nil)
		put(specs+"compacted", nil)
		put(specs+"changed", serviceJSON(2))
		put(specs+"deleted", nil)
		put(specs+"back", serviceJSON(1))
		put(specs+"decrypted", serviceJSON(3))
	}), quiet)
	check(t, err)
	var got []string
	for _, s := range d.Services {
		got = append(got, fmt.Sprint(s.Name.Name, s.ClusterIPs))
	}
	if want := []string{"back[10.0.0.1]", "changed[10.0.0.2]", "decrypted[10.0.0.3]"}; !slices.Equal(got, want) || len(d.Warnings) > 0 {
		t.Errorf("got %v and warnings %v, want %v", got, d.Warnings, want)
	}
}

func TestASnapshotCutShortAnywhereSaysSo(t *testing.T) {
	whole := load(t, fixtures.Path("shop/snapshot.db"))
	for _, size := range []int{24, 100, 4096, 4128, 8192, 8224, 20000, 65536, 65568, len(whole) - 4096 - 32, len(whole) - 33} {
		_, err := readDatabase(t, save(t, whole[:size]), quiet)
		refused(t, err, "cut short")
	}
}

func TestADatabaseWithAllItsPagesIsNotCalledCutShort(t *testing.T) {
	for _, name := range []string{"shop/snapshot.db", "shop/member.db"} {
		_, err := readDatabase(t, save(t, append(load(t, fixtures.Path(name)), '\n')), quiet)
		refused(t, err, "bytes were added or lost at its end")
	}
	whole := load(t, fixtures.Path("shop/snapshot.db"))
	_, err := readDatabase(t, save(t, whole[:len(whole)-1]), quiet)
	refused(t, err, "bytes were added or lost at its end")
}

func TestAnyChangedByteOfASnapshotIsNoticed(t *testing.T) {
	whole := load(t, fixtures.Path("shop/snapshot.db"))
	for at := 16; at < len(whole); at += 4099 {
		damaged := slices.Clone(whole)
		damaged[at] ^= 1
		_, err := readDatabase(t, save(t, damaged), quiet)
		refused(t, err, "checksum does not match")
	}
}

// A member's database has no checksum, so any outcome is fair but a crash, a hang or a leak.
func TestDamageToAMembersDatabaseIsSurvived(t *testing.T) {
	whole := load(t, fixtures.Path("shop/member.db"))
	secret := bytes.Index(whole, []byte(canary))
	random := rand.New(rand.NewPCG(1, 2))
	path, refusals := save(t, nil), 0
	for range 500 {
		damaged := slices.Clone(whole)
		for range 1 + random.IntN(4) {
			page := random.IntN(len(whole)/4096) * 4096
			switch random.IntN(3) {
			case 0:
				damaged[page+random.IntN(96)] = byte(random.Uint32())
			case 1:
				copy(damaged[page+8:page+4096], whole[random.IntN(len(whole)/4096)*4096+8:])
			default:
				copy(damaged[page+random.IntN(4096):], whole[secret-random.IntN(8):secret+24])
			}
		}
		check(t, os.WriteFile(path, damaged, 0o600))
		if _, err := readDatabase(t, path, quiet); err != nil {
			refusals++
			refused(t, err, "etcdctl snapshot save")
		}
	}
	if refusals < 100 {
		t.Errorf("only %d were refused", refusals)
	}
}

func manySecrets(put put) {
	for i := range 3000 {
		put(fmt.Sprint("/registry/secrets/default/", i), bytes.Repeat([]byte(canary), 200))
	}
	put(specs+"web", serviceJSON(1))
}

// circular points every branch page's first element at the page itself.
func circular(whole []byte) []byte {
	damaged := slices.Clone(whole)
	for at := 0; at+pageSize <= len(damaged); at += pageSize {
		if page := damaged[at:]; binary.NativeEndian.Uint64(page) == uint64(at/pageSize) && binary.NativeEndian.Uint16(page[8:]) == 1 {
			copy(page[24:32], page[:8])
		}
	}
	return damaged
}

func TestPagesThatFormACircleAreRefused(t *testing.T) {
	_, err := readDatabase(t, save(t, circular(load(t, build(t, manySecrets)))), quiet)
	refused(t, err, "the database is damaged")

	// A small bucket lies inline. As a branch, its page would lead to itself.
	small := load(t, build(t, func(put put) { put(specs+"web", serviceJSON(1)) }))
	inline := bytes.LastIndex(small, append([]byte("key"), make([]byte, 24)...)) + len("key") + 16
	binary.NativeEndian.PutUint16(small[inline+8:], 1)
	clear(small[inline+24 : inline+32])
	_, err = readDatabase(t, save(t, small), quiet)
	refused(t, err, "the database is damaged")
}

func TestADatabaseRewrittenWhileItIsRead(t *testing.T) {
	whole := load(t, build(t, manySecrets))
	for name, rewrite := range map[string]func(f *os.File) error{
		"emptied":       func(f *os.File) error { return f.Truncate(0) },
		"made circular": func(f *os.File) error { _, err := f.WriteAt(circular(whole), 0); return err },
	} {
		for _, after := range []int64{0, int64(len(whole)) / 2} {
			t.Run(fmt.Sprint(name, " after ", after), func(t *testing.T) {
				path, done := save(t, whole), false
				check(t, os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
				_, err := readDatabase(t, path, func(at, _ int64) {
					if at > after && !done {
						done = true
						f, err := os.OpenFile(path, os.O_WRONLY, 0)
						check(t, err, rewrite(f), f.Close())
					}
				})
				refused(t, err, "rewritten while it was read")
			})
		}
	}
}

func TestALockedDatabaseIsNotWaitedFor(t *testing.T) {
	path := build(t, manySecrets)
	running, err := bbolt.Open(path, 0o600, nil)
	check(t, err)
	_, err = readDatabase(t, path, quiet)
	refused(t, err, "locked by a running etcd")
	check(t, running.Close())
}

func TestAReadersLockStopsNothing(t *testing.T) {
	for _, name := range []string{"snapshot.db", "member.db"} {
		path := save(t, load(t, fixtures.Path("shop/"+name)))
		reader, err := os.Open(path)
		check(t, err, unix.Flock(int(reader.Fd()), unix.LOCK_EX), unix.FcntlFlock(reader.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}))
		if d, err := readDatabase(t, path, quiet); err != nil || len(d.Services) == 0 {
			t.Errorf("%s: %v", name, err)
		}
		check(t, reader.Close())
	}
}

// On NFS, a write may show late in the file's time.
func TestATransactionDuringTheReadIsNoticed(t *testing.T) {
	path, done := build(t, manySecrets), false
	check(t, os.Truncate(path, 32<<20), os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
	_, err := readDatabase(t, path, func(int64, int64) {
		if !done {
			done = true
			db, err := bbolt.Open(path, 0o600, nil)
			check(t, err)
			check(t, db.Update(func(*bbolt.Tx) error { return nil }), db.Close(), os.Truncate(path, 32<<20), os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
		}
	})
	refused(t, err, "rewritten while it was read")
}

func TestKeysAndValuesOfAnySizeAreReadAsBboltWroteThem(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	d, err := readDatabase(t, build(t, func(put put) {
		for i := range 250 {
			put("/registry/secrets/"+strings.Repeat("k", random.IntN(9000)), make([]byte, random.IntN(20000)))
			put(fmt.Sprint(specs, "s", i), append(bytes.Repeat([]byte(" "), random.IntN(20000)), serviceJSON(i+1)...))
		}
	}), quiet)
	check(t, err)
	if len(d.Services) != 250 || len(d.Warnings) > 0 {
		t.Errorf("%d services, warnings %v", len(d.Services), d.Warnings)
	}
}

func TestAReadLeavesNoLockOrMapping(t *testing.T) {
	path := build(t, manySecrets)
	f, err := os.Open(path)
	check(t, err)
	defer f.Close()
	_, err = etcd.ReadDatabase(t.Context(), f, kube.Request{Progress: quiet})
	check(t, err)
	if bytes.Contains(load(t, "/proc/self/maps"), []byte(path)) {
		t.Error("the file is still mapped")
	}
	starting, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: 1})
	check(t, err)
	check(t, starting.Close())
}

func TestAnotherProgramsDatabase(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	db, err := bbolt.Open(path, 0o600, nil)
	check(t, err)
	check(t, db.Close())
	_, err = readDatabase(t, path, quiet)
	refused(t, err, "not etcd's")
}

func zipped(t *testing.T, entries ...[]byte) []byte {
	t.Helper()
	var out bytes.Buffer
	w := zip.NewWriter(&out)
	for i, data := range entries {
		entry, err := w.Create(fmt.Sprint("/backup/", i))
		check(t, err)
		_, err = entry.Write(data)
		check(t, err)
	}
	check(t, w.Close())
	return out.Bytes()
}

func TestZippedBackups(t *testing.T) {
	scratch := t.TempDir()
	t.Setenv("TMPDIR", scratch)
	read := func(data []byte) (*kube.Objects, error) {
		f, err := os.Open(save(t, data))
		check(t, err)
		defer f.Close()
		objects, _, err := export.Read(t.Context(), f, kube.Request{File: "a.zip", Progress: func(int64, int64) {
			if left, err := os.ReadDir(scratch); err != nil || len(left) > 0 {
				t.Errorf("the unpacked file has a name: %v (%v)", left, err)
			}
		}})
		return objects, err
	}
	snapshot, state := load(t, fixtures.Path("shop/snapshot.db")), []byte(`{"key":"`+canary+`"}`)

	objects, err := read(zipped(t, state, nil, snapshot))
	check(t, err)
	if n := len(kube.Join([]*kube.Objects{objects})[0].Services); n != 19 {
		t.Errorf("%d services", n)
	}
	_, err = read(zipped(t, state))
	refused(t, err, "holds no etcd database")
	_, err = read(zipped(t, snapshot, snapshot))
	refused(t, err, "several databases")
	_, err = read(zipped(t, snapshot[:65536]))
	refused(t, err, "cut short")

	damaged := zipped(t, snapshot)
	damaged[len(damaged)/2] ^= 1
	_, err = read(damaged)
	refused(t, err, "the zip file is damaged")

	// An entry may state any size: a large one is refused, and a small one binds.
	for size, want := range map[uint64]string{17 << 30: "limit of 16 GiB", 4096: "the zip file is damaged"} {
		var out bytes.Buffer
		w := zip.NewWriter(&out)
		entry, err := w.CreateRaw(&zip.FileHeader{Name: "a", UncompressedSize64: size, CompressedSize64: uint64(len(snapshot))})
		check(t, err)
		_, err = entry.Write(snapshot)
		check(t, err, w.Close())
		_, err = read(out.Bytes())
		refused(t, err, want)
	}
}

func TestTheRevisionIsThatOfTheLastWrite(t *testing.T) {
	// The trees are inline, one leaf, and two and three levels deep.
	for _, writes := range []int64{1, 20, 500, 10_000} {
		f, err := os.Open(build(t, func(put put) {
			for i := range writes {
				put(fmt.Sprint("/registry/leases/", i), make([]byte, 100))
			}
		}))
		check(t, err)
		got, err := etcd.ReadDatabase(t.Context(), f, kube.Request{Progress: quiet})
		if check(t, err, f.Close()); got.Revision != writes {
			t.Errorf("revision %d after %d writes", got.Revision, writes)
		}
	}
}
