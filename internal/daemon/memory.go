package daemon

import (
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// startGCPercent spares the collector while the heap grows from nothing.
	startGCPercent = 200
	// spareHeap is how much of the heap may lie idle before it is given back.
	spareHeap = 2 << 20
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
	releasePages()
}

// releasePages unmaps the pages of the program that have been read so far. Many served only for one
// piece of work, or to set up libraries of other commands. Those that are needed come back when used.
func releasePages() {
	maps, _ := os.ReadFile("/proc/self/smaps")
	// A file's read-only mapping, unless the loader has changed pages in it.
	unchanged := regexp.MustCompile(`(?m)^(\w+)-(\w+) r-.p .* /.*\n(?:[A-Z].*\n)+?Anonymous: +0 kB`)
	for _, m := range unchanged.FindAllStringSubmatch(string(maps), -1) {
		from, _ := strconv.ParseUint(m[1], 16, 64)
		to, _ := strconv.ParseUint(m[2], 16, 64)
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, uintptr(from), uintptr(to-from), unix.MADV_DONTNEED)
	}
}

func heapSize() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapSys - stats.HeapReleased
}
