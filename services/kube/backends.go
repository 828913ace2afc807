package kube

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"unique"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"stillproxy/services"
)

// backends is an EndpointSlice, or an Endpoints object.
type backends struct {
	Service services.Name `json:"service"`
	Slice   string        `json:"slice,omitempty"` // empty for an Endpoints object
	// ForHeadless is the label that hides the object from kube-proxy.
	ForHeadless bool     `json:"for_headless,omitempty"`
	Subsets     []subset `json:"subsets,omitempty"`
}

// subset is endpoints that all serve the same ports.
type subset struct {
	Ports     []port     `json:"ports,omitempty"`
	Endpoints []endpoint `json:"endpoints"`
}

type endpoint struct {
	Address  netip.Addr      `json:"address"`
	Node     string          `json:"node,omitempty"`
	Hostname string          `json:"hostname,omitempty"`
	State    state           `json:"state,omitempty"`
	Hints    *services.Hints `json:"hints,omitempty"`
}

// state is stored as a word.
type state services.State

func (s state) MarshalText() ([]byte, error) { return []byte(services.State(s).String()), nil }

func (s *state) UnmarshalText(text []byte) error {
	parsed, err := services.ParseState(string(text))
	*s = state(parsed)
	return err
}

func (b *backends) identity() identity {
	if b.Slice == "" {
		return identity{kindEndpoints, b.Service.Namespace, b.Service.Name}
	}
	return identity{kindSlice, b.Service.Namespace, b.Slice}
}

func (b *backends) addTo(c *content) {
	if b.Slice == "" {
		c.Endpoints = append(c.Endpoints, b)
	} else {
		c.Slices = append(c.Slices, b)
	}
}

// serviceName fails for endpoints that can belong to no service, such as the
// Endpoints objects that serve as locks.
func serviceName(namespace, name string) (services.Name, bool) {
	parsed, err := services.ParseName(namespace + "/" + strings.TrimSpace(name))
	return parsed, err == nil
}

func (o *object) slice(id identity) (part, error) {
	name, ok := serviceName(id.Namespace, o.Metadata.Labels.ServiceName)
	if !ok || strings.EqualFold(string(o.AddressType), string(discoveryv1.AddressTypeFQDN)) {
		return nil, nil
	}
	if id.Name == "" {
		return nil, errors.New("it has no metadata.name: give it one")
	}
	b := &backends{Service: name, Slice: id.Name, ForHeadless: o.Metadata.Labels.Headless != nil}
	if o.Metadata.Labels.ProxyName != nil {
		return b, nil
	}
	set := subset{Endpoints: make([]endpoint, 0, len(o.Endpoints))}
	for _, p := range o.Ports {
		o.skip(set.addPort(ptr.Deref(p.Name, ""), ptr.Deref(p.Protocol, ""), ptr.Deref(p.Port, 0)))
	}
	for i := range o.Endpoints {
		e := &o.Endpoints[i]
		if len(e.Addresses) == 0 {
			continue
		}
		node := cmp.Or(ptr.Deref(e.NodeName, ""), e.Topology[corev1.LabelHostname], e.DeprecatedTopology[corev1.LabelHostname])
		// Further addresses have no defined meaning, and kube-proxy ignores them.
		o.skip(set.addEndpoint(e.Addresses[0], endpoint{Node: node, Hostname: ptr.Deref(e.Hostname, ""), State: state(stateOf(e.Conditions)), Hints: hintsOf(e.Hints)}))
	}
	o.addSubset(b, set)
	return b, o.checkRemainder(b)
}

func hintsOf(given *discoveryv1.EndpointHints) *services.Hints {
	if given == nil || len(given.ForZones)+len(given.ForNodes) == 0 {
		return nil
	}
	h := new(services.Hints)
	add := func(list *[]string, name string) {
		if name = strings.TrimSpace(name); name != "" {
			*list = append(*list, unique.Make(name).Value())
		}
	}
	for _, zone := range given.ForZones {
		add(&h.Zones, zone.Name)
	}
	for _, node := range given.ForNodes {
		add(&h.Nodes, node.Name)
	}
	slices.Sort(h.Zones)
	slices.Sort(h.Nodes)
	return h
}

func stateOf(c discoveryv1.EndpointConditions) services.State {
	switch {
	case ptr.Deref(c.Ready, true):
		return services.Ready
	case ptr.Deref(c.Serving, true) && ptr.Deref(c.Terminating, false):
		return services.Draining
	}
	return services.Down
}

func (o *object) endpoints(id identity) (part, error) {
	name, ok := serviceName(id.Namespace, id.Name)
	if !ok {
		return nil, nil
	}
	b := &backends{Service: name, ForHeadless: o.Metadata.Labels.Headless != nil}
	if o.Metadata.Labels.ProxyName != nil {
		return b, nil
	}
	for _, given := range o.Subsets {
		var set subset
		for _, p := range given.Ports {
			o.skip(set.addPort(p.Name, p.Protocol, p.Port))
		}
		add := func(addresses []corev1.EndpointAddress, st services.State) {
			for _, a := range addresses {
				o.skip(set.addEndpoint(a.IP, endpoint{Node: ptr.Deref(a.NodeName, ""), Hostname: a.Hostname, State: state(st)}))
			}
		}
		add(given.Addresses, services.Ready)
		add(given.NotReadyAddresses, services.Down)
		o.addSubset(b, set)
	}
	return b, o.checkRemainder(b)
}

func (s *subset) addPort(name string, word corev1.Protocol, number int32) error {
	p, err := newPort(name, word, number)
	if p.Number != 0 {
		s.Ports = append(s.Ports, p)
	}
	return err
}

func (s *subset) addEndpoint(ip string, e endpoint) (err error) {
	if e.Address, err = parseAddress("an endpoint", ip); err != nil {
		return err
	}
	// Thousands of endpoints name the same few nodes.
	e.Node, e.Hostname = unique.Make(strings.TrimSpace(e.Node)).Value(), strings.TrimSpace(e.Hostname)
	s.Endpoints = append(s.Endpoints, e)
	return nil
}

// addSubset validates endpoints before their service is known, so that a bad
// address or name costs only itself.
func (o *object) addSubset(b *backends, set subset) {
	models := make([]services.Endpoint, len(set.Endpoints))
	for i, e := range set.Endpoints {
		models[i] = e.model()
	}
	if checkEndpoints(models...) != nil {
		all := set.Endpoints
		set.Endpoints = nil
		for _, e := range all {
			if o.skip(checkEndpoints(services.Endpoint{Address: e.Address})) {
				continue
			}
			if o.skip(checkEndpoints(services.Endpoint{Address: e.Address, Node: e.Node})) {
				e.Node = ""
			}
			if o.skip(checkEndpoints(services.Endpoint{Address: e.Address, Hostname: e.Hostname})) {
				e.Hostname = ""
			}
			set.Endpoints = append(set.Endpoints, e)
		}
	}
	if len(set.Endpoints) > 0 {
		b.Subsets = append(b.Subsets, set)
	}
}

// checkRemainder fails where what was skipped leaves no endpoint with a port.
func (o *object) checkRemainder(b *backends) error {
	if len(o.skipped) == 0 || slices.ContainsFunc(b.Subsets, func(s subset) bool { return len(s.Ports) > 0 || b.ForHeadless }) {
		return nil
	}
	return errNothingLeft
}

func (b *backends) count() (endpoints int) {
	for _, set := range b.Subsets {
		endpoints += len(set.Endpoints)
	}
	return endpoints
}

func (e endpoint) model() services.Endpoint {
	return services.Endpoint{Address: e.Address, Node: e.Node, Hostname: e.Hostname, State: services.State(e.State), Hints: e.Hints}
}

// anyName is for a service that only holds a part to be validated.
var anyName = services.Name{Namespace: "any", Name: "any"}

func checkEndpoints(endpoints ...services.Endpoint) error {
	return firstProblem(&services.Service{Name: anyName, Headless: true, Endpoints: endpoints})
}
