package httpserver

import (
	"slices"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"stillproxy/internal/control"
	"stillproxy/internal/health"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("stillproxy_"+name, help, labels, nil)
}

var (
	buildInfo       = describe("build_info", "The running version.", "version")
	revisionInfo    = describe("revision_info", "The hash of the active service definitions.", "revision")
	sourceRevision  = describe("source_revision", "The etcd revision of the published file whose rules are in the kernel.")
	state           = describe("state", "1 for the state that the daemon is in.", "state")
	lastSync        = describe("last_sync_timestamp_seconds", "When the kernel's rules last matched the active configuration.")
	serviceCount    = describe("services", "Active services.")
	endpointCount   = describe("endpoints", "Endpoints of the active services.")
	problemCount    = describe("problems", "Problems that the status command lists.")
	warningCount    = describe("warnings", "Warnings that the status command lists.")
	sourceAge       = describe("source_age_seconds", "Time since the file was last written.", "file", "format")
	sourceRejected  = describe("source_rejected", "1 while the file's content is rejected.", "file")
	sourceServices  = describe("source_services", "Services that the file defines.", "file")
	healthEndpoints = describe("health_endpoints", "Probed endpoints, by health status.", "state")
	probes          = describe("health_probes_total", "Health probes made.")
	announced       = describe("announced", "1 while this node holds the floating address.", "address")
	peerUp          = describe("announce_peer_up", "1 while the peer is in touch, or restarting.", "peer")
	probeFailures   = describe("health_probe_failures_total", "Health probes that failed.")
)

// present collects how things stand at the moment of a scrape.
type present struct {
	report func() *control.Report
	totals func() health.Totals
}

// Describe names nothing, so that the daemon is not asked before it has started.
func (present) Describe(chan<- *prometheus.Desc) {}

func (p present) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		for i, label := range labels {
			if !utf8.ValidString(label) { // a file's name can be any bytes
				labels[i] = strconv.Quote(label)
			}
		}
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}

	totals := p.totals()
	gauge(healthEndpoints, float64(totals.Up), "up")
	gauge(healthEndpoints, float64(totals.Down), "down")
	gauge(healthEndpoints, float64(totals.Unknown), "unknown")
	out <- prometheus.MustNewConstMetric(probes, prometheus.CounterValue, float64(totals.Probes))
	out <- prometheus.MustNewConstMetric(probeFailures, prometheus.CounterValue, float64(totals.Failures))

	report := p.report()
	current := control.Starting
	if report != nil {
		current = report.State
	}
	for _, s := range []control.State{control.Starting, control.Failing, control.Degraded, control.OK} {
		gauge(state, oneIf(s == current), string(s))
	}
	if report == nil {
		return
	}
	gauge(buildInfo, 1, report.Version)
	gauge(revisionInfo, 1, report.Revision)
	if report.SourceRevision > 0 {
		gauge(sourceRevision, float64(report.SourceRevision))
	}
	if !report.LastSync.IsZero() {
		gauge(lastSync, float64(report.LastSync.UnixMilli())/1000)
	}
	gauge(serviceCount, float64(report.ServiceCount))
	gauge(endpointCount, float64(report.EndpointCount))
	gauge(problemCount, float64(len(report.Problems)))
	gauge(warningCount, float64(len(report.Warnings)))
	for _, f := range report.Floating {
		gauge(announced, oneIf(slices.Contains(report.Announced, f.Address)), f.Address.String())
	}
	for _, peer := range report.Peers {
		gauge(peerUp, oneIf(peer.Up), peer.Address.String())
	}
	for _, source := range report.Sources {
		gauge(sourceRejected, oneIf(source.Rejected), source.Path)
		gauge(sourceServices, float64(source.Services), source.Path)
		if !source.Modified.IsZero() {
			gauge(sourceAge, time.Since(source.Modified).Seconds(), source.Path, source.Format)
		}
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
