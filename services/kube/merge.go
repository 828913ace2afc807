package kube

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"k8s.io/utils/ptr"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// maxTargets is what services.Validate allows, checked before the work is done.
const maxTargets = 1_000_000

// target is one endpoint serving one port of its service.
type target struct {
	*endpoint
	port   int32 // index into the service's ports, or noPort
	number uint16
}

// noPort is for an address that a headless service has only for DNS.
const noPort = -1

// join returns the service with its endpoints in their one canonical form,
// however they were spread over slices.
func (s *service) join(file string, all []*backends) (m *services.Service, problems, warnings []conditions.Condition) {
	m = s.model(file)
	targets, misfits, ok := s.targets(all)
	if !ok {
		return nil, []conditions.Condition{m.Problem("", "its ports times its endpoints are past the limit of %d: split the service", maxTargets)}, nil
	}
	for _, misfit := range misfits {
		warnings = append(warnings, m.Problem("", "%s", misfit))
	}
	targets = withoutRepeats(targets)
	chooseTargetPorts(m.Ports, targets)
	m.Endpoints = gather(m.Ports, targets)
	problems, _ = m.Validate()
	return m, problems, warnings
}

// targets matches ports by name and protocol, as kube-proxy does. misfits
// describes the endpoints that match none.
func (s *service) targets(all []*backends) (targets []target, misfits []string, ok bool) {
	places := make(map[port]int32, len(s.Ports))
	for i, p := range s.Ports {
		places[port{Name: p.Name, Protocol: p.Protocol}] = int32(i)
	}
	add := func(set *subset, port int32, number uint16) {
		targets = slices.Grow(targets, len(set.Endpoints))
		for i := range set.Endpoints {
			if e := &set.Endpoints[i]; s.servesFamilyOf(e.Address) {
				targets = append(targets, target{e, port, number})
			}
		}
	}
	for _, b := range all {
		if b.ForHeadless && !s.Headless {
			continue
		}
		for i := range b.Subsets {
			set, matched := &b.Subsets[i], false
			for _, p := range set.Ports {
				if at, found := places[port{Name: p.Name, Protocol: p.Protocol}]; found {
					if len(targets)+len(set.Endpoints) > maxTargets {
						return nil, nil, false
					}
					add(set, at, p.Number)
					matched = true
				}
			}
			if !matched && s.Headless {
				add(set, noPort, 0)
			} else if !matched && slices.ContainsFunc(set.Endpoints, func(e endpoint) bool { return s.servesFamilyOf(e.Address) }) {
				id := b.identity()
				misfits = append(misfits, fmt.Sprintf("endpoints of %s %s/%s get no traffic, as they have %s and the service has %s: give a port the same name and protocol in both",
					id.Kind, id.Namespace, id.Name, describePorts(set.Ports), describePorts(s.Ports)))
			}
		}
	}
	return targets, misfits, true
}

func describePorts(ports []port) string {
	const shown = 3
	var texts []string
	for _, p := range ports[:min(shown, len(ports))] {
		if p.Name == "" {
			texts = append(texts, "the unnamed port "+p.String())
		} else {
			texts = append(texts, fmt.Sprintf("port %s named %.63q", p, p.Name))
		}
	}
	if more := len(ports) - shown; more > 0 {
		texts = append(texts, fmt.Sprintf("%d more", more))
	}
	return cmp.Or(strings.Join(texts, ", "), "no port")
}

// withoutRepeats keeps one of the entries for an address and port, which
// is in two slices while it moves between them. kube-proxy takes either;
// this takes the readiest, so that every node decides alike.
func withoutRepeats(targets []target) []target {
	slices.SortFunc(targets, func(a, b target) int {
		if c := a.Address.Compare(b.Address); c != 0 {
			return c
		}
		return cmp.Or(cmp.Compare(b.port, a.port), cmp.Compare(a.number, b.number), compareTraits(a.endpoint, b.endpoint), compareHints(a.Hints, b.Hints))
	})
	kept := targets[:0]
	for _, t := range targets {
		if len(kept) > 0 {
			before := kept[len(kept)-1]
			if before.Address == t.Address && (t.port == noPort || before.port == t.port && before.number == t.number) {
				continue
			}
		}
		kept = append(kept, t)
	}
	return kept
}

// compareTraits puts the readier first, then the one that says more.
func compareTraits(a, b *endpoint) int {
	return cmp.Or(cmp.Compare(a.State, b.State), cmp.Compare(b.Node, a.Node), cmp.Compare(b.Hostname, a.Hostname))
}

// compareHints only breaks ties. Hints never tell two endpoints apart, as that
// would change the revision.
func compareHints(a, b *services.Hints) int {
	if a == b {
		return 0
	}
	first, second := ptr.Deref(a, services.Hints{}), ptr.Deref(b, services.Hints{})
	return cmp.Or(slices.Compare(second.Zones, first.Zones), slices.Compare(second.Nodes, first.Nodes))
}

// chooseTargetPorts replaces a target port that no endpoint uses, such as a
// named one, by the number that most do, so that few need ports of their own.
func chooseTargetPorts(ports []services.Port, targets []target) {
	confirmed := make([]bool, len(ports))
	for _, t := range targets {
		if t.port != noPort && t.number == ports[t.port].Target() {
			confirmed[t.port] = true
		}
	}
	type use struct {
		port   int32
		number uint16
	}
	uses := map[use]int{}
	for _, t := range targets {
		if t.port == noPort || confirmed[t.port] {
			continue
		}
		p := &ports[t.port]
		if uses[use{t.port, t.number}]++; uses[use{t.port, t.number}] > uses[use{t.port, p.Target()}] {
			p.TargetPort = t.number
		}
		if p.TargetPort == p.Port {
			p.TargetPort = 0
		}
	}
}

// gather makes one endpoint of the targets that share address and traits. Where
// an address serves one port at several numbers, it needs one for each.
func gather(ports []services.Port, targets []target) []services.Endpoint {
	if len(targets) == 0 {
		return nil
	}
	slices.SortFunc(targets, func(a, b target) int {
		if c := a.Address.Compare(b.Address); c != 0 {
			return c
		}
		return cmp.Or(compareTraits(a.endpoint, b.endpoint), cmp.Compare(a.port, b.port), cmp.Compare(a.number, b.number))
	})
	endpoints := make([]services.Endpoint, 0, len(targets)/max(1, len(ports)))
	for len(targets) > 0 {
		n, plain := 1, true
		for ; n < len(targets) && targets[n].Address == targets[0].Address && compareTraits(targets[n].endpoint, targets[0].endpoint) == 0; n++ {
			plain = plain && targets[n].port != targets[n-1].port
		}
		if plain {
			endpoints = append(endpoints, serving(ports, targets[:n]))
		} else {
			for _, layer := range layers(targets[:n]) {
				endpoints = append(endpoints, serving(ports, layer))
			}
		}
		targets = targets[n:]
	}
	return endpoints
}

// layers splits targets, sorted by port, so that no port is twice in a layer.
func layers(targets []target) (all [][]target) {
	depth := 0
	for i, t := range targets {
		if depth++; i == 0 || targets[i-1].port != t.port {
			depth = 0
		}
		if depth == len(all) {
			all = append(all, nil)
		}
		all[depth] = append(all[depth], t)
	}
	return all
}

// serving names the endpoint's ports only where they are not the service's.
func serving(ports []services.Port, targets []target) services.Endpoint {
	e := targets[0].model()
	if targets[0].port == noPort {
		if len(ports) > 0 {
			e.Ports = map[string]uint16{}
		}
		return e
	}
	differs := slices.ContainsFunc(targets, func(t target) bool { return t.number != ports[t.port].Target() })
	switch {
	case !differs && len(targets) == len(ports):
	case len(ports) == 1:
		e.Port = targets[0].number
	default:
		e.Ports = make(map[string]uint16, len(targets))
		for _, t := range targets {
			e.Ports[ports[t.port].Name] = t.number
		}
	}
	return e
}
