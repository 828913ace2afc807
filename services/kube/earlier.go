package kube

import (
	"context"
	"hash/maphash"
	"maps"
	"slices"

	"stillproxy/services"
)

// decoded is an etcd value that gave an object with no warning.
type decoded struct {
	sum  uint64 // of its key and bytes
	part part
}

type earlierKey struct{}

// WithEarlier lets the readers of etcd values take an object from an earlier read
// of the same file, which may be nil, where its bytes have not changed. That
// saves time, and never changes a result.
func WithEarlier(ctx context.Context, earlier *Objects) context.Context {
	return context.WithValue(ctx, earlierKey{}, earlier)
}

func earlierParts(ctx context.Context) map[uint64]part {
	earlier, _ := ctx.Value(earlierKey{}).(*Objects)
	if earlier == nil {
		return nil
	}
	parts := make(map[uint64]part, len(earlier.decoded))
	for _, d := range earlier.decoded {
		parts[d.sum] = d.part
	}
	return parts
}

var valueSeed = maphash.MakeSeed()

func sumOf(key string, value []byte) uint64 {
	return maphash.Comparable(valueSeed, [2]uint64{maphash.String(valueSeed, key), maphash.Bytes(valueSeed, value)})
}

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
	// Service files would mix their definitions into the document.
	if document == nil || len(was.content.Files) > 0 {
		return kept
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
		at, found := slices.BinarySearchFunc(document.Services, s.Name, func(s *services.Service, name services.Name) int { return s.Name.Compare(name) })
		if found && !document.Services[at].MayYield() {
			kept[i] = document.Services[at]
		}
	}
	return kept
}
