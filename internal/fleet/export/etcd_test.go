package export

import (
	"context"
	"net"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
)

// slowEtcd is listed at revision 1 and has reached 9. Its watch says nothing until it has been asked for that twice.
type slowEtcd struct {
	pb.UnimplementedKVServer
	pb.UnimplementedWatchServer
	checks chan struct{}
	late   *pb.WatchResponse
}

func (s *slowEtcd) Range(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error) {
	return &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: 1}}, nil
}

func (s *slowEtcd) Txn(context.Context, *pb.TxnRequest) (*pb.TxnResponse, error) {
	s.checks <- struct{}{}
	return &pb.TxnResponse{Header: &pb.ResponseHeader{Revision: 9}}, nil
}

func (s *slowEtcd) Watch(stream pb.Watch_WatchServer) error {
	for first := true; ; first = false {
		if _, err := stream.Recv(); err != nil {
			return err
		}
		_ = stream.Send(&pb.WatchResponse{Created: true, Canceled: !first})
		if first {
			for range 3 { // one is the connection's
				<-s.checks
			}
			_ = stream.Send(s.late)
		}
	}
}

// followSlowEtcd returns the updates. The last has the error that ended them.
func followSlowEtcd(t *testing.T, late *pb.WatchResponse) <-chan update {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server, etcd := grpc.NewServer(), &slowEtcd{checks: make(chan struct{}, 100), late: late}
	pb.RegisterKVServer(server, etcd)
	pb.RegisterWatchServer(server, etcd)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	e := &Exporter{tomlPrefix: "/stillproxy/", timeout: time.Minute}
	if err := e.etcd.parse([]string{"--endpoints", listener.Addr().String()}, &e.Warnings); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	updates := make(chan update, backlog)
	go func() { updates <- update{err: e.follow(ctx, 7, updates)} }()
	return updates
}

func TestNoRevisionIsClaimedAheadOfASlowWatch(t *testing.T) {
	t.Parallel()
	event := &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte("/stillproxy/web.toml"), ModRevision: 5}}
	delivered := false
	for u := range followSlowEtcd(t, &pb.WatchResponse{Events: []*mvccpb.Event{event}}) {
		delivered = delivered || len(u.events) > 0
		switch {
		case u.err != nil:
			t.Fatal(u.err)
		case !delivered && u.store == nil:
			t.Fatalf("revision %d was confirmed before the change at 5 came", u.revision)
		case u.revision == 9:
			return
		}
	}
}

func TestACompactedWatchEndsTheSession(t *testing.T) {
	t.Parallel()
	for u := range followSlowEtcd(t, &pb.WatchResponse{CompactRevision: 7, Canceled: true}) {
		if u.err != nil && strings.Contains(u.err.Error(), "compacted") {
			return
		} else if u.store == nil {
			t.Fatalf("after the list came %+v", u)
		}
	}
}
