package diff

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// aspect is one kind of thing that rules say of a service.
type aspect uint8

const (
	clusterIPs aspect = iota
	externalIPs
	ports
	nodePorts
	openPorts
	allowFrom
	sourceRanges
	// Each of the rest has one value.
	internalPolicy
	externalPolicy
	affinity
	aspects
)

var aspectNames = [aspects]string{
	"cluster IP", "external addresses", "ports", "node ports", "opened ports", "allow_from",
	"load_balancer_source_ranges", "internal_traffic_policy", "external_traffic_policy", "session_affinity",
}

type set map[string]bool

func (s set) sorted() []string { return slices.Sorted(maps.Keys(s)) }

// pick is one list of a port's endpoints.
type pick struct {
	family   services.Family
	protocol services.Protocol
	label    string
	local    bool
}

// facts is a service in words, for both families.
type facts struct {
	exists bool
	values [aspects]set
	shares map[pick]map[string]float64 // by endpoint
	hosts  set                         // the endpoints without their ports
}

func newFacts() *facts {
	f := &facts{shares: map[pick]map[string]float64{}, hosts: set{}}
	for i := range f.values {
		f.values[i] = set{}
	}
	return f
}

func (f *facts) note(a aspect, value any) { f.values[a][fmt.Sprint(value)] = true }

func (f *facts) add(family services.Family, s *plan.Service) {
	if s == nil {
		return
	}
	f.exists = true
	f.noteSources(allowFrom, s.AllowFrom)
	if s.HealthPort != 0 {
		f.note(openPorts, portText(plan.Socket{First: s.HealthPort}))
	}
	for i := range s.Ports {
		port := &s.Ports[i]
		for _, at := range port.Frontends {
			f.noteFrontend(at, port.Label)
		}
		if e := port.External; e != nil {
			f.note(externalPolicy, e.Policy)
			f.noteSources(sourceRanges, e.Balancer)
		}
		if port.Cluster != nil {
			f.shares[pick{family, port.Protocol, port.Label, false}] = f.sharesOf(port, port.Cluster)
		}
		if port.Local != nil {
			f.shares[pick{family, port.Protocol, port.Label, true}] = f.sharesOf(port, port.Local.Targets)
		}
	}
	// Without an endpoint no rule tells.
	if s.Sticky > 0 {
		f.note(affinity, services.AffinityClientIP.String()+" for "+shortDuration(s.Sticky))
	} else if slices.ContainsFunc(s.Ports, func(p plan.Port) bool { return len(p.Targets()) > 0 }) {
		f.note(affinity, services.AffinityNone)
	}
}

func (f *facts) noteFrontend(at plan.Frontend, label string) {
	switch port := portText(at.Socket); at.Kind {
	case plan.NodePort:
		f.note(nodePorts, port)
	case plan.BalancerIP, plan.ExternalIP:
		f.note(externalIPs, at.Address)
	case plan.ClusterIP:
		f.note(clusterIPs, at.Address)
		f.note(internalPolicy, at.Policy)
		// An unnamed port's label is its number.
		if strings.Trim(label, "0123456789") != "" {
			port += "(" + label + ")"
		}
		f.note(ports, port)
	}
}

// portText is spelt as in a service file.
func portText(at plan.Socket) string {
	text := strconv.Itoa(int(at.First))
	if at.Last > at.First {
		text += "-" + strconv.Itoa(int(at.Last))
	}
	return text + "/" + at.Protocol.String()
}

func (f *facts) noteSources(a aspect, sources *plan.Sources) {
	for i := 0; sources != nil && i < len(*sources); i++ {
		f.note(a, (*sources)[i])
	}
}

func (f *facts) sharesOf(port *plan.Port, targets []plan.Target) map[string]float64 {
	shares, total := map[string]float64{}, 0
	for _, t := range targets {
		total += t.Weight
	}
	for _, t := range targets {
		endpoint := t.Address.Addr().String()
		if f.hosts[endpoint] = true; port.Span == 0 {
			endpoint = t.Address.String()
		}
		shares[endpoint] = float64(t.Weight) / float64(total)
	}
	return shares
}

// shortDuration gives "3h" for "3h0m0s".
func shortDuration(d time.Duration) string {
	return strings.Replace(strings.Replace(d.String(), "m0s", "m", 1), "h0m", "h", 1)
}
