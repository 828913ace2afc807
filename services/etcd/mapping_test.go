package etcd

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.etcd.io/bbolt"

	"stillproxy/internal/fixtures"
)

// cp empties a file first, which may be just after bbolt has opened it.
func TestAFileRewrittenBeforeTheTransactionDoesNotHang(t *testing.T) {
	whole, err := os.ReadFile(fixtures.Path("shop/member.db"))
	if err != nil {
		t.Fatal(err)
	}
	for name, content := range map[string][]byte{"emptied": nil, "zeroed": make([]byte, len(whole))} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "db")
			written := os.WriteFile(path, whole, 0o600)
			f, err := os.Open(path)
			if err := errors.Join(written, err); err != nil {
				t.Fatal(err)
			}
			defer f.Close()
			db, err := open(f, int64(len(whole)))
			if err := errors.Join(err, os.WriteFile(path, content, 0o600)); err != nil {
				t.Fatal(err)
			}
			outcome := make(chan error, 1)
			go func() {
				outcome <- guarded(func() error { return viewOnce(db, func(*bbolt.Tx) error { return nil }) })
			}()
			select {
			case err := <-outcome:
				if !errors.Is(err, errDamaged) {
					t.Errorf("got %v, want %v", err, errDamaged)
				}
			case <-time.After(time.Minute):
				t.Error("the read hangs")
			}
		})
	}
}
