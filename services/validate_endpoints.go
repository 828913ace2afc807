package services

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
)

func (v *validation) endpoints() {
	byName := make(map[string]Port, len(v.Ports))
	for _, p := range v.Ports {
		byName[p.Name] = p
	}
	addresses := make(map[netip.Addr]bool, len(v.Endpoints))
	var stray, portless *Endpoint
	proxied := v.Proxied()
	for i := range v.Endpoints {
		e := &v.Endpoints[i]
		if e.Host == "" || e.Address.IsValid() {
			v.address(KeyEndpoints, "endpoint", e.Address)
		} else if !IsHostName(e.Host) {
			v.fail(KeyEndpoints, `endpoint %s is not a host name: write one such as "db.example.org"`, quote(e.Host))
		} else if strings.TrimSuffix(e.Host, ".") == "localhost" {
			v.fail(KeyEndpoints, "endpoint %s is a loopback address: use one that other hosts can reach", e.Host)
		}
		v.endpointPorts(e, byName)
		if e.Hostname != "" && !isLabel(e.Hostname) {
			v.fail(KeyEndpoints, "endpoint %s has hostname %s: %s", e, quote(e.Hostname), labelRule)
		}
		if e.Node != "" && !IsHostName(e.Node) {
			v.fail(KeyEndpoints, "endpoint %s has node %s: give the node's host name", e, quote(e.Node))
		}
		if stray == nil && proxied && e.Address.IsValid() && !v.ProxiedIn(FamilyOf(e.Address)) {
			stray = e
		}
		if portless == nil && e.Ports != nil && len(e.Ports) == 0 && proxied {
			portless = e
		}
		addresses[e.Address] = true
	}
	if stray != nil {
		v.warn(KeyEndpoints, "endpoint %s gets no traffic, as the service has no %s %s: add one, or remove the endpoint", stray, FamilyOf(stray.Address), v.familyFrom("external IP"))
	}
	if portless != nil {
		v.warn(KeyEndpoints, "endpoint %s gets no traffic, as it serves no port of the service: name one in its ports, or remove that key", portless)
	}
	if len(addresses) < len(v.Endpoints) {
		v.repeatedEndpoints()
	}
}

func (v *validation) endpointPorts(e *Endpoint, byName map[string]Port) {
	switch {
	case e.Port == 0:
	case e.Ports != nil:
		v.fail(KeyEndpoints, "endpoint %s has both port and ports: keep one", e)
	case len(v.Ports) > 1:
		v.fail(KeyEndpoints, "endpoint %s has a port of its own, but the service has %d ports: name them, and write ports = { name = number } in the endpoint", e, len(v.Ports))
	case len(v.Ports) == 1 && v.Ports[0].IsRange():
		v.fail(KeyEndpoints, "endpoint %s has a port of its own, but the range %s is never remapped: give the address alone", e, v.Ports[0])
	case len(v.Ports) == 0 && !v.Proxied():
		v.fail(KeyEndpoints, "endpoint %s has a port, but the service has none: add ports, or give the address alone", e)
	}
	if len(e.Ports) == 0 {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(e.Ports)) {
		p, known := byName[name]
		switch number := e.Ports[name]; {
		case !known:
			v.fail(KeyEndpoints, "endpoint %s serves port %s, but the service has no port of that name: use a name from its ports", e, quote(name))
		case p.IsRange() && number != p.Port:
			v.fail(KeyEndpoints, "endpoint %s moves the range %s, which is never remapped: write %d", e, p, p.Port)
		}
	}
}

// repeatedEndpoints lets a line that was pasted twice pass, but not two that
// disagree about one target.
func (v *validation) repeatedEndpoints() {
	// Only machines whose entries differ are compared port by port, which is slow.
	last, differ := map[string]*Endpoint{}, map[string]bool{}
	machines := make([]string, len(v.Endpoints))
	for i := range v.Endpoints {
		e := &v.Endpoints[i]
		m := (&Endpoint{Address: e.Address, Host: e.Host}).String()
		if other := last[m]; other != nil && !e.sameSettings(other) {
			differ[m] = true
		}
		last[m], machines[i] = e, m
	}
	if len(differ) == 0 {
		return
	}
	for _, p := range v.Ports {
		first := map[string]*Endpoint{}
		for i := range v.Endpoints {
			e := &v.Endpoints[i]
			number, serves := e.Serves(p)
			if !serves || !differ[machines[i]] {
				continue
			}
			target := (&Endpoint{Address: e.Address, Host: e.Host, Port: number}).String()
			other, repeated := first[target]
			if !repeated {
				first[target] = e
			} else if !e.sameSettings(other) {
				v.fail(KeyEndpoints, "endpoint %s is listed twice, with different settings: keep one entry", target)
				return
			}
		}
	}
}

func (e *Endpoint) sameSettings(other *Endpoint) bool {
	return other.Share() == e.Share() && other.Backup == e.Backup && other.State == e.State &&
		other.HealthCheck == e.HealthCheck && strings.EqualFold(other.Node, e.Node)
}
