// Package daemon is the loop behind "stillproxy run". One goroutine owns the
// kernel's state. Files, signals, timers, probes and link events only ask it to
// reconcile, and everything that reports reads a snapshot.
package daemon

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"

	"stillproxy/internal/config"
	"stillproxy/internal/daemon/api"
	"stillproxy/internal/daemon/counts"
	"stillproxy/internal/daemon/dns"
	"stillproxy/internal/daemon/httpserver"
	"stillproxy/internal/daemon/systemd"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/health"
	"stillproxy/internal/source"
	"stillproxy/internal/version"
	"stillproxy/route"
	"stillproxy/services"
)

type daemon struct {
	log     *slog.Logger
	options source.Options
	// started holds the settings that only a restart changes.
	started *config.Settings

	watcher *source.Watcher
	syncer  *dataplane.Syncer
	checker *health.Checker
	metrics *httpserver.Metrics
	totals  *iptables.Totals
	web     *httpserver.Server
	dns     *dns.Server // nil while DNS is off

	hostChanged, healthChanged, portsChanged, checked nudge
	reloads                                           chan chan<- struct{}
	reloading                                         sync.Mutex

	shown     atomic.Pointer[snapshot]
	fullLists atomic.Pointer[[]services.Problem]

	// The rest belongs to the loop.
	result   *source.Result
	sync     syncState
	schedule schedule
	heap     *heapKeeper
	told     map[services.Problem]bool
}

// nudge wakes the loop, and never blocks.
type nudge chan struct{}

func newNudge() nudge { return make(nudge, 1) }

func (n nudge) send() {
	select {
	case n <- struct{}{}:
	default:
	}
}

// Run serves until ctx ends, and leaves the rules in the kernel. Each value on
// hangups asks for a reload.
func Run(ctx context.Context, log *slog.Logger, options source.Options, hangups <-chan os.Signal) error {
	if err := options.CheckSettingsFile(); err != nil {
		return err
	}
	claim, err := api.TakeClaim()
	if err != nil {
		return err
	}
	defer claim.Release()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The DNS server logs through the default logger.
	slog.SetDefault(log)

	d := &daemon{
		log: log, options: options, heap: newHeapKeeper(), checked: newNudge(),
		hostChanged: newNudge(), healthChanged: newNudge(), portsChanged: newNudge(), reloads: make(chan chan<- struct{}),
	}
	d.syncer = dataplane.NewSyncer(dataplane.Hooks{Alive: feedWatchdog(), Checked: d.checked.send, Moved: func(connections int) {
		log.Info("moved connections", "flows_moved", connections)
	}})
	defer d.syncer.Close()
	if err := route.Watch(ctx, d.hostChanged.send); err != nil {
		return err
	}
	d.watcher, d.result = source.Watch(ctx, options)
	defer d.watcher.Close()
	d.started = d.result.Settings
	log.Info("starting", "version", version.Version, "node", d.started.NodeName)

	verdicts := newVerdictKeeper(log, d.started.StateDir)
	d.checker = health.New(func() { d.healthChanged.send(); verdicts.changed.send() })
	defer d.checker.Close()
	defer verdicts.keep(d.checker)()

	d.metrics = httpserver.NewMetrics(d.report, d.checker.Totals)
	d.totals = d.syncer.KeepTotals()
	d.metrics.Register(counts.NewCollector(ctx, d.scraped))
	d.metrics.Register(dns.Collector{})
	d.shown.Store(d.takeSnapshot(nil))
	stopControl, err := claim.Serve(d.started.RunDir, func(r api.Request) api.Answer { return d.answer(ctx, r) })
	if err != nil {
		return err
	}
	defer stopControl()
	d.web = httpserver.Start(d.started.HealthzAddress, d.started.MetricsAddress, d.metrics.Handler(), d.portsChanged.send)
	defer d.web.Close()
	d.publish()

	go func() {
		for {
			select {
			case <-hangups:
				_ = d.reload(ctx, false)
			case <-ctx.Done():
				return
			}
		}
	}()
	go d.watchAffinity(ctx)
	d.loop(ctx)

	systemd.Stopping()
	d.handBackDNS()
	log.Info("stopped; the rules stay in the kernel")
	return nil
}

// feedWatchdog returns what to call as a sign of life.
func feedWatchdog() func() {
	if systemd.WatchdogInterval() == 0 {
		return func() {}
	}
	return systemd.FeedWatchdog
}
