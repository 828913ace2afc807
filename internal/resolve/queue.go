package resolve

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

// A lookup has one of its queue's slots until it ends, or for slotTime. So no
// burst floods the server, and names that get no reply soon make way for others.
const (
	queueSlots = 32
	slotTime   = 50 * time.Millisecond
)

// queue paces lookups.
type queue struct{ slots, underWay *semaphore.Weighted }

func newQueue() queue {
	// A lookup has two sockets, and most descriptors must be left for other work.
	files := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	return queue{semaphore.NewWeighted(queueSlots), semaphore.NewWeighted(int64(min(files.Cur/16, 4096)))}
}

// run calls lookup in its turn, unless ctx ends first.
func (q queue) run(ctx context.Context, lookup func()) {
	if q.underWay.Acquire(ctx, 1) != nil {
		return
	}
	defer q.underWay.Release(1)
	if q.slots.Acquire(ctx, 1) != nil {
		return
	}
	leave := time.AfterFunc(slotTime, func() { q.slots.Release(1) })
	lookup()
	if leave.Stop() {
		q.slots.Release(1)
	}
}
