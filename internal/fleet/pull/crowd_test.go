package pull

import (
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"stillproxy/internal/fleet/serve"
	"stillproxy/internal/testing/lab/labtest"
)

func TestTwoHundredPullersFollowTwoMastersAndThenOne(t *testing.T) {
	var (
		quiet   = slog.New(slog.DiscardHandler)
		masters []*serve.Server
		pullers []*Puller
		running sync.WaitGroup
	)
	for range 2 {
		m, err := serve.Start(serve.Options{Listen: "127.0.0.1:0"}, quiet)
		labtest.Check(t, err)
		defer m.Close()
		m.Set([]byte(text(1, time.Now())))
		masters = append(masters, m)
	}
	for range 200 {
		p, err := New(Options{URLs: []string{masters[0].URL, masters[1].URL}, To: scratch(t), Interval: time.Second, Timeout: time.Minute}, quiet)
		labtest.Check(t, err)
		pullers = append(pullers, p)
		running.Go(func() { _ = p.Run(t.Context()) }) // it ends only with the test
	}
	t.Cleanup(running.Wait)
	for revision := 1; revision <= 4; revision++ {
		if revision == 3 {
			labtest.Check(t, masters[0].Close())
		}
		began := time.Now()
		for _, m := range masters {
			m.Set([]byte(changed(revision, revision)))
		}
		labtest.Eventually(t, func() error {
			for i, p := range pullers {
				if own := p.own.Load(); own == nil || own.Revision != int64(revision) {
					return fmt.Errorf("puller %d lacks revision %d", i, revision)
				}
			}
			return nil
		})
		t.Logf("the last had revision %d after %v", revision, time.Since(began))
	}
}
