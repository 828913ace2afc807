package kube

import (
	"maps"
	"slices"

	"stillproxy/services"
)

// changedServices names those that have gained or lost an endpoints object.
func changedServices(exports []*Objects, earlier map[*Objects]*services.Document) map[services.Name]bool {
	changed, balance := map[services.Name]bool{}, map[*backends]int{}
	count := func(o *Objects, n int) {
		for _, b := range slices.Concat(o.content.Slices, o.content.Endpoints) {
			balance[b] += n
		}
	}
	left := maps.Clone(earlier)
	for _, o := range exports {
		if delete(left, o); earlier[o] == nil && len(earlier) > 0 {
			count(o, 1)
		}
	}
	for o := range left {
		count(o, -1)
	}
	for b, n := range balance {
		if n != 0 {
			changed[b.Service] = true
		}
	}
	return changed
}

// unchanged has, for each service, what the last join of its file gave if that still holds, or nil.
func (o *Objects) unchanged(was *Objects, document *services.Document, changed map[services.Name]bool) []*services.Service {
	kept := make([]*services.Service, len(o.content.Services))
	if document == nil {
		return kept
	}
	// The definitions of service files follow the joined ones.
	joined := document.Services
	for _, f := range was.content.Files {
		joined = joined[:len(joined)-len(f.document.Services)]
	}
	had, warned := make(map[*service]bool, len(kept)), map[string]bool{}
	for _, s := range was.content.Services {
		had[s] = true
	}
	for _, w := range document.Warnings {
		warned[w.Service] = true
	}
	for i, s := range o.content.Services {
		if !had[s] || changed[s.Name] || len(warned) > 0 && warned[s.Name.String()] {
			continue
		}
		at, found := slices.BinarySearchFunc(joined, s.Name, func(s *services.Service, name services.Name) int { return s.Name.Compare(name) })
		if found && !joined[at].MayYield() {
			kept[i] = joined[at]
		}
	}
	return kept
}
