package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// play runs the demo with a temporary directory of its own, which it must leave empty.
func play(ctx context.Context, t *testing.T, scratch string) error {
	labtest.NeedRoot(t)
	labtest.NeedTools(t, "iptables", "ip")
	binary := labtest.Binary(t)
	t.Setenv("TMPDIR", scratch)
	err := run(ctx, binary, labtest.Root("examples", "flannel"))
	if left, err := os.ReadDir(scratch); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v (%v)", left, err)
	}
	return err
}

func TestStory(t *testing.T) {
	labtest.Check(t, play(t.Context(), t, t.TempDir()))
}

func TestInterrupt(t *testing.T) {
	scratch := t.TempDir()
	ctx, interrupt := context.WithCancel(t.Context())
	go func() {
		defer interrupt()
		for ctx.Err() == nil {
			if daemons, _ := filepath.Glob(filepath.Join(scratch, "*", "daemon-*.log")); len(daemons) > 0 {
				return
			}
			time.Sleep(time.Millisecond)
		}
	}()
	if err := play(ctx, t, scratch); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want an interrupt", err)
	}
}
