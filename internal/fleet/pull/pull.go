// Package pull keeps a file equal to the best published file of some web servers.
// It runs as a process of its own, so that the daemon connects to nothing.
package pull

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// maxBackoff is the longest pause after a failure, unless the interval is longer.
const maxBackoff = 10 * time.Second

// maxWait is how long a server is asked to wait for a change.
const maxWait = 5 * time.Second

// Options are the flags of the pull command.
type Options struct {
	URLs              []string
	To                string
	Interval, Timeout time.Duration
	Once, AllowHTTP   bool
	CACert, Cert, Key string
}

// Puller follows the servers.
type Puller struct {
	options Options
	log     *slog.Logger
	client  *http.Client
	servers []*server

	primary atomic.Pointer[server]
	own     atomic.Pointer[edition] // the target's
}

// New checks the options.
func New(o Options, log *slog.Logger) (p *Puller, err error) {
	p = &Puller{options: o, log: log}
	for _, list := range o.URLs {
		// Commas may part them, as they do etcdctl's endpoints in the same file.
		for text := range strings.SplitSeq(strings.ReplaceAll(strings.TrimSuffix(list, ","), ",http", "\nhttp"), "\n") {
			s, err := newServer(len(p.servers)+1, text, o.AllowHTTP)
			if err != nil {
				return nil, err
			}
			if !o.Once {
				s.wait = min(maxWait, o.Timeout/4)
			}
			p.servers = append(p.servers, s)
		}
	}
	file, _ := os.Stat(o.To)
	if directory, _ := os.Stat(filepath.Dir(o.To)); directory == nil || !directory.IsDir() || file != nil && !file.Mode().IsRegular() {
		return nil, fmt.Errorf("--to is %q: name a regular file in a directory that exists", o.To)
	}
	p.client, err = newClient(o)
	return p, err
}

// answer is the outcome of one request.
type answer struct {
	server  int
	file    *edition
	renewed time.Time // see server.renewed
	err     error
}

// Run pulls until ctx ends. With Once it asks each server once, and fails unless
// one had a valid file; only to confirm a restore of etcd does it ask again.
func (p *Puller) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var polling sync.WaitGroup
	defer p.client.CloseIdleConnections()
	defer polling.Wait()
	defer cancel()
	answers := make(chan answer)
	for i := range p.servers {
		polling.Go(func() { p.poll(ctx, i, answers) })
	}
	var (
		target   = openTarget(p.options.To, p.log)
		served   = make([]*edition, len(p.servers))
		answered = make([]bool, len(p.servers))
		troubles = make([]trouble, len(p.servers))
		writing  trouble
		began    = time.Now()
	)
	for {
		var a answer
		select {
		case a = <-answers:
		case <-ctx.Done():
			if p.options.Once {
				return ctx.Err()
			}
			return nil
		}
		if answered[a.server] = true; a.err == nil {
			served[a.server] = a.file
		}
		troubles[a.server].note(p.log, p.servers[a.server].name, p.judge(a, choose(target.own, served)))
		// An old file waits for the other servers' first answers.
		if slices.Contains(answered, false) && (p.options.Once || a.err != nil || time.Since(a.file.renewed) > renewedWithin) {
			continue
		}
		err := target.update(served)
		p.own.Store(target.own)
		switch {
		case p.options.Once && choose(nil, served) == nil:
			return errors.New("no server has a valid file; " + p.options.To + " is left as it was")
		case p.options.Once && err == nil && looksRestored(target.own, served):
			if time.Since(began) > 2*renewedWithin {
				return fmt.Errorf("the servers have a lower source revision than %s, and are not renewing it: "+
					"if etcd was restored, delete that file", p.options.To)
			}
		case p.options.Once:
			return err
		case err != nil:
			writing.note(p.log, p.options.To, fmt.Sprintf("cannot write it (%v): check the directory's owner and free space", err))
		default:
			writing.note(p.log, p.options.To, "")
		}
	}
}

// judge says what is wrong with a server, if anything.
func (p *Puller) judge(a answer, best *edition) string {
	switch {
	case a.err != nil:
		return explain(a.err, p.options.Timeout)
	case best.renewed.Sub(a.renewed) > renewedWithin:
		return "its file is no longer being renewed, so a newer one is used: check stillproxy-publish.service there"
	}
	return ""
}

// poll asks one server at its own pace, so that one that stalls delays no other.
func (p *Puller) poll(ctx context.Context, i int, answers chan<- answer) {
	s := p.servers[i]
	for pause := p.options.Interval; ; {
		began, tag := time.Now(), s.tag
		file, err := p.ask(ctx, s)
		if ctx.Err() != nil {
			return
		}
		select {
		case answers <- answer{i, file, s.renewed, err}:
		case <-ctx.Done():
		}
		if pause = max(p.options.Interval, min(2*pause, maxBackoff)); err == nil {
			pause = p.options.Interval
		}
		switch {
		case p.options.Once:
			sleep(ctx, maxBackoff)
		case s.tag == "":
			// Nodes that started together drift apart.
			sleep(ctx, pause-rand.N(pause/4+1))
		case s.tag == tag:
			// The server has done the waiting, unless a cache answered in its place.
			sleep(ctx, min(pause, time.Second)-time.Since(began))
		}
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// trouble holds what has been logged about something since it last worked.
type trouble []string

// note logs each cause once, and the recovery, which an empty cause stands for.
func (t *trouble) note(log *slog.Logger, subject, cause string) {
	const most = 5
	switch {
	case cause == "" && len(*t) > 0:
		log.Info(subject + " works again")
		*t = nil
	case cause != "" && len(*t) < most && !slices.Contains(*t, cause):
		log.Warn(subject + ": " + cause)
		*t = append(*t, cause)
	}
}
