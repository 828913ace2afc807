package pull

import (
	"cmp"
	"log/slog"
	"os"
	"slices"
	"time"

	"stillproxy/services/published"
	"stillproxy/services/tomlfile"
)

// renewedWithin is three of the publisher's renewals. A file that lags the
// newest by more is no longer being renewed.
const renewedWithin = 30 * time.Second

// edition is one valid file. It never changes.
type edition struct {
	published.File
	from    string
	checked time.Time // File.Checked, or else the time that the server gives it, if any
	renewed time.Time // the same on this node's clock
	tag     string    // see server.tag

	received     time.Time
	seenChanging bool // it replaced another text while this process watched the server
}

// choose returns the highest revision among the files that are being renewed.
//
// The node's own file competes too. So a lower revision wins only if it was
// renewed well after every higher one, and then etcd itself has gone back.
// Times of day can be wrong, so this process must also have seen that happen.
func choose(own *edition, served []*edition) *edition {
	served = slices.DeleteFunc(slices.Clone(served), func(e *edition) bool { return e == nil })
	if own != nil {
		lastHigher := own.received
		for _, e := range served {
			if e.Revision >= own.Revision && e.seenChanging && e.received.After(lastHigher) {
				lastHigher = e.received
			}
		}
		served = slices.DeleteFunc(served, func(e *edition) bool {
			return e.Revision < own.Revision && (!e.seenChanging || e.received.Sub(lastHigher) <= renewedWithin)
		})
	}
	// Of equal revisions, a served file is the one that can have been corrected.
	slices.SortStableFunc(served, func(a, b *edition) int { return b.renewed.Compare(a.renewed) })
	if len(served) == 0 {
		return own
	}
	newest := served[0].renewed
	if own != nil {
		served = append(served, own)
		if own.renewed.After(newest) {
			newest = own.renewed
		}
	}
	served = slices.DeleteFunc(served, func(e *edition) bool { return newest.Sub(e.renewed) > renewedWithin })
	return slices.MaxFunc(served, func(a, b *edition) int { return cmp.Compare(a.Revision, b.Revision) })
}

// looksRestored reports whether only the lack of proof keeps a lower revision out.
func looksRestored(own *edition, served []*edition) bool {
	best := choose(nil, served)
	return own != nil && best.Revision < own.Revision && best.renewed.Sub(own.renewed) > renewedWithin
}

// target is the file on this node.
type target struct {
	path    string
	log     *slog.Logger
	own     *edition    // nil without a valid file
	written os.FileInfo // of own; nil if an earlier run wrote it
}

func openTarget(path string, log *slog.Logger) *target {
	t := &target{path: path, log: log}
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() > tomlfile.MaxSize {
		return t
	}
	text, _ := os.ReadFile(path)
	if file, err := published.Open(text); err == nil {
		t.own = &edition{File: file, from: path, received: time.Now(), renewed: time.Now().Add(-max(0, time.Since(info.ModTime())))}
	}
	return t
}

// update writes the best file, also over one that someone has changed or deleted.
// The file's time is that of its export, which is what stale_after measures.
func (t *target) update(served []*edition) error {
	best := choose(t.own, served)
	now, err := os.Stat(t.path)
	untouched := err == nil && (t.written == nil || os.SameFile(now, t.written) && now.ModTime().Equal(t.written.ModTime()))
	if best == nil || best == t.own && untouched {
		return nil
	}
	mode := os.FileMode(0o644)
	if err == nil {
		mode = now.Mode().Perm()
	}
	mode = published.Guard(mode, best.Text)
	if err := published.Replace(t.path, best.Text, mode, time.Now().Add(-time.Since(best.renewed))); err != nil {
		return err
	}
	switch {
	case t.own != nil && best.Revision < t.own.Revision:
		t.log.Warn("every file that is being renewed has a lower source revision, as after an etcd restore; following them",
			"url", best.from, "source_revision", best.Revision, "before", t.own.Revision)
	case t.written == nil:
		t.log.Info("pulled "+t.path, "url", best.from, "source_revision", best.Revision)
	}
	t.own = best
	t.written, err = os.Stat(t.path)
	return err
}
