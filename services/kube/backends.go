package kube

import (
	"cmp"
	"errors"
	"net/netip"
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
	Address  netip.Addr `json:"address"`
	Node     string     `json:"node,omitempty"`
	Hostname string     `json:"hostname,omitempty"`
	State    state      `json:"state,omitempty"`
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
		if err := set.addPort(ptr.Deref(p.Name, ""), ptr.Deref(p.Protocol, ""), ptr.Deref(p.Port, 0)); err != nil {
			return nil, err
		}
	}
	for i := range o.Endpoints {
		e := &o.Endpoints[i]
		if len(e.Addresses) == 0 {
			continue
		}
		node := cmp.Or(ptr.Deref(e.NodeName, ""), e.Topology[corev1.LabelHostname], e.DeprecatedTopology[corev1.LabelHostname])
		// Further addresses have no defined meaning, and kube-proxy ignores them.
		if err := set.addEndpoint(e.Addresses[0], node, ptr.Deref(e.Hostname, ""), stateOf(e.Conditions)); err != nil {
			return nil, err
		}
	}
	return b, b.add(set)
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
			if err := set.addPort(p.Name, p.Protocol, p.Port); err != nil {
				return nil, err
			}
		}
		if err := cmp.Or(set.addAll(given.Addresses, services.Ready), set.addAll(given.NotReadyAddresses, services.Down), b.add(set)); err != nil {
			return nil, err
		}
	}
	return b, nil
}

func (s *subset) addPort(name string, word corev1.Protocol, number int32) error {
	p, err := newPort(name, word, number)
	if p.Number != 0 {
		s.Ports = append(s.Ports, p)
	}
	return err
}

func (s *subset) addAll(addresses []corev1.EndpointAddress, st services.State) error {
	for _, a := range addresses {
		if err := s.addEndpoint(a.IP, ptr.Deref(a.NodeName, ""), a.Hostname, st); err != nil {
			return err
		}
	}
	return nil
}

func (s *subset) addEndpoint(ip, node, hostname string, st services.State) error {
	address, err := parseAddress("an endpoint", ip)
	// Thousands of endpoints name the same few nodes.
	node = unique.Make(strings.TrimSpace(node)).Value()
	s.Endpoints = append(s.Endpoints, endpoint{address, node, strings.TrimSpace(hostname), state(st)})
	return err
}

func (b *backends) add(set subset) error {
	if len(set.Endpoints) == 0 {
		return nil
	}
	b.Subsets = append(b.Subsets, set)
	models := make([]services.Endpoint, len(set.Endpoints))
	for i, e := range set.Endpoints {
		models[i] = e.model()
	}
	return checkEndpoints(models)
}

func (b *backends) count() (endpoints int) {
	for _, set := range b.Subsets {
		endpoints += len(set.Endpoints)
	}
	return endpoints
}

func (e endpoint) model() services.Endpoint {
	return services.Endpoint{Address: e.Address, Node: e.Node, Hostname: e.Hostname, State: services.State(e.State)}
}

// checkEndpoints validates endpoints before their service is known, so that a
// bad one costs only the object that it stands in.
func checkEndpoints(endpoints []services.Endpoint) error {
	holder := services.Service{Name: services.Name{Namespace: "any", Name: "any"}, Headless: true, Endpoints: endpoints}
	if problems, _ := holder.Validate(); len(problems) > 0 {
		return errors.New(problems[0].Message)
	}
	return nil
}
