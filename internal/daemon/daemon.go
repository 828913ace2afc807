// Package daemon is the loop behind "stillproxy run". One goroutine owns the
// kernel's state. Files, signals, timers, probes and link events only ask it to
// reconcile, and everything that reports reads a snapshot.
package daemon

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"stillproxy/internal/announce"
	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/control"
	"stillproxy/internal/daemon/counts"
	"stillproxy/internal/daemon/httpserver"
	"stillproxy/internal/daemon/metrics"
	"stillproxy/internal/daemon/systemd"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dns"
	"stillproxy/internal/health"
	"stillproxy/internal/history"
	"stillproxy/internal/nudge"
	"stillproxy/internal/resolve"
	"stillproxy/internal/source"
	"stillproxy/internal/source/store"
	"stillproxy/internal/traffic"
	"stillproxy/internal/version"
	"stillproxy/route"
	"stillproxy/services"
)

type daemon struct {
	log     *slog.Logger
	options source.Options
	// started holds the settings that only a restart changes.
	started *config.Settings

	conditions        *conditions.Registry
	conditionsChanged nudge.Chan

	watcher watcher
	writer  *store.Writer // of state_dir
	syncer  *dataplane.Syncer
	checker *health.Checker
	traffic traffic.Watcher
	metrics *metrics.Metrics
	counts  counts.Collector
	web     *httpserver.Server
	dns     *dns.Server // nil while DNS is off

	receipt       *source.Receipt
	receiptWriter *store.Writer

	names *resolve.Follower

	announcer        *announce.Announcer
	announcerChanged nudge.Chan

	hostChanged nudge.Chan
	// resync asks for a sync: health results or host names have changed, or a check of the rules has ended.
	resync    nudge.Chan
	reloads   chan chan<- struct{}
	reloading sync.Mutex

	shown   atomic.Pointer[snapshot]
	outages outages
	history *history.History

	examiner examiner

	// The rest belongs to the loop.
	result     *source.Result
	remembered *services.Catalog // the last run's, until the first sync
	stage      resolve.Stage
	memory     resolve.Memory // of host names, as last saved
	sync       syncState
	announced  *announce.View
	users      announce.Users
	schedule   schedule
	gcPercent  int // to return to after the first sync
	heap       heapKeeper
}

// watcher is the daemon's view of its files.
type watcher interface {
	Updates() <-chan *source.Result
	Latest() *source.Result
	Stalled() []conditions.Condition
	Reload(ctx context.Context, force bool) (*source.Result, error)
	Rollback(ctx context.Context, earlier []store.Version, check func(before, after *source.Result) error) (*source.Result, error)
	EndRollback(ctx context.Context) (*source.Result, error)
	Remembered() *source.Result
}

// Run serves until ctx ends, and leaves the rules in the kernel. Each value on
// hangups asks for a reload.
func Run(ctx context.Context, log *slog.Logger, options source.Options, hangups <-chan os.Signal) error {
	if err := options.CheckSettingsFile(); err != nil {
		return err
	}
	claim, err := control.TakeClaim()
	if err != nil {
		return err
	}
	defer claim.Release()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The DNS server logs through the default logger.
	slog.SetDefault(log)

	d := newDaemon(log, options)
	d.gcPercent = debug.SetGCPercent(startGCPercent)
	hostChanged := func() {
		d.hostChanged.Send()
		d.examiner.prompted.Store(true)
	}
	if err := route.Watch(ctx, d.shownNet, hostChanged); err != nil {
		return err
	}
	options.Writer = d.writer
	options.InKernel = func() []services.Name { return dataplane.InKernel(ctx) }
	defer d.writer.Flush(context.Background()) // what the watcher hands over last
	files, result := source.Watch(ctx, options)
	defer files.Close()
	d.receipt = source.NewReceipt(result.Settings.RunDir)
	stop := d.start(ctx, files, result, dataplane.Linux(backend.Hooks{Alive: feedWatchdog(), Checked: d.resync.Send}))
	defer stop()
	stopControl, err := claim.Serve(ctx, d.started.RunDir, d.answer)
	if err != nil {
		return err
	}
	defer stopControl()

	go func() {
		for range hangups {
			_ = d.reload(ctx, false)
		}
	}()
	go d.watchAffinity(ctx)
	go d.traffic.Run(ctx, d.conditions.Reporter("samples"))
	go d.examine(ctx)
	go d.watchFailures(ctx)
	go d.watchReplies(ctx)
	d.loop(ctx)

	systemd.Stopping()
	d.handBackDNS()
	log.Info("stopped; the rules stay in the kernel")
	return nil
}

func newDaemon(log *slog.Logger, options source.Options) *daemon {
	conditionsChanged := nudge.New()
	registry := conditions.NewRegistry(conditionsChanged.Send)
	return &daemon{
		writer:        store.NewWriter("state_dir", registry.Reporter("state_dir")),
		receiptWriter: store.NewWriter("run_dir", registry.Reporter("run_dir")),
		conditions:    registry, conditionsChanged: conditionsChanged,
		log: log, options: options,
		announcerChanged: nudge.New(), hostChanged: nudge.New(), resync: nudge.New(), reloads: make(chan chan<- struct{}),
	}
}

// start sets up all that the loop drives, and returns what takes it down again.
func (d *daemon) start(ctx context.Context, files watcher, first *source.Result, system dataplane.System) (stop func()) {
	d.watcher, d.result, d.started = files, first, first.Settings
	d.log.Info("starting", "version", version.Version, "node", d.started.NodeName)
	d.syncer = dataplane.NewSyncer(system, func(connections int) {
		if connections > 0 {
			d.log.Info("moved connections", "flows_moved", connections)
		}
		d.conditions.Set("conntrack", d.syncer.MoveConditions()...)
	})

	d.metrics = metrics.New(func(out metrics.Scrape) { d.collect(ctx, out) })
	d.metrics.MustRegister(dns.Collector{})

	d.startChecker()
	d.memory, d.remembered = control.RecallNames(first)
	d.names = resolve.Follow(resolve.System, d.memory.Answers, d.resync.Send)
	remembered := files.Remembered()
	if remembered != nil {
		d.remembered = cmp.Or(d.remembered, remembered.Catalog)
	}
	d.history = history.New(d.started.StateDir, d.writer, remembered, files.Latest)
	d.startAnnouncer()
	blank := d.takeSnapshot()
	blank.report.Problems, blank.report.Warnings = nil, nil // none is logged yet
	d.shown.Store(blank)
	d.web = httpserver.Start(d.started.HealthzAddress, d.started.MetricsAddress, d.metrics.Handler(), d.conditions.Reporter("web"))
	d.noteSources()
	d.publish()
	return func() {
		d.announcer.Stop()
		d.web.Close()
		d.history.Record(true)
		d.names.Set()
		d.checker.Close()
		d.saveHealth()
		d.syncer.Close()
		d.receiptWriter.Close()
		d.writer.Close()
	}
}

// feedWatchdog returns what to call as a sign of life.
func feedWatchdog() func() {
	if systemd.WatchdogInterval() == 0 {
		return func() {}
	}
	return systemd.FeedWatchdog
}

// shownNet returns the links and routes that the last sync saw, or nil.
func (d *daemon) shownNet() *route.Host {
	if s := d.shown.Load(); s != nil && s.host != nil {
		return s.host.Net
	}
	return nil
}
