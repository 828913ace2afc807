package daemon

import (
	"testing"
	"time"

	"stillproxy/internal/source"
)

func TestTheSourceRevisionIsThatInTheKernel(t *testing.T) {
	run(t, func(_ *machine, first *source.Result) { first.SourceRevision = 5 }, func(r *rig) {
		expect := func(state, syncs string, want int64) {
			t.Helper()
			if r.expect(state, syncs); r.report().SourceRevision != want {
				t.Errorf("the source revision is %d, want %d", r.report().SourceRevision, want)
			}
		}
		expect("ok", "all verified", 5)
		r.save(func(next *source.Result) { next.SourceRevision = 6 })
		expect("ok", "", 6)

		r.with(func() { r.failure = errLocked })
		r.set(service(1, 5))
		r.expect("failing", "failed")
		r.save(func(next *source.Result) { next.SourceRevision = 7 })
		expect("failing", "failed", 6)
		r.with(func() { r.failure = nil })
		time.Sleep(time.Second)
		expect("ok", "s1", 7)
	})
}
