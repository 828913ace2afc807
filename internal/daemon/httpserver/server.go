// Package httpserver serves the daemon's HTTP ports, which only ever report:
// its own health, its metrics, and each service's health check node port.
// Metric names are a promise to dashboards and alert rules.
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
	// Healthy outlasts a short failure, which must not drain the node.
	Healthy        bool
	Catalog        *services.Catalog
	Failing        services.Failing
	Locality       *services.Locality
	NodePortRanges []netip.Prefix

	checked map[uint16]services.Name // by health check node port
}

// Server keeps the wanted ports open.
type Server struct {
	view     atomic.Pointer[View]
	onChange func()
	public   connections // of the healthz port and the node ports together

	mu        sync.Mutex
	own       []*port // healthz and metrics
	nodePorts []*port
	warnings  []conditions.Condition
	retry     *time.Timer
	closed    bool
}

// Start opens the healthz and metrics ports; an empty address turns one off.
// A port that cannot be opened becomes a warning, and is tried again. onChange
// must not block; it is called whenever Warnings has changed.
func Start(healthzAddress, metricsAddress string, metrics http.Handler, onChange func()) *Server {
	s := &Server{onChange: onChange}
	s.view.Store(&View{Node: control.Node{Version: version.Version, State: control.Starting}})
	s.own = slices.DeleteFunc([]*port{
		{address: healthzAddress, handler: s.healthzPaths(), connections: &s.public, about: aboutSetting("healthz_address")},
		{address: metricsAddress, handler: s.metricsPaths(metrics), connections: new(connections), about: aboutSetting("metrics_address")},
	}, func(p *port) bool { return p.address == "" })
	s.openPorts()
	return s
}

func aboutSetting(key string) conditions.Condition { return conditions.Condition{Message: key} }

// Update sets what the ports report, and opens and closes node ports to match.
func (s *Server) Update(view View) {
	s.mu.Lock()
	view.follow(s.view.Load())
	s.view.Store(&view)
	s.nodePorts = carryOver(s.nodePorts, s.wantedNodePorts(&view))
	s.mu.Unlock()
	s.openPorts()
}

// carryOver hands each old listener to the wanted port of its address, and
// closes the rest.
func carryOver(old, wanted []*port) []*port {
	byAddress := make(map[string]*port, len(wanted))
	for _, p := range wanted {
		byAddress[p.address] = p
	}
	for _, p := range old {
		if replacement := byAddress[p.address]; replacement != nil {
			replacement.server, replacement.listener = p.server, p.listener
		} else {
			p.close()
		}
	}
	return wanted
}

func (s *Server) openPorts() {
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return
	}
	var warnings []conditions.Condition
	closed := slices.DeleteFunc(slices.Concat(s.own, s.nodePorts), func(p *port) bool { return p.server != nil })
	room := listenerLimit() - (len(s.own) + len(s.nodePorts) - len(closed))
	for _, p := range closed {
		err := errNoDescriptor
		if room > 0 {
			err = p.open()
		}
		if err != nil {
			warnings = append(warnings, p.warning(err))
		} else {
			room--
		}
	}
	changed := !slices.Equal(warnings, s.warnings)
	s.warnings = warnings
	if s.retry != nil {
		s.retry.Stop()
	}
	if len(warnings) > 0 {
		s.retry = time.AfterFunc(retryPeriod, s.openPorts)
	}
	s.mu.Unlock()
	if changed {
		s.onChange()
	}
}

// Warnings lists the ports that could not be opened yet.
func (s *Server) Warnings() []conditions.Condition {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.warnings)
}

// Close frees every port and ends its connections.
func (s *Server) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for _, p := range slices.Concat(s.own, s.nodePorts) {
		p.close()
	}
}
