package daemon

import (
	"testing"
	"time"
)

func TestOnlyWritesPutOffTidyingTheHeap(t *testing.T) {
	for _, wrote := range []bool{false, true} {
		k, now := new(heapKeeper), time.Unix(1, 0)
		k.worked(now, true)
		tidied := false
		for range 2 * settleTime / time.Second {
			now = now.Add(time.Second)
			k.worked(now, wrote)
			k.tidy(now)
			tidied = tidied || k.lastWork.IsZero()
		}
		if tidied == wrote {
			t.Errorf("with a sync each second that wrote: %v, the heap was tidied: %v", wrote, tidied)
		}
	}
}
