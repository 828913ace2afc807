package kube

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"strings"
)

// How the API server marks a stored value that is not JSON.
var (
	protobufMark  = []byte("k8s\x00")
	encryptedMark = []byte("k8s:enc:")
)

// Request says how to read an export.
type Request struct {
	File string // for messages
	// Prefix picks one of the clusters in an etcd, by its API server's --etcd-prefix. Without it,
	// a file that holds several is refused. Service files belong to no cluster, and are always read.
	Prefix string
	// Earlier, which may be nil, is the last read of the same file. An etcd value whose
	// bytes have not changed is taken from there. That saves time, and never changes a result.
	Earlier *Objects
	// Progress is called on the caller's goroutine.
	Progress func(done, total int64)
}

// AddValue takes the current value of one etcd key. load is called at most
// once, on any goroutine, and not at all for a value that is not needed.
type AddValue func(key string, size int, load func() ([]byte, error)) error

const nothingFound = "it holds no Kubernetes service and no key ending in .toml: check the prefix, and that it comes from the right etcd"

var valueSeed = maphash.MakeSeed()

// ReadValues reads the etcd values that scan adds, as protobuf, JSON or
// service files. It returns when no load is running.
func ReadValues(ctx context.Context, r Request, scan func(AddValue) error) (*Objects, error) {
	c, found, earlier := newCollector(ctx, r.File), prefixes{}, cmp.Or(r.Earlier, &Objects{}).decoded
	at := place{file: r.File}
	err := scan(func(key string, size int, load func() ([]byte, error)) error {
		id, prefix := identify(key)
		// Keys of the other kinds also fit a Secret in a namespace such as "minions".
		if id.Namespace != "" {
			found[prefix] = found[prefix] || id.Kind == kindService
		}
		if id.Kind == "" || id.Kind != kindServiceFile && r.Prefix != "" && prefix != strings.Trim(r.Prefix, "/") {
			return nil
		}
		decode := func() (*entry, error) {
			value, err := load()
			if err != nil {
				return nil, err
			}
			sum := maphash.Comparable(valueSeed, [2]uint64{maphash.String(valueSeed, key), maphash.Bytes(valueSeed, value)})
			if known := earlier[sum]; known != nil {
				return &entry{id: known.identity(), part: known, sum: sum}, nil
			}
			e, err := decodeValue(id, value, at)
			if e != nil && e.part != nil && len(e.warnings) == 0 {
				e.sum = sum
			}
			return e, err
		}
		if id.Kind == kindEndpoints {
			// Most are needless, which shows once the slices are known.
			return c.add(0, func() (*entry, error) { return &entry{id: id, later: decode}, nil })
		}
		return c.add(size, decode)
	})
	objects, err := c.finish(cmp.Or(err, found.check(r.Prefix)))
	if err == nil && len(objects.decoded)+len(objects.content.Warnings) == 0 {
		objects.content.Warnings = append(objects.content.Warnings, at.problem(nothingFound))
	}
	return objects, err
}

func decodeValue(id identity, value []byte, at place) (*entry, error) {
	isJSON := bytes.HasPrefix(bytes.TrimSpace(value), []byte("{"))
	isProtobuf, isEncrypted := bytes.HasPrefix(value, protobufMark), bytes.HasPrefix(value, encryptedMark)
	// Keys of the other kinds also fit a Secret in a namespace such as "minions".
	essential := id.Namespace != ""

	var o *object
	var err error
	switch {
	case id.Kind == kindServiceFile && (isJSON || isProtobuf || isEncrypted):
		// A Secret or ConfigMap whose name ends in .toml.
		return nil, nil
	case id.Kind == kindServiceFile:
		return readServiceFile(id, value, at), nil
	case isEncrypted && essential:
		return nil, at.problem("services or their endpoints are encrypted at rest, and only the API server has the key: export them with kubectl get services,endpointslices,nodes -A -o json")
	case isProtobuf && len(value) > maxProtobuf:
		o, err = &object{header: header{typeName: typeName{Kind: string(id.Kind)}}}, errOversized
	case isProtobuf:
		d := protobufDecoders.Get().(*protobufDecoder)
		defer protobufDecoders.Put(d)
		o, err = d.decode(value[len(protobufMark):], id.Kind)
	case isJSON:
		o, err = decodeJSON(value)
	default:
		o, err = new(object), errDamaged
	}

	k, known := o.known()
	switch {
	case o.Kind == "" && !essential, o.Kind != "" && (!known || k != id.Kind):
		return nil, nil
	case o.Kind == "":
		return at.invalid(id, errDamaged), nil
	case err != nil:
		return at.invalid(id, err), nil
	}
	if essential {
		// The API server looks an object up by its key.
		o.Metadata.Namespace, o.Metadata.Name = id.Namespace, id.Name
	}
	return o.reduce(k, at), nil
}

// errDamaged is used instead of the decoders' errors, which may quote the value.
var errDamaged = errors.New("its value is damaged, or neither protobuf nor JSON: export it again, or with kubectl")
