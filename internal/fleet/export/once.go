package export

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"stillproxy/services/export"
)

// Once replaces the file by a whole export that check accepts, so the file's age is that of the last success.
func (e *Exporter) Once(ctx context.Context, check func(ctx context.Context, path string) error) error {
	unlock, err := e.lock(ctx)
	if err == nil {
		defer unlock()
		err = e.replace(ctx, check)
	}
	if err != nil {
		return fmt.Errorf("%w; %s is left as it was", err, e.File)
	}
	return nil
}

func (e *Exporter) replace(ctx context.Context, check func(context.Context, string) error) error {
	ctx, cancel := e.limited(ctx)
	defer cancel()
	// With one name under a lock, a draft that a killed run left behind is removed by the next.
	draft := e.hidden(".tmp")
	_ = os.Remove(draft)
	f, err := os.OpenFile(draft, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer os.Remove(draft)
	defer f.Close()
	fetch := e.fetch
	if e.command == nil {
		fetch = e.dump
	}
	if err := fetch(ctx, f); err != nil {
		return fmt.Errorf("%s failed: %w", e.from, err)
	}
	if err := cmp.Or(f.Chmod(e.mode(0o600)), f.Sync(), f.Close()); err != nil {
		return err
	}
	if old := withoutHeaders(e.File); len(old) > 0 && bytes.Equal(old, withoutHeaders(draft)) {
		return os.Chtimes(e.File, time.Time{}, time.Now())
	}
	if err := check(ctx, draft); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return os.Rename(draft, e.File)
}

// withoutHeaders leaves out what changes with every write to any key, which is no reason to reload.
func withoutHeaders(path string) []byte {
	text, _ := os.ReadFile(path)
	return regexp.MustCompile(`\{"header":\{[^}]*\}`).ReplaceAll(text, nil)
}

// dump writes our keys as "etcdctl get -w json" would. It tries for long enough to outlast an election.
func (e *Exporter) dump(ctx context.Context, f *os.File) error {
	var kvs []*mvccpb.KeyValue
	var revision int64
	list := func(ctx context.Context, m *member) (err error) {
		kvs = []*mvccpb.KeyValue{}
		revision, err = e.list(ctx, m, func(kv *mvccpb.KeyValue) { kvs = append(kvs, kv) })
		return err
	}
	for failures := 0; ; failures++ {
		err := e.session(ctx, failures, nil, list)
		switch {
		case err == nil:
			text, _ := json.Marshal(kvs) // it has only bytes and numbers
			_, err = fmt.Fprintf(f, `{"header":{"revision":%d},"kvs":%s%s`, revision, text, export.WholeMark)
			return err
		case failures == 4:
			return err
		case !pause(ctx, time.Second):
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}
