package etcd

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"io"
	"path"
	"strings"

	"stillproxy/services/internal/jsonstream"
	"stillproxy/services/kube"
)

// ReadDump reads what etcdctl get -w json prints, or etcd's v2 API answers; or
// several of them, one after another.
func ReadDump(ctx context.Context, text io.Reader, r kube.Request) (*kube.Objects, error) {
	d := dump{Stream: jsonstream.New(r.File, text)}
	objects, err := kube.ReadValues(ctx, r, func(add kube.AddValue) error {
		d.add = add
		return d.Documents(d.answer)
	})
	if err == nil {
		objects.Revision = d.revision
	}
	return objects, err
}

type dump struct {
	*jsonstream.Stream
	add kube.AddValue
	// revision is that of the oldest v3 answer, which all have reached, or the last write in v2.
	revision int64
}

func (d *dump) answer() error {
	var (
		line         = d.Line()
		shaped, more bool
		count        json.Number // etcd's gateway puts numbers in quotes
		header       struct{ Revision json.Number }
		keys         int64
		action       = "get"
		tree         treeShape
	)
	err := d.Fields(func(field string) error {
		switch field {
		case "header":
			shaped = true
			return d.Decode(&header)
		case "kvs":
			shaped = true
			return d.Elements(func() error { keys++; return d.keyValue() })
		case "more":
			return d.Decode(&more)
		case "count":
			return d.Decode(&count)
		case "action":
			return d.Decode(&action)
		case "node":
			shaped = true
			return d.node(&tree, 0)
		case "responses":
			action = "txn"
		}
		return d.Skip()
	})
	if revision, _ := header.Revision.Int64(); revision > 0 {
		d.revision = min(cmp.Or(d.revision, revision), revision)
	}
	expected, _ := count.Int64()
	switch {
	case err != nil:
		return err
	case !shaped:
		return d.Problem(line, "this is an error from etcd, or something else that is no key dump: check the address and the prefix, and export again")
	case action != "get":
		return d.Problem(line, "this is etcd's answer to something other than a get: export with etcdctl get PREFIX --prefix -w json")
	case more || keys < expected:
		return d.Problem(line, "the dump is incomplete, as etcd had more keys: export again without --limit or --count-only")
	case tree.directories && !tree.deep && !tree.wanted:
		return d.Problem(line, "the dump is incomplete, as it lists directories without their keys: export again with ?recursive=true")
	}
	return nil
}

func (d *dump) keyValue() error {
	var kv struct {
		Key   []byte  `json:"key"`
		Value *string `json:"value"` // left in base64 unless it is needed
	}
	if err := d.Decode(&kv); err != nil || !kube.Wanted(string(kv.Key)) {
		return err
	}
	line := d.Line()
	if kv.Value == nil {
		// etcd leaves out an empty value. The API server never writes one.
		if !strings.EqualFold(path.Ext(string(kv.Key)), ".toml") {
			return d.Problem(line, "the dump has keys without their values: export again without --keys-only")
		}
		kv.Value = new(string)
	}
	return d.add(string(kv.Key), len(*kv.Value), func() ([]byte, error) {
		value, err := base64.StdEncoding.DecodeString(*kv.Value)
		if err != nil {
			return nil, d.Problem(line, "a value is damaged, as it is not base64: export again")
		}
		return value, nil
	})
}

// treeShape is what tells a v2 dump that was made without recursion.
type treeShape struct {
	directories bool // there is one below the top
	deep        bool // there is a node below those
	wanted      bool
}

func (d *dump) node(tree *treeShape, depth int) error {
	var key, value string
	var directory bool
	var modified int64
	err := d.Fields(func(field string) error {
		switch field {
		case "key":
			return d.Decode(&key)
		case "value":
			return d.Decode(&value)
		case "modifiedIndex":
			return d.Decode(&modified)
		case "dir":
			return d.Decode(&directory)
		case "nodes":
			return d.Elements(func() error { return d.node(tree, depth+1) })
		}
		return d.Skip()
	})
	d.revision = max(d.revision, modified)
	tree.directories = tree.directories || directory && depth > 0
	tree.deep = tree.deep || depth > 1
	if err != nil || directory || !kube.Wanted(key) {
		return err
	}
	tree.wanted = true
	return d.add(key, len(value), func() ([]byte, error) { return []byte(value), nil })
}
