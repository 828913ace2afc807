package backend

import (
	"context"
	"time"
)

type aliveKey struct{}

// watched returns the context for a call of the driver, which carries Hooks.Alive.
func (e *Engine) watched(ctx context.Context) (_ context.Context, stop func()) {
	ctx = context.WithValue(ctx, aliveKey{}, e.hooks.Alive)
	limited, stop := context.WithTimeout(ctx, e.Patience)
	KeepAlive(limited)
	return ctx, stop
}

// KeepAlive calls the Hooks.Alive of the engine that ctx comes from, until ctx ends.
// A wait that outlasts its time limit thus gives no more signs of life.
func KeepAlive(ctx context.Context) {
	const pulse = 250 * time.Millisecond
	alive, _ := ctx.Value(aliveKey{}).(func())
	if alive == nil || ctx.Err() != nil {
		return
	}
	go func() {
		for {
			select {
			case <-time.After(pulse):
				alive()
			case <-ctx.Done():
				return
			}
		}
	}()
}
