package traffic

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
)

// NotWatched is the code for a host that cannot log samples, or whose samples cannot be read.
var NotWatched = conditions.Define("connections-not-watched", conditions.Note)

// Run reads samples until ctx ends. While it cannot, it reports why, and keeps trying.
func (w *Watcher) Run(ctx context.Context, report func(...conditions.Condition)) {
	for ctx.Err() == nil {
		if err := w.read(ctx, report); err != nil {
			report(NotWatched.New("failing connections go unnoticed: %v", err))
		}
		select {
		case <-ctx.Done():
		case <-time.After(5 * time.Second):
		}
	}
}

func (w *Watcher) read(ctx context.Context, report func(...conditions.Condition)) error {
	var groups []uint16
	for sample := range plan.Samples {
		groups = append(groups, sample.Group())
	}
	log, err := netfilter.SubscribeToLog(groups...)
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("another program has one of the NFLOG groups %d to %d", groups[0], groups[len(groups)-1])
	} else if err != nil {
		return fmt.Errorf("cannot read NFLOG, which needs the module nfnetlink_log: %w", err)
	}
	defer log.Close()
	conntrack, err := netfilter.Open()
	if err != nil {
		return err
	}
	defer conntrack.Close()
	report()

	j := newJudge(w, conntrack.FindTCP)
	for ctx.Err() == nil {
		if j.idle() {
			log.Await()
		}
		now := time.Now()
		lost, err := log.Drain(func(e netfilter.Event) {
			p := &packet{sample: plan.Sample(e.Group - groups[0]), seen: now}
			if p.parse(netfilter.Get(e.Attributes, netfilter.LogPayload)) {
				j.take(p)
			}
		})
		if err != nil {
			return fmt.Errorf("reading NFLOG: %w", err)
		} else if lost {
			j.blind = now
		}
		j.endRound(now)
		time.Sleep(round)
	}
	return nil
}
