package daemon

import (
	"runtime"
	"runtime/debug"
	"time"
)

const (
	// startGCPercent spares the collector while the heap grows from nothing.
	startGCPercent = 200
	// spareHeap is how much of the heap may lie idle before it is given back.
	spareHeap = 6 << 20
	// settleTime keeps a collection out of the way of a run of changes.
	settleTime = 3 * time.Second
)

// heapKeeper gives memory back to the host after work. Go's runtime alone would keep twice what is in use.
type heapKeeper struct {
	lastWork time.Time // zero once tidied
	tidySize uint64
}

// worked follows a sync. One that wrote nothing does not put off the tidying,
// which a short sync_period would otherwise prevent for good.
func (k *heapKeeper) worked(now time.Time, wrote bool) {
	if wrote || k.lastWork.IsZero() {
		k.lastWork = now
	}
}

func (k *heapKeeper) tidy(now time.Time) {
	if k.lastWork.IsZero() || now.Sub(k.lastWork) < settleTime {
		return
	}
	k.lastWork = time.Time{}
	if heapSize() > k.tidySize+spareHeap {
		debug.FreeOSMemory()
		k.tidySize = heapSize()
	}
}

func heapSize() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapSys - stats.HeapReleased
}
