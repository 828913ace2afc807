// Package httpserver serves the daemon's HTTP ports, which only ever report:
// its own health, its metrics, and each service's health check node port.
package httpserver

import (
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/control"
	"stillproxy/internal/version"
	"stillproxy/services"
)

// retryPeriod bounds the gap that a load balancer sees between kube-proxy's
// exit and this daemon's first answer on the same port.
const retryPeriod = 250 * time.Millisecond

// View is what the daemon knows after a reconcile. None of it changes later.
type View struct {
	Node      control.Node
	ProxyMode config.ProxyMode
	// The node is healthy while Healthy is true, and HealthyUntil is zero or has not come.
	Healthy      bool
	HealthyUntil time.Time
	// Maintenance means that the node works, but that load balancers should send it nothing.
	Maintenance    bool
	Catalog        *services.Catalog
	Failing        services.Failing
	Locality       *services.Locality
	NodePortRanges []netip.Prefix
}

func (v *View) healthy() bool {
	return v.Healthy && (v.HealthyUntil.IsZero() || time.Now().Before(v.HealthyUntil))
}

// Server keeps the wanted ports open.
type Server struct {
	view   atomic.Pointer[View]
	report conditions.Reporter
	public connections // of the healthz port and the node ports together

	mu      sync.Mutex
	own     []port                   // healthz and metrics
	checked map[uint16]services.Name // by health check node port
	closers map[string]func()        // of the open ports, by their names
	retry   *time.Timer
}

// Start opens the healthz and metrics ports; an empty address turns one off.
// A port that cannot be opened is reported, and is tried again.
func Start(healthzAddress, metricsAddress string, metrics http.Handler, report conditions.Reporter) *Server {
	s := &Server{report: report, checked: map[uint16]services.Name{}, closers: map[string]func(){}}
	s.view.Store(&View{Node: control.Node{Version: version.Version, State: control.Starting}})
	s.own = slices.DeleteFunc([]port{
		{"healthz_address", healthzAddress, s.healthzPaths(), &s.public, portUnavailable.New("")},
		{"metrics_address", metricsAddress, s.metricsPaths(metrics), new(connections), portUnavailable.New("")},
	}, func(p port) bool { return p.address == "" })
	s.adjustPorts()
	return s
}

// Update sets what the ports report, and opens and closes node ports to match.
func (s *Server) Update(view View) {
	s.mu.Lock()
	s.follow(view.Catalog.ChangesSince(s.view.Swap(&view).Catalog))
	s.mu.Unlock()
	s.adjustPorts()
}

// Close frees every port and ends its connections.
func (s *Server) Close() {
	s.mu.Lock()
	s.own, s.checked = nil, nil
	s.mu.Unlock()
	s.adjustPorts()
}

// adjustPorts closes the ports that are no longer wanted, and opens those that are.
func (s *Server) adjustPorts() {
	s.mu.Lock()
	defer s.mu.Unlock()
	wanted, kept := slices.Concat(s.own, s.nodePorts()), map[string]func(){}
	for _, p := range wanted {
		if closePort := s.closers[p.name()]; closePort != nil {
			kept[p.name()] = closePort
			delete(s.closers, p.name())
		}
	}
	for _, closePort := range s.closers {
		closePort()
	}
	s.closers = kept

	var warnings []conditions.Condition
	limit := listenerLimit()
	for _, p := range wanted {
		if kept[p.name()] != nil {
			continue
		}
		if len(kept) >= limit {
			warnings = append(warnings, p.warning(errNoDescriptor))
		} else if closePort, err := p.open(); err != nil {
			warnings = append(warnings, p.warning(err))
		} else {
			kept[p.name()] = closePort
		}
	}
	s.report(warnings...)
	if s.retry != nil {
		s.retry.Stop()
	}
	if len(warnings) > 0 {
		s.retry = time.AfterFunc(retryPeriod, s.adjustPorts)
	}
}
