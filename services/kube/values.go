package kube

import (
	"bytes"
	"context"
	"errors"
)

// How the API server marks a stored value that is not JSON.
var (
	protobufMark  = []byte("k8s\x00")
	encryptedMark = []byte("k8s:enc:")
)

// Wanted reports whether the etcd key may hold something that is read. No
// other key's value need be looked at.
func Wanted(key []byte) bool {
	_, ok := identify(key)
	return ok
}

// identify goes by the end of the key, as the prefix is the cluster's choice.
func identify(key []byte) (identity, bool) {
	var last [4][]byte // from the end
	rest := key
	for i := range last {
		slash := bytes.LastIndexByte(rest, '/')
		last[i], rest = rest[slash+1:], rest[:max(0, slash)]
	}
	const extension = ".toml"
	switch name := last[0]; {
	case string(last[3]) == "services" && string(last[2]) == "specs":
		return identity{kindService, string(last[1]), string(name)}, true
	case string(last[3]) == "services" && string(last[2]) == "endpoints":
		return identity{kindEndpoints, string(last[1]), string(name)}, true
	case string(last[2]) == "endpointslices":
		return identity{kindSlice, string(last[1]), string(name)}, true
	case len(name) >= len(extension) && bytes.EqualFold(name[len(name)-len(extension):], []byte(extension)):
		return identity{Kind: kindServiceFile, Name: string(key)}, true
	case string(last[1]) == "minions":
		return identity{Kind: kindNode, Name: string(name)}, true
	case string(last[1]) == "servicecidrs":
		return identity{Kind: kindServiceCIDR, Name: string(name)}, true
	case string(last[1]) == "ranges" && bytes.HasSuffix(name, []byte("serviceips")):
		return identity{Kind: kindAllocation, Name: string(name)}, true
	}
	return identity{}, false
}

// AddValue takes the current value of one etcd key. load is called at most
// once, on any goroutine, and not at all for a value that is not needed.
type AddValue func(key string, size int, load func() ([]byte, error)) error

// ReadValues reads the etcd values that scan adds, as protobuf, JSON or
// service files. It returns when no load is running. file is for messages.
func ReadValues(ctx context.Context, file string, scan func(AddValue) error) (*Objects, error) {
	c, earlier := newCollector(ctx, file), earlierParts(ctx)
	objects, err := c.finish(scan(func(key string, size int, load func() ([]byte, error)) error {
		id, ok := identify([]byte(key))
		if !ok {
			return nil
		}
		decode := func() (*entry, error) {
			value, err := load()
			if err != nil {
				return nil, err
			}
			sum := sumOf(key, value)
			if known := earlier[sum]; known != nil {
				return &entry{id: known.identity(), part: known, sum: sum}, nil
			}
			e, err := decodeValue(id, value, place{file: file})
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
	}))
	if err != nil {
		return nil, err
	}
	if all := &objects.content; len(all.Services)+len(all.Slices)+len(all.Endpoints)+len(all.Files)+len(all.Nodes)+len(all.Ranges)+len(all.Warnings) == 0 {
		all.Warnings = append(all.Warnings, place{file: file}.problem("it holds no Kubernetes service and no key ending in .toml: check the prefix, and that it comes from the right etcd"))
	}
	return objects, nil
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
