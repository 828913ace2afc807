package kube

import (
	"runtime"
	"slices"
	"sync"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// defaultServiceCIDR names the one that mirrors --service-cluster-ip-range.
const defaultServiceCIDR = "kubernetes"

// Join gives every Service its endpoints, out of all the exports. Result i is
// what export i defines; its services are valid by themselves.
func Join(exports []*Objects) []*services.Document { return Rejoin(exports, nil) }

// Rejoin is Join after a change. earlier holds all of the last result. An export
// keeps its document unless it, or the endpoints of one of its services, changed.
func Rejoin(exports []*Objects, earlier map[*Objects]*services.Document) []*services.Document {
	changed, byFile := changedServices(exports, earlier), map[string]*Objects{}
	for o := range earlier {
		byFile[o.content.File] = o
	}
	documents, kept := make([]*services.Document, len(exports)), make([][]*services.Service, len(exports))
	wanted := map[services.Name]bool{}
	for i, o := range exports {
		if documents[i] = earlier[o]; documents[i] != nil && !slices.ContainsFunc(o.content.Services, func(s *service) bool { return changed[s.Name] }) {
			continue
		}
		was := byFile[o.content.File]
		documents[i], kept[i] = nil, o.unchanged(was, earlier[was], changed)
		for j, s := range o.content.Services {
			if kept[i][j] == nil {
				wanted[s.Name] = true
			}
		}
	}
	slicesOf, endpointsOf := index{}, index{}
	for i, o := range exports {
		slicesOf.add(i, o.content.Slices, wanted)
		endpointsOf.add(i, o.content.Endpoints, wanted)
	}
	for i, o := range exports {
		if documents[i] != nil {
			continue
		}
		documents[i] = o.content.document(kept[i], func(name services.Name) []*backends {
			if found := slicesOf.find(name, i); len(found) > 0 {
				return found
			}
			return endpointsOf.find(name, i)
		})
	}
	return documents
}

// index lists each service's backends, in the order of the exports.
type index map[services.Name][]indexed

type indexed struct {
	*backends
	export int
}

func (x index) add(export int, list []*backends, wanted map[services.Name]bool) {
	for _, b := range list {
		if wanted[b.Service] {
			x[b.Service] = append(x[b.Service], indexed{b, export})
		}
	}
}

// find takes an object that several exports hold from the service's own
// export, or else from the first.
func (x index) find(name services.Name, own int) []*backends {
	all := x[name]
	if len(all) == 1 {
		return []*backends{all[0].backends}
	}
	var found []*backends
	at := map[string]int{}
	for _, b := range all {
		if i, repeated := at[b.Slice]; !repeated {
			at[b.Slice], found = len(found), append(found, b.backends)
		} else if b.export == own {
			found[i] = b.backends
		}
	}
	return found
}

// document fills the gaps in joined, which has a place for each service.
func (c *content) document(joined []*services.Service, backendsOf func(services.Name) []*backends) *services.Document {
	d := &services.Document{Warnings: slices.Clip(c.Warnings)}
	faults, warnings := make([][]conditions.Condition, len(c.Services)), make([][]conditions.Condition, len(c.Services))
	inParallel(len(c.Services), func(i int) {
		if s := c.Services[i]; joined[i] == nil {
			joined[i], faults[i], warnings[i] = s.join(c.File, backendsOf(s.Name))
		}
	})
	for i, s := range joined {
		if len(faults[i]) == 0 {
			d.Services, d.Warnings = append(d.Services, s), append(d.Warnings, warnings[i]...)
			continue
		}
		faults[i][0].Message = forObject(faults[i][0].Message) + "; until then it is skipped"
		d.Warnings = append(d.Warnings, faults[i][0])
	}
	slices.SortFunc(d.Services, func(a, b *services.Service) int { return a.Name.Compare(b.Name) })
	d.Warnings = services.Skipped.Of(d.Warnings...)
	d.Warnings = append(d.Warnings, services.ResolveExport(d.Services)...)

	// A cluster that has moved to ServiceCIDRs leaves its old allocation behind.
	moved := slices.ContainsFunc(c.Ranges, func(r *ranges) bool { return r.Kind == kindServiceCIDR && len(r.CIDRs) > 0 })
	for _, r := range c.Ranges {
		if r.Kind == kindServiceCIDR || !moved {
			d.Cluster.ServiceCIDRs = append(d.Cluster.ServiceCIDRs, r.CIDRs...)
		}
		if r.Kind == kindServiceCIDR && r.Name != defaultServiceCIDR {
			d.Cluster.AddedCIDRs = append(d.Cluster.AddedCIDRs, r.CIDRs...)
		}
	}
	for _, n := range c.Nodes {
		d.Cluster.Nodes = append(d.Cluster.Nodes, services.Node{Name: n.Name, Address: n.Address, SecondAddress: n.Second, Zone: n.Zone})
	}
	all := []*services.Document{d}
	for _, f := range c.Files {
		all = append(all, f.document)
	}
	return services.Concat(all...)
}

func inParallel(n int, do func(i int)) {
	share := max(256, n/runtime.GOMAXPROCS(0)+1)
	var running sync.WaitGroup
	for first := 0; first < n; first += share {
		running.Go(func() {
			for i := first; i < min(n, first+share); i++ {
				do(i)
			}
		})
	}
	running.Wait()
}
