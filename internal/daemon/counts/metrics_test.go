package counts

import (
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"stillproxy/internal/daemon/metrics"
	"stillproxy/services"
)

func TestScrapesShareOneReadingAndSlowOnesRestLonger(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		readings, cost := 0, time.Duration(0)
		var c Collector
		read := func() reading {
			readings++
			time.Sleep(cost)
			return reading{}
		}
		expect := func(want int) {
			t.Helper()
			if c.recent(read); readings != want {
				t.Fatalf("%d readings, want %d", readings, want)
			}
		}
		var scrapes sync.WaitGroup
		for range 20 {
			scrapes.Go(func() { c.recent(read) })
		}
		scrapes.Wait()
		expect(1)

		cost = 3 * time.Second
		time.Sleep(minAge)
		expect(2)
		time.Sleep(restFactor*cost - time.Second)
		expect(2)
		time.Sleep(time.Second)
		expect(3)
	})
}

func TestCountsThatCannotBeReadAreLeftOut(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(metrics.Collector(reading{open: map[services.Name]uint64{{Namespace: "shop", Name: "web"}: 3}}.add))
	families, err := registry.Gather()
	var got string
	for _, f := range families {
		got += fmt.Sprintln(f.GetName(), f.GetMetric()[0].GetGauge().GetValue())
	}
	if want := "stillproxy_connection_counts_success 0\nstillproxy_service_open_connections 3\n"; got != want || err != nil {
		t.Errorf("got %s, %v", got, err)
	}
}
