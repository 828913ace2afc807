// Package kube reads Kubernetes objects, from JSON, YAML or etcd's values, and
// joins them into services by kube-proxy's rules.
//
// Reading boils each object down to the few fields that matter, on all cores.
// Joining is a step of its own, because a Service and its endpoints may stand
// in different files.
//
// Like kube-proxy, it reads what Kubernetes has decided, and not what that was made
// from: slices, not selector or publishNotReadyAddresses; hints, not trafficDistribution;
// cluster IPs and node ports, not ipFamilies, ipFamilyPolicy or allocateLoadBalancerNodePorts;
// the status's ingress with all of the service's ports, not loadBalancerIP or
// loadBalancerClass. appProtocol has no effect on packets.
package kube

import (
	"encoding/json"
	"errors"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
)

// Objects is what one export holds: services without their endpoints,
// endpoints, nodes, service ranges, and service files kept as etcd values.
// Nothing else of the export is kept. Its JSON form is stable across releases.
type Objects struct {
	// Whole means that the way it was made leaves nothing out. It is not stored.
	Whole bool
	// Revision is the etcd revision that the export has reached at least, or zero. Snapshots and v3 dumps
	// record it. Otherwise it is the last write to any object, which a deletion does not raise. It is not stored.
	Revision int64

	content content
	// decoded has the etcd values that gave an object with no warning, by a hash of key and bytes.
	decoded map[uint64]part
}

type content struct {
	File      string                 `json:"file"`
	Services  []*service             `json:"services,omitempty"`
	Slices    []*backends            `json:"slices,omitempty"`
	Endpoints []*backends            `json:"endpoints,omitempty"`
	Nodes     []*node                `json:"nodes,omitempty"`
	Ranges    []*ranges              `json:"ranges,omitempty"`
	Files     []*serviceFile         `json:"service_files,omitempty"`
	Invalid   []identity             `json:"invalid,omitempty"`
	Warnings  []conditions.Condition `json:"warnings,omitempty"`
	// ListRevision is the etcd revision that the API server gave its lists. kubectl leaves it out.
	ListRevision int64 `json:"list_revision,omitempty"`
}

// kind is a kind of object that is read.
type kind string

const (
	kindService     kind = "Service"
	kindSlice       kind = "EndpointSlice"
	kindEndpoints   kind = "Endpoints"
	kindNode        kind = "Node"
	kindServiceCIDR kind = "ServiceCIDR"
	kindAllocation  kind = "RangeAllocation"
	kindServiceFile kind = "service file"
)

// identity tells an object from all others of its export.
type identity struct {
	Kind      kind   `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

// part is a valid object.
type part interface {
	identity() identity
	addTo(*content)
}

// node is a Node with an address or a zone.
type node struct {
	Name    string     `json:"name"`
	Address netip.Addr `json:"address"`
	Second  netip.Addr `json:"second_address,omitzero"`
	Zone    string     `json:"zone,omitempty"`
}

func (n *node) identity() identity { return identity{Kind: kindNode, Name: n.Name} }
func (n *node) addTo(c *content)   { c.Nodes = append(c.Nodes, n) }

// ranges is a ServiceCIDR, or the RangeAllocation of older clusters.
type ranges struct {
	Kind  kind           `json:"kind"`
	Name  string         `json:"name"`
	CIDRs []netip.Prefix `json:"cidrs"`
}

func (r *ranges) identity() identity { return identity{Kind: r.Kind, Name: r.Name} }
func (r *ranges) addTo(c *content)   { c.Ranges = append(c.Ranges, r) }

// KeepLastGood gives each invalid object its definition in previous, which may
// be nil. Call it before the objects are shared.
func (o *Objects) KeepLastGood(previous *Objects) {
	if previous == nil || len(o.content.Invalid) == 0 {
		return
	}
	missing := make(map[identity]bool, len(o.content.Invalid))
	for _, id := range o.content.Invalid {
		missing[id] = true
	}
	o.content.each(func(p part) { delete(missing, p.identity()) })
	previous.content.each(func(p part) {
		if missing[p.identity()] {
			p.addTo(&o.content)
		}
	})
}

func (c *content) each(visit func(part)) {
	visitAll(c.Services, visit)
	visitAll(c.Slices, visit)
	visitAll(c.Endpoints, visit)
	visitAll(c.Nodes, visit)
	visitAll(c.Ranges, visit)
	visitAll(c.Files, visit)
}

func visitAll[P part](parts []P, visit func(part)) {
	for _, p := range parts {
		visit(p)
	}
}

// MarshalJSON writes the form that UnmarshalJSON reads.
func (o *Objects) MarshalJSON() ([]byte, error) { return json.Marshal(&o.content) }

// UnmarshalJSON reads what MarshalJSON wrote.
func (o *Objects) UnmarshalJSON(data []byte) error {
	var c content
	if err := json.Unmarshal(data, &c); err != nil {
		return err
	}
	if slices.Contains(c.Services, nil) || slices.Contains(c.Slices, nil) || slices.Contains(c.Endpoints, nil) ||
		slices.Contains(c.Nodes, nil) || slices.Contains(c.Ranges, nil) || slices.Contains(c.Files, nil) {
		return errors.New("a stored object is null")
	}
	for _, f := range c.Files {
		if problems := f.parse(c.File); len(problems) > 0 {
			return problems[0]
		}
	}
	o.content = c
	return nil
}
