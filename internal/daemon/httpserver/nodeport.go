package httpserver

import (
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"

	"stillproxy/services"
)

// follow keeps the services that have a health check node port, at the cost of the change.
func (v *View) follow(previous *View) {
	v.checked = previous.checked
	copied := false
	for _, change := range v.Catalog.ChangesSince(previous.Catalog) {
		before, after := healthPort(change.Before), healthPort(change.After)
		if before == after {
			continue
		}
		if !copied {
			v.checked, copied = maps.Collect(maps.All(v.checked)), true
		}
		if v.checked[before] == change.Name {
			delete(v.checked, before)
		}
		if after != 0 {
			v.checked[after] = change.Name
		}
	}
}

func healthPort(s *services.Service) uint16 {
	if s == nil || !s.Proxied() {
		return 0
	}
	return s.HealthCheckNodePort
}

func (s *Server) wantedNodePorts(view *View) []*port {
	hosts := view.nodePortHosts()
	var ports []*port
	for _, number := range slices.Sorted(maps.Keys(view.checked)) {
		service := view.Catalog.Find(view.checked[number])
		for _, host := range hosts {
			ports = append(ports, &port{
				address:     net.JoinHostPort(host, strconv.Itoa(int(number))),
				handler:     http.HandlerFunc(s.serveNodePort),
				connections: &s.public,
				about:       service.Problem(services.KeyHealthCheckNodePort, "%s", services.KeyHealthCheckNodePort),
			})
		}
	}
	return ports
}

// nodePortHosts returns the addresses to listen on; "" stands for all.
func (v *View) nodePortHosts() []string {
	if v.Locality == nil {
		return nil
	}
	if len(v.NodePortRanges) == 0 {
		return []string{""}
	}
	var hosts []string
	for _, address := range v.Locality.Addresses {
		if address.Is6() && address.IsLinkLocalUnicast() {
			continue // it cannot be bound without its interface
		}
		// As for node ports, a family with no range answers at every address.
		ranges := services.FamilyOf(address).Ranges(v.NodePortRanges)
		if len(ranges) == 0 || services.InRanges(ranges, address) {
			hosts = append(hosts, address.String())
		}
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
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
	view := s.view.Load()
	asked := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).AddrPort()
	answer := nodePortAnswer{ProxyHealthy: view.Healthy}
	if service := view.Catalog.Find(view.checked[asked.Port()]); service != nil && view.Locality != nil {
		answer.Service.Namespace, answer.Service.Name = service.Name.Namespace, service.Name.Name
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
		for _, target := range service.Targets(p, family, v.Failing[service.Name], v.Locality) {
			if target.Endpoint.State == services.Ready {
				ready[target.Endpoint.Address] = true
			}
		}
	}
	return len(ready)
}
