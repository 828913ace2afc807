package export

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"stillproxy/services/kube"
)

const (
	pageSize = 1000
	// watchLag is how long a watch must be quiet to count as up to date. etcd serves one that is behind every 100 ms.
	watchLag = 250 * time.Millisecond
	// backlog is how many answers may wait. Beyond it, etcd keeps them.
	backlog = 4096
)

// span is the keys from one up to, but without, another.
type span struct{ from, to string }

// spans returns the only keys that are asked for, so that no Secret leaves etcd.
func (e *Exporter) spans() (spans []span) {
	under := func(prefix string) span { return span{prefix, clientv3.GetPrefixRangeEnd(prefix)} }
	root := strings.TrimSuffix(cmp.Or(e.prefix, "/registry"), "/") + "/"
	if e.prefix != "" {
		for _, kind := range []string{
			"services/specs/", "services/endpoints/", "endpointslices/", "minions/",
			"servicecidrs/", "ranges/serviceips", "ranges/secondaryserviceips",
		} {
			spans = append(spans, under(root+kind))
		}
	}
	switch files, secrets := under(e.tomlPrefix), under(root+"secrets/"); {
	case e.tomlPrefix == "":
	case strings.HasPrefix(secrets.from, files.from):
		spans = append(spans, span{files.from, secrets.from}, span{secrets.to, files.to})
	default:
		spans = append(spans, files)
	}
	return spans
}

// session runs work on one member, and ends it when that member stops answering.
// Each second, checks is offered etcd's revision. A slow etcd gets more time after each failure.
func (e *Exporter) session(ctx context.Context, failures int, checks chan<- int64, work func(context.Context, *member) error) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	m, err := e.etcd.connect(ctx, []byte(e.spans()[0].from), time.Duration(3+min(failures, 7))*time.Second)
	if err != nil {
		return err
	}
	defer m.Close()
	go func() {
		for highest := int64(0); pause(ctx, time.Second); {
			revision, err := m.revision(ctx)
			if err == nil && revision < highest {
				err = errors.New("its revision went back, as after a restore")
			}
			if err != nil {
				end(err)
				return
			}
			highest = revision
			select {
			case checks <- revision:
			default:
			}
		}
	}()
	if err = work(clientv3.WithRequireLeader(ctx), m); err != nil {
		err = fmt.Errorf("%s: %s", m.url, describe(cmp.Or(context.Cause(ctx), err)))
	}
	return err
}

// list reads all spans at one revision, so that services and endpoints match.
func (e *Exporter) list(ctx context.Context, m *member, visit func(*mvccpb.KeyValue)) (revision int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, e.timeout)
	defer cancel()
	for _, s := range e.spans() {
		for from, more := s.from, true; more; {
			page, err := m.kv.Range(ctx, &pb.RangeRequest{Key: []byte(from), RangeEnd: []byte(s.to), Revision: revision, Limit: pageSize})
			if err != nil {
				return 0, err
			}
			revision, more = cmp.Or(revision, page.GetHeader().GetRevision()), page.More
			for _, kv := range page.Kvs {
				from = string(kv.Key) + "\x00"
				if kube.Wanted(string(kv.Key)) {
					visit(kv)
				}
			}
		}
	}
	return revision, nil
}

// follow sends a list, and then what changes, until anything goes wrong. The next call lists
// again, which is right after a compaction, and after a restore to any revision.
func (e *Exporter) follow(ctx context.Context, failures int, updates chan<- update) error {
	// What arrives during the list waits here.
	waiting := make(chan update, backlog)
	checks := make(chan int64)
	return e.session(ctx, failures, checks, func(ctx context.Context, m *member) error {
		// Watches that begin at the present are served in the order of the writes. Those
		// that begin in the past catch up one by one. So the list comes second.
		if err := e.watch(ctx, m, checks, waiting); err != nil {
			return err
		}
		store := kube.NewStore(e.from)
		listed, err := e.list(ctx, m, func(kv *mvccpb.KeyValue) { store.Put(string(kv.Key), kv.Value) })
		if err != nil {
			return err
		}
		send(ctx, updates, update{origin: m.url, store: store, revision: listed})
		for {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case u := <-waiting:
				if u.err != nil {
					return u.err
				}
				for len(u.events) > 0 && u.events[0].Kv.ModRevision <= listed {
					u.events = u.events[1:]
				}
				send(ctx, updates, u)
			}
		}
	})
}

// watch returns when all spans are being watched. They share a stream, which keeps their events in order.
// A revision from checks is passed on only when the stream has shown that it holds nothing back.
func (e *Exporter) watch(ctx context.Context, m *member, checks <-chan int64, updates chan<- update) error {
	stream, err := pb.NewWatchClient(m.ActiveConnection()).Watch(ctx)
	if err != nil {
		return err
	}
	create := func(s span) {
		request := &pb.WatchCreateRequest{Key: []byte(s.from), RangeEnd: []byte(s.to)}
		_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}}) // Recv has the cause
	}
	var busy atomic.Bool
	// receive passes events on until a request to create a watch is answered.
	receive := func(refusalIsFine bool) error {
		for {
			answer, err := stream.Recv()
			switch {
			case err != nil:
				return err
			case answer.Created && (refusalIsFine || !answer.Canceled):
				return nil
			case answer.Canceled || answer.CompactRevision != 0:
				return errors.New("the watch was ended: " + cmp.Or(answer.CancelReason, "its revision has been compacted"))
			case len(answer.Events) > 0:
				busy.Store(true)
				send(ctx, updates, update{events: answer.Events, revision: answer.Events[len(answer.Events)-1].Kv.ModRevision})
			}
		}
	}
	for _, s := range e.spans() {
		create(s)
		if err := receive(false); err != nil {
			return err
		}
	}
	echoes := make(chan struct{}, 1)
	go func() {
		err := receive(true)
		for ; err == nil; err = receive(true) {
			echoes <- struct{}{}
		}
		send(ctx, updates, update{err: err})
	}()
	go func() {
		for {
			var u update
			select {
			case <-ctx.Done():
				return
			case u.revision = <-checks:
			}
			busy.Store(false)
			pause(ctx, watchLag)
			// Every etcd refuses an empty span, and the refusal queues behind what is on its way to us.
			create(span{string(m.key) + "b", string(m.key) + "a"})
			select {
			case <-ctx.Done():
			case <-time.After(e.timeout):
				u.err = errors.New("the watch does not answer")
			case <-echoes:
			}
			if busy.Load() {
				u.revision = 0 // more may follow, and the events name their own
			}
			if ctx.Err() == nil {
				send(ctx, updates, u)
			}
		}
	}()
	return nil
}

func send(ctx context.Context, updates chan<- update, u update) {
	select {
	case updates <- u:
	case <-ctx.Done():
	}
}

// pause reports whether the time passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
