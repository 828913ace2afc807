package kube

import (
	"context"
	"hash/maphash"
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
