package metrics

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/health"
)

var (
	typo   = conditions.Define("typo", conditions.Stale)
	oddity = conditions.Define("oddity", conditions.Note)
	_      = conditions.Define("unseen", conditions.Stale)
)

func scrape(t *testing.T, m *Metrics) map[string]float64 {
	t.Helper()
	answer := httptest.NewRecorder()
	m.Handler().ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	values := map[string]float64{}
	for line := range strings.Lines(answer.Body.String()) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		space := strings.LastIndexByte(line, ' ')
		value, err := strconv.ParseFloat(strings.TrimSpace(line[space+1:]), 64)
		if err != nil {
			t.Fatalf("%q: %v", line, err)
		}
		values[line[:space]] = value
	}
	return values
}

func expectSeries(t *testing.T, got, want map[string]float64) {
	t.Helper()
	for series, value := range want {
		if have, found := got[series]; !found || have != value {
			t.Errorf("%s: got %v (present: %t), want %v", series, have, found, value)
		}
	}
}

func TestScrapeBeforeTheFirstSync(t *testing.T) {
	got := scrape(t, New(func(out Scrape) { out.Report(&control.Report{Node: control.Node{State: control.Starting}}) }))
	expectSeries(t, got, map[string]float64{
		`stillproxy_state{state="starting"}`:     1,
		`stillproxy_repairs_total{what="rules"}`: 0,
		`stillproxy_repairs_total{what="route"}`: 0,
	})
	for _, series := range []string{"go_goroutines", "go_memstats_heap_inuse_bytes", "process_open_fds", "process_resident_memory_bytes"} {
		if got[series] == 0 {
			t.Errorf("%s is missing", series)
		}
	}
}

func TestScrapeShowsStateAndHistory(t *testing.T) {
	began := time.Now()
	report := &control.Report{
		Node:         control.Node{Version: "1.2", State: control.Degraded, Revision: "abc", LastSync: time.Unix(1000, 0), SourceRevision: 48213},
		ServiceCount: 3, EndpointCount: 7,
		Problems: []conditions.Condition{typo.New("one"), typo.New("another")},
		Warnings: []conditions.Condition{oddity.New("odd")},
		Sources: []control.Source{
			{Path: "/a.json", Format: "json", Modified: began.Add(-time.Hour), Services: 3},
			{Path: "/b\"} 9\n.toml", Rejected: true},
			{Path: "/caf\xe9.toml", Rejected: true},
		},
	}
	m := New(func(out Scrape) {
		out.Report(report)
		out.Health(health.Totals{Up: 4, Down: 1, Probes: 50, Failures: 6})
	})
	m.Queued.SetToCurrentTime()
	m.Synced(250 * time.Millisecond)
	m.SyncFailed()
	m.SyncFailed()
	m.Rejections.Inc()
	m.RouteRepairs.Inc()

	got := scrape(t, m)
	expectSeries(t, got, map[string]float64{
		`stillproxy_build_info{version="1.2"}`:                       1,
		`stillproxy_revision_info{revision="abc"}`:                   1,
		`stillproxy_state{state="degraded"}`:                         1,
		`stillproxy_state{state="ok"}`:                               0,
		`stillproxy_last_sync_timestamp_seconds`:                     1000,
		`stillproxy_source_revision`:                                 48213,
		`stillproxy_services`:                                        3,
		`stillproxy_endpoints`:                                       7,
		`stillproxy_problems`:                                        2,
		`stillproxy_warnings`:                                        1,
		`stillproxy_condition{code="typo"}`:                          2,
		`stillproxy_condition{code="oddity"}`:                        1,
		`stillproxy_condition{code="unseen"}`:                        0,
		`stillproxy_source_services{file="/a.json"}`:                 3,
		`stillproxy_source_rejected{file="/a.json"}`:                 0,
		`stillproxy_source_rejected{file="/b\"} 9\n.toml"}`:          1,
		`stillproxy_source_rejected{file="\"/caf\\xe9.toml\""}`:      1,
		`stillproxy_syncs_total`:                                     1,
		`stillproxy_sync_duration_seconds_sum`:                       0.25,
		`stillproxy_sync_failures_total`:                             2,
		`stillproxy_file_rejections_total`:                           1,
		`stillproxy_repairs_total{what="route"}`:                     1,
		`stillproxy_health_endpoints{state="up"}`:                    4,
		`stillproxy_health_endpoints{state="down"}`:                  1,
		`stillproxy_health_probes_total`:                             50,
		`stillproxy_health_probe_failures_total`:                     6,
		`kubeproxy_sync_proxy_rules_duration_seconds_sum`:            0.25,
		`kubeproxy_sync_proxy_rules_iptables_restore_failures_total`: 2,
	})
	for series, least := range map[string]float64{
		`stillproxy_source_age_seconds{file="/a.json",format="json"}`: 3600,
		`kubeproxy_sync_proxy_rules_last_timestamp_seconds`:           float64(began.Unix()),
		`kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds`:    float64(began.Unix()),
	} {
		if got[series] < least {
			t.Errorf("%s: got %v, want at least %v", series, got[series], least)
		}
	}
}

func TestOfManyFilesTheExportsAndTheRejectedKeepTheirSeries(t *testing.T) {
	var files []control.Source
	for i := range 10_000 {
		files = append(files, control.Source{Path: fmt.Sprint(i), Format: "toml", Services: 1, Rejected: i == 9000})
	}
	files[9500].Services = 2
	files = append(files, control.Source{Path: "export.json", Format: "etcd v3 dump"})
	got := notable(files)
	if len(got) != MaxSeries+1 || got[0].Path != "export.json" || got[1].Path != "9500" || got[MaxSeries].Path != "9000" {
		t.Errorf("%d files: %v … %v", len(got), got[:2], got[len(got)-1])
	}
}
