package resolve

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

// A lookup has one of its lane's places until it ends, or for placeTime. So no
// burst floods the server, and names that get no reply soon make way for others.
const (
	lanePlaces = 32
	placeTime  = 50 * time.Millisecond
)

// lane paces lookups.
type lane struct{ places, underWay *semaphore.Weighted }

func newLane() lane {
	// A lookup has two sockets, and most descriptors must be left for other work.
	files := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	return lane{semaphore.NewWeighted(lanePlaces), semaphore.NewWeighted(int64(min(files.Cur/16, 4096)))}
}

// run calls lookup in its turn, unless ctx ends first.
func (l lane) run(ctx context.Context, lookup func()) {
	if l.underWay.Acquire(ctx, 1) != nil {
		return
	}
	defer l.underWay.Release(1)
	if l.places.Acquire(ctx, 1) != nil {
		return
	}
	leave := time.AfterFunc(placeTime, func() { l.places.Release(1) })
	lookup()
	if leave.Stop() {
		l.places.Release(1)
	}
}
