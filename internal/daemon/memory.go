package daemon

import (
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	// startBallast is never touched, so it takes no memory. It only keeps the
	// collector from running again and again while a small heap grows.
	startBallast = 32 << 20
	// spareHeap is how much of the heap may lie idle before it is given back.
	spareHeap = 6 << 20
	// settleTime keeps a collection out of the way of a run of changes.
	settleTime = 3 * time.Second
)

// heapKeeper trades memory for speed while there is work, and gives it back to
// the host afterwards. Go's runtime alone would keep twice what is in use.
type heapKeeper struct {
	ballast  []byte
	lastWork time.Time // zero once tidied
	tidySize uint64
}

func newHeapKeeper() *heapKeeper { return &heapKeeper{ballast: make([]byte, startBallast)} }

// worked follows a sync. One that wrote nothing does not put off the tidying,
// which a short sync_period would otherwise prevent for good.
func (k *heapKeeper) worked(now time.Time, wrote bool) {
	if k.ballast = nil; wrote || k.lastWork.IsZero() {
		k.lastWork = now
	}
}

func (k *heapKeeper) tidy(now time.Time) {
	if k.lastWork.IsZero() || now.Sub(k.lastWork) < settleTime {
		return
	}
	if k.lastWork = (time.Time{}); heapSize() > k.tidySize+spareHeap {
		debug.FreeOSMemory()
		k.tidySize = heapSize()
	}
}

func heapSize() (bytes uint64) {
	samples := []metrics.Sample{
		{Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/heap/unused:bytes"}, {Name: "/memory/classes/heap/free:bytes"},
	}
	metrics.Read(samples)
	for _, sample := range samples {
		bytes += sample.Value.Uint64()
	}
	return bytes
}
