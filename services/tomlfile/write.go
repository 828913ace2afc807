package tomlfile

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/services"
)

// Write prints valid services as TOML, sorted by name, that Parse reads back to
// the same revision and cluster. Hints and zones are written only where they
// steer traffic. With a source revision, they are all written, as the
// nodes that read it have settings and services of their own.
func Write(w io.Writer, list []*services.Service, cluster services.Cluster) error {
	// The library's encoder cannot write a table inside a list on one line,
	// which is how people write ports and endpoints.
	published := cluster.SourceRevision > 0
	const usualSize = 256
	out := make(text, 0, usualSize*len(list))
	if own := clusterTable(cluster, published || slices.ContainsFunc(list, steersByZone)); len(own) > 0 {
		out = out.section("cluster", own)
	}
	for _, s := range slices.SortedFunc(slices.Values(list), func(a, b *services.Service) int { return a.Name.Compare(b.Name) }) {
		out = out.section(header(s.Name), serviceTable(s, published))
	}
	_, err := w.Write(out)
	return err
}

// AppendInvalid adds a service that its publisher could not read to a published file.
func AppendInvalid(file []byte, name services.Name, reason string) []byte {
	return text(file).section(header(name), table{"invalid", reason})
}

// header needs no escapes, as the name is valid.
func header(name services.Name) string { return `services."` + name.String() + `"` }

func steersByZone(s *services.Service) bool {
	_, byZone := s.Steering()
	return byZone
}

func clusterTable(c services.Cluster, withZones bool) table {
	var nodes column
	for _, n := range c.Nodes {
		if !withZones {
			n.Zone = ""
		}
		var address any = n.Address
		if n.SecondAddress.IsValid() {
			address = []netip.Addr{n.Address, n.SecondAddress}
		}
		switch {
		case !n.Address.IsValid() && n.Zone == "":
		case n.Name == "" && n.Zone == "" && !n.SecondAddress.IsValid():
			nodes = append(nodes, address)
		default:
			nodes = append(nodes, newTable("name", n.Name, "address", address, "zone", n.Zone))
		}
	}
	if c.SourceRevision == 0 && slices.Equal(c.AddedCIDRs, c.ServiceCIDRs) {
		c.AddedCIDRs = nil
	}
	return newTable(
		"source_revision", c.SourceRevision,
		"service_cidr", c.ServiceCIDRs,
		"added_service_cidr", c.AddedCIDRs,
		"nodes", nodes,
	)
}

func serviceTable(s *services.Service, allHints bool) table {
	var clusterIP any = s.ClusterIPs
	if s.Headless {
		clusterIP = "None"
	} else if len(s.ClusterIPs) == 1 {
		clusterIP = s.ClusterIPs[0]
	}
	ports, endpoints := make(column, 0, len(s.Ports)), make(column, 0, len(s.Endpoints))
	for _, p := range s.Ports {
		ports = append(ports, portValue(p))
	}
	byNode, byZone := s.Steering()
	for _, e := range sortedEndpoints(s.Endpoints) {
		var hints services.Hints
		if e.Hints != nil && (byNode || allHints) {
			hints.Nodes = e.Hints.Nodes
		}
		if e.Hints != nil && (byZone || allHints) {
			hints.Zones = e.Hints.Zones
		}
		endpoints = append(endpoints, endpointValue(e, hints))
	}
	return newTable(
		"cluster_ip", clusterIP,
		"external_name", s.ExternalName,
		"ports", ports,
		"endpoints", endpoints,
		"external_ips", s.ExternalIPs,
		"load_balancer_ips", s.LoadBalancerIPs,
		"load_balancer_source_ranges", s.LoadBalancerSourceRanges,
		"allow_from", s.AllowFrom,
		"health_check_node_port", s.HealthCheckNodePort,
		"external_traffic_policy", s.ExternalPolicy,
		"internal_traffic_policy", s.InternalPolicy,
		"session_affinity", s.Affinity,
		"session_affinity_timeout", s.AffinityTimeout,
		"health_check", healthCheckTable(s.HealthCheck),
	)
}

func sortedEndpoints(list []services.Endpoint) []services.Endpoint {
	list = slices.Clone(list)
	slices.SortStableFunc(list, func(a, b services.Endpoint) int {
		return cmp.Or(a.Address.Compare(b.Address), cmp.Compare(a.Host, b.Host), cmp.Compare(a.Port, b.Port))
	})
	return list
}

func portValue(p services.Port) any {
	var number any = p.Port
	if p.IsRange() {
		number = fmt.Sprintf("%d-%d", p.Port, p.EndPort)
	}
	rest := newTable("target_port", unless(p.Target(), p.Port), "node_port", p.NodePort, "not_at", p.NotAt.List())
	switch {
	case p.Name != "" || len(rest) > 0:
		return append(newTable("name", p.Name, "protocol", p.Protocol, "port", number), rest...)
	case p.Protocol == services.TCP && !p.IsRange():
		return number
	}
	return p
}

func endpointValue(e services.Endpoint, hints services.Hints) any {
	var ports any
	if e.Ports != nil {
		named := table{}
		for _, name := range slices.Sorted(maps.Keys(e.Ports)) {
			// The name of a valid port needs no quotes, unless it has none.
			named = append(named, cmp.Or(name, `""`), e.Ports[name])
		}
		ports = named
		if len(named) == 0 {
			ports = raw("{}")
		}
	}
	rest := newTable(
		"ports", ports,
		"node", e.Node,
		"hostname", e.Hostname,
		"weight", unless(e.Share(), 1),
		"backup", e.Backup,
		"for_zones", hints.Zones,
		"for_nodes", hints.Nodes,
		"state", e.State,
	)
	if len(rest) == 0 {
		return e.String()
	}
	port := e.Port
	e.Port = 0
	return append(newTable("address", e.String(), "port", port), rest...)
}

func healthCheckTable(h *services.HealthCheck) table {
	if h == nil {
		return nil
	}
	usual := services.DefaultHealthCheck(h.Type)
	var statuses raw
	if h.ExpectStatus != "" {
		statuses = raw("[" + h.ExpectStatus + "]")
	}
	return newTable(
		"type", h.Type.String(),
		"port", h.Port,
		"path", h.Path,
		"host", h.Host,
		"expect_status", statuses,
		"interval", unless(h.Interval, usual.Interval),
		"timeout", unless(h.Timeout, usual.Timeout),
		"fall", unless(h.Fall, usual.Fall),
		"rise", unless(h.Rise, usual.Rise),
		"when_all_fail", string(h.WhenAllFail),
	)
}

// unless returns zero, which is not written, for the usual value.
func unless[T comparable](value, usual T) (written T) {
	if value != usual {
		written = value
	}
	return written
}
