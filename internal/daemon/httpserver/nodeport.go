package httpserver

import (
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// follow keeps track of the services that have a health check node port.
func (s *Server) follow(changes []services.Change) {
	for _, change := range changes {
		if before := change.Before; before != nil && s.checked[before.HealthCheckNodePort] == change.Name {
			delete(s.checked, before.HealthCheckNodePort)
		}
		if after := change.After; after != nil && after.Proxied() && after.HealthCheckNodePort != 0 {
			s.checked[after.HealthCheckNodePort] = change.Name
		}
	}
}

func (s *Server) nodePorts() (ports []port) {
	const key = services.KeyHealthCheckNodePort
	view := s.view.Load()
	hosts := view.nodePortHosts()
	for _, number := range slices.Sorted(maps.Keys(s.checked)) {
		about := view.Catalog.Find(s.checked[number]).Condition(portUnavailable, key, "")
		for _, host := range hosts {
			address := net.JoinHostPort(host, fmt.Sprint(number))
			ports = append(ports, port{string(key), address, http.HandlerFunc(s.serveNodePort), &s.public, about})
		}
	}
	return ports
}

// nodePortHosts returns the addresses to listen on; "" stands for all.
func (v *View) nodePortHosts() []string {
	if len(v.NodePortRanges) == 0 {
		return []string{""}
	}
	var hosts []string
	for _, address := range v.Locality.Addresses {
		if address.Is6() && address.IsLinkLocalUnicast() {
			continue // it cannot be bound without its interface
		}
		if plan.InNodePortRanges(address, v.NodePortRanges) {
			hosts = append(hosts, address.String())
		}
	}
	return hosts
}

// nodePortAnswer is kube-proxy's.
type nodePortAnswer struct {
	Service struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"service"`
	LocalEndpoints int  `json:"localEndpoints"`
	ProxyHealthy   bool `json:"serviceProxyHealthy"`
}

// serveNodePort finds the service for each request, since a port can pass from
// one service to another while it stays open.
func (s *Server) serveNodePort(w http.ResponseWriter, r *http.Request) {
	asked := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).AddrPort()
	s.mu.Lock()
	view, name := s.view.Load(), s.checked[asked.Port()]
	s.mu.Unlock()
	answer := nodePortAnswer{ProxyHealthy: view.healthy()}
	if service := view.Catalog.Find(name); service != nil {
		answer.Service.Namespace, answer.Service.Name = name.Namespace, name.Name
		answer.LocalEndpoints = view.localEndpoints(service, services.FamilyOf(asked.Addr().Unmap()))
	}
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(answer.LocalEndpoints))
	writeJSON(w, answer.ProxyHealthy && answer.LocalEndpoints > 0, answer)
}

// localEndpoints counts this node's addresses that the rules send new connections to.
// Draining ones are left out, so that the load balancer moves away from them.
func (v *View) localEndpoints(service *services.Service, family services.Family) int {
	if !service.ProxiedIn(family) {
		family = services.IPv4 + services.IPv6 - family
	}
	ready := map[netip.Addr]bool{}
	for _, p := range service.Ports {
		for _, target := range plan.Targets(service, p, family, services.PolicyLocal, v.Failing[service.Name], v.Locality) {
			if target.Endpoint.State == services.Ready {
				ready[target.Endpoint.Address] = true
			}
		}
	}
	return len(ready)
}
