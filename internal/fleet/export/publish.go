package export

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"stillproxy/internal/screen"
	"stillproxy/services/kube"
	"stillproxy/services/published"
)

const (
	// renewal is how often an unchanged file is written. "stillproxy pull" waits for three such periods.
	renewal = 10 * time.Second
	// transaction lets the parts of one write arrive, which etcd sends for each span by itself.
	transaction = 2 * time.Millisecond
)

// update is news from the source. One with only a revision says that nothing has changed up to it.
type update struct {
	// origin comes with a fresh start, which is a store or objects.
	origin  string
	store   *kube.Store
	objects *kube.Objects

	events   []*mvccpb.Event
	revision int64
	err      error
}

// Outlets are where a publisher's results go, beside the file.
type Outlets struct {
	Log     *slog.Logger
	Sources []string     // this host's own
	Listens bool         // Serve hands the file to the nodes
	Serve   func([]byte) // is given each file
	Status  func(string)
	Alive   func() // is called several times a second, unless the publisher is stuck
}

type publisher struct {
	*Exporter
	Outlets
	// forWeb means that the file is in no source directory. It then has a copy for nginx's gzip_static.
	forWeb bool

	origin   string
	store    *kube.Store   // nil with a command
	fetched  *kube.Objects // the command's
	revision int64
	checked  time.Time
	edition  edition

	// unread says that the source has changed since the edition, and unwritten that the file is behind that.
	unread, unwritten bool
	written           time.Time
	writtenRevision   int64

	failure          error           // the source's
	working          bool            // the last thing said was no failure
	troubles, warned map[string]bool // what has been logged
	compress, save   chan func()
}

// Publish keeps the file up to date until ctx ends.
func (e *Exporter) Publish(ctx context.Context, outlets Outlets) error {
	if err := cmp.Or(makePublic(ctx, filepath.Dir(e.File)), os.MkdirAll(e.stateDir, 0o700)); err != nil {
		return err
	}
	unlock, err := e.lock(ctx)
	if err != nil {
		return fmt.Errorf("%s: %w", e.File, err)
	}
	defer unlock()
	p := &publisher{Exporter: e, Outlets: outlets, troubles: map[string]bool{}, compress: make(chan func(), 1), save: make(chan func(), 1)}
	p.forWeb = !p.inSourceDirectory()
	p.resume()

	updates := make(chan update, backlog)
	var running sync.WaitGroup
	defer running.Wait()
	defer close(p.compress)
	defer close(p.save)
	running.Go(func() { e.read(ctx, updates) })
	running.Go(func() { runChores(ctx, p.compress, 100*time.Millisecond) })
	running.Go(func() { runChores(ctx, p.save, 2*time.Second) })

	var due <-chan time.Time
	for alive := time.Tick(250 * time.Millisecond); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-alive:
			p.Alive()
		case u := <-updates:
			if p.take(u) && due == nil {
				due = time.After(p.delay())
			}
		case <-due:
			for range len(updates) {
				p.take(<-updates)
			}
			due = nil
			p.report(p.publish(ctx))
		}
	}
}

// inSourceDirectory needs the file's directory to exist.
func (p *publisher) inSourceDirectory() bool {
	directory, _ := os.Stat(filepath.Dir(p.File))
	return slices.ContainsFunc(p.Sources, func(source string) bool {
		info, _ := os.Stat(source)
		return os.SameFile(info, directory)
	})
}

// read keeps the source going.
func (e *Exporter) read(ctx context.Context, updates chan<- update) {
	source, longest := e.poll, max(e.interval, 8*time.Second)
	if e.command == nil {
		source, longest = e.follow, 2*time.Second
	}
	for failures := 0; ; failures++ {
		began := time.Now()
		err := source(ctx, failures, updates)
		if ctx.Err() != nil {
			return
		}
		send(ctx, updates, update{err: fmt.Errorf("%s failed: %w", e.from, err)})
		if time.Since(began) > time.Minute {
			failures = 0
		}
		pause(ctx, min(time.Duration(failures)*longest/8, longest))
	}
}

// The last good objects are kept under the name that the export had when it was a file.
func (e *Exporter) lastGood() (path, name string) {
	return filepath.Join(e.stateDir, "last-good.json"), e.stateDir + "/export.json"
}

// resume takes up what the last run left.
func (p *publisher) resume() {
	path, name := p.lastGood()
	exports, err := loadLastGood(path)
	if err != nil {
		p.Log.Warn(fmt.Sprintf("%s: last good definitions are not available: %v", path, err))
	}
	p.edition.objects = exports[name]
	if text, err := os.ReadFile(p.File); err == nil && len(text) > 0 && published.CheckEnd(text) == nil {
		p.Serve(text)
	}
}

// take reports whether the file may have to be written.
func (p *publisher) take(u update) bool {
	if p.failure = u.err; u.err != nil {
		p.report(u.err)
		return false
	}
	if u.origin != "" {
		p.origin, p.store, p.fetched, p.revision = u.origin, u.store, u.objects, u.revision
		p.unread = true
		p.unwritten = p.unwritten || !p.working || u.revision < p.writtenRevision
	}
	for _, event := range u.events {
		if key := string(event.Kv.Key); event.Type == mvccpb.DELETE {
			p.unread = p.store.Delete(key) || p.unread
		} else {
			p.unread = p.store.Put(key, event.Kv.Value) || p.unread
		}
	}
	p.revision, p.checked = max(p.revision, u.revision), time.Now()
	if len(u.events) == 0 {
		_, missing := os.Stat(p.File)
		// A command's runs come about one interval apart, which may be the renewal's own length.
		p.unwritten = p.unwritten || missing != nil || time.Since(p.written) > renewal-time.Second/2 ||
			p.command != nil && p.interval >= renewal
	}
	return p.unread || p.unwritten
}

// delay gathers the changes that come soon after a publication. A lone one does not wait.
func (p *publisher) delay() time.Duration {
	if p.command != nil {
		return 0
	}
	return max(transaction, p.interval-time.Since(p.written))
}

func (p *publisher) publish(ctx context.Context) (err error) {
	if p.unread {
		objects := p.fetched
		if p.store != nil {
			if objects, err = p.store.Objects(ctx); err != nil {
				return err
			}
		}
		p.unwritten = p.edition.advance(objects, p.from) || p.unwritten
		p.unread = false
		p.logWarnings()
		defer offer(p.save, func() {
			path, name := p.lastGood()
			if err := saveLastGood(path, map[string]*kube.Objects{name: objects}); err != nil {
				p.Log.Warn(fmt.Sprintf("last good definitions are not saved: %v", err))
			}
		})
	}
	if p.unwritten {
		p.written, p.writtenRevision = time.Now(), p.revision
		err = p.write()
		p.unwritten = err != nil
	}
	return cmp.Or(err, p.failure)
}

func (p *publisher) write() error {
	text, err := p.edition.text(p.revision, p.checked)
	if err != nil {
		return err
	}
	p.Serve(text)
	// nginx's ETag has only the size and the second, so nodes download a file of the last two
	// seconds again. An older time saves them that, if no earlier file has had its second.
	modified, mode := time.Now(), p.mode(0o644)
	if !p.forWeb || p.Listens {
		// No web server has to read it.
		mode = published.Guard(mode, text)
	}
	earlier := modified.Add(-2 * time.Second)
	if old, err := os.Stat(p.File); p.forWeb && (err != nil || old.ModTime().Unix() < earlier.Unix()) {
		modified = earlier
	}
	if err := published.Replace(p.File, text, mode, modified); err != nil || !p.forWeb {
		return err
	}
	offer(p.compress, func() {
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		_, _ = w.Write(text) // a buffer takes everything
		// A copy that is written late must not claim a second that an earlier copy had.
		if modified != earlier {
			modified = time.Now()
		}
		if err := cmp.Or(w.Close(), published.Replace(p.File+".gz", packed.Bytes(), mode, modified)); err != nil {
			p.Log.Warn(fmt.Sprintf("the compressed copy is left out: %v", err))
			_ = os.Remove(p.File + ".gz") // nginx would go on serving the old one
		}
	})
	return nil
}

// offer replaces the chore that is waiting, if any.
func offer(chores chan func(), chore func()) {
	select {
	case <-chores:
	default:
	}
	chores <- chore
}

// runChores does the work that must not delay the file, and rests after each piece.
func runChores(ctx context.Context, chores <-chan func(), rest time.Duration) {
	for chore := range chores {
		began := time.Now()
		chore()
		pause(ctx, rest+4*time.Since(began))
	}
}

// report sets the status, and logs each cause of failure once until it works again.
func (p *publisher) report(err error) {
	if err == nil {
		if !p.working {
			p.Log.Info("publishing to "+p.File, "from", p.origin)
			clear(p.troubles)
		}
		p.working = true
		p.Status(fmt.Sprintf("ok: %s from %s, source revision %d",
			screen.Count(p.edition.catalog.Size().Services, "service"), p.origin, p.writtenRevision))
		return
	}
	p.working = false
	p.Status("failing: " + err.Error())
	// Ports and times shift from one try to the next.
	if cause := regexp.MustCompile(`\d+`).ReplaceAllString(err.Error(), ""); !p.troubles[cause] {
		p.troubles[cause] = true
		p.Log.Warn(fmt.Sprintf("%v; %s is left as it was", err, p.File))
	}
}

// logWarnings logs those that are new.
func (p *publisher) logWarnings() {
	before := p.warned
	p.warned = map[string]bool{}
	for _, w := range p.edition.warnings {
		w.Line = 0 // it shifts in kubectl's output
		text := fmt.Sprint(w)
		if p.warned[text] = true; !before[text] {
			p.Log.Warn(text)
		}
	}
}
