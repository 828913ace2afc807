package main

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// besideSilence counts the connections that fail after an endpoint has gone
// silent, and no file or API server knows of it.
func (r *round) besideSilence(running []*contender) error {
	service := r.next()
	rule := fmt.Sprintf("PREROUTING -d %s -j DROP", r.workload.endpointsOf(service, false)[0])
	if _, err := r.network.old.Shell("iptables -w -t raw -A " + rule); err != nil {
		return err
	}
	// This counts and does not time, so the contenders need not take turns.
	failed := make([]int32, len(running))
	var all sync.WaitGroup
	for i, c := range running {
		all.Go(func() { failed[i] = c.failedConnections(service) })
	}
	all.Wait()
	for i, c := range running {
		r.note(besideSilent, c.column, float64(failed[i]))
	}
	_, err := r.network.old.Shell("iptables -w -t raw -D " + rule)
	return err
}

// failedConnections makes 200, at 20 a second, each waiting 5 s.
func (c *contender) failedConnections(service int) int32 {
	var failed atomic.Int32
	var clients sync.WaitGroup
	for range 200 {
		clients.Go(func() {
			if c.pod.Ask(serviceFlow(service).Within(5*time.Second)).Err != nil {
				failed.Add(1)
			}
		})
		time.Sleep(time.Second / 20)
	}
	clients.Wait()
	return failed.Load()
}
