package iptables

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/internal/dataplane/backend"
)

// stuck is a driver whose program cannot be ended.
type stuck struct{ backend.Driver }

func (stuck) Present(ctx context.Context) (bool, error) {
	return false, new(Runner).bounded(ctx, "iptables-save", func(context.Context) error {
		time.Sleep(time.Hour)
		return nil
	})
}

func TestSignsOfLifeEndAtTheTimeLimit(t *testing.T) {
	for patience, want := range map[time.Duration]time.Duration{0: baseLimit, time.Minute: time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			began, signs := time.Now(), make(chan time.Time, 20_000)
			e := backend.NewEngine(stuck{}, backend.Hooks{Alive: func() { signs <- time.Now() }})
			e.Patience = patience
			_, _ = e.Present(t.Context())
			var last time.Duration
			for len(signs) > 0 {
				last = (<-signs).Sub(began)
			}
			if last < want-time.Second || last > want {
				t.Errorf("the last sign of life came after %s, want %s", last, want)
			}
		})
	}
}
