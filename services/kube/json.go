package kube

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"stillproxy/services/internal/jsonstream"
	"stillproxy/services/internal/slip"
)

// maxUntyped bounds the items that wait for their list to name their kind.
const maxUntyped = 256 << 20

// ReadJSON reads Kubernetes objects and lists of them, one after another, in
// memory that follows the services rather than the input. file is for messages.
func ReadJSON(ctx context.Context, file string, r io.Reader) (*Objects, error) {
	j := &jsonReader{collector: newCollector(ctx, file), stream: jsonstream.New(file, r)}
	return j.finish(j.stream.Documents(func() error {
		if j.stream.AtList() {
			return j.stream.Elements(j.document)
		}
		return j.document()
	}))
}

type jsonReader struct {
	*collector
	stream    *jsonstream.Stream
	untyped   atomic.Int64
	documents int
}

// document reads an object or a list. kubectl writes a list's kind after its items.
func (j *jsonReader) document() error {
	at := place{j.file, j.stream.Line()}
	j.documents++
	fields := map[string]json.RawMessage{}
	var list header
	hasItems := false
	err := j.stream.Fields(func(key string) error {
		switch key = strings.ToLower(key); {
		case key == "items":
			hasItems = true
			var known typeName
			if json.Unmarshal(fields["kind"], &known.Kind) != nil || json.Unmarshal(fields["apiversion"], &known.APIVersion) != nil {
				known = typeName{}
			}
			return j.stream.Elements(func() error { return j.item(known, &list.typeName) })
		case slices.Contains(objectFields, key):
			var raw json.RawMessage
			err := j.stream.Decode(&raw)
			fields[key] = raw
			return err
		}
		return j.stream.Skip()
	})
	if err != nil {
		return err
	}
	raw, err := json.Marshal(fields)
	if err != nil {
		return err
	}
	_ = json.Unmarshal(raw, &list) // a field of the wrong type stays empty
	switch {
	case list.Kind == "" && j.documents == 1 && fields["apiversion"] == nil && fields["metadata"] == nil:
		return place{file: j.file}.problem(slip.NoObjects)
	case list.Kind == "" && hasItems:
		return j.stream.Problem(at.line, "the list has no kind, which kubectl writes after the items: export or copy the file again, or add kind: List")
	case list.Kind == "":
		return j.stream.Problem(at.line, "this has no kind, so it is no Kubernetes object: add one, such as kind: Service, remove it, or %s", slip.Export)
	case list.Kind == "Status":
		return j.stream.Problem(at.line, "this is an error from the API server, not an export: fix the request or its permissions, and export again")
	case list.Metadata.Continue != "":
		return j.stream.Problem(at.line, "the list is incomplete, as it is one page of several: export it again without a limit")
	case hasItems:
		j.listRevision = max(j.listRevision, j.noteRevision(&list.Metadata))
		return nil
	}
	return j.add(len(raw), func() (*entry, error) { return j.decode(raw, typeName{}, at) })
}

// noteRevision returns the etcd revision of an object or a list, or zero, and keeps the highest.
func (j *jsonReader) noteRevision(m *metadata) int64 {
	revision, _ := strconv.ParseInt(strings.Trim(string(m.ResourceVersion), `"`), 10, 64)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lastWrite = max(j.lastWrite, revision)
	return revision
}

// item queues one item of a list. known is the list's type if it stood before
// the items; final is filled in at the list's end.
func (j *jsonReader) item(known typeName, final *typeName) error {
	var raw json.RawMessage
	if err := j.stream.Decode(&raw); err != nil {
		return err
	}
	at := place{j.file, j.stream.Line() - bytes.Count(raw, []byte{'\n'})}
	return j.add(len(raw), func() (*entry, error) {
		e, err := j.decode(raw, known, at)
		if known.Kind != "" || !errors.Is(err, at.kindless()) {
			return e, err
		}
		const overhead = 256
		if j.untyped.Add(int64(len(raw)+overhead)) > maxUntyped {
			return nil, at.problem(fmt.Sprintf("the items without a kind are past the limit of %d MiB: export with kubectl, which names each item's kind", maxUntyped>>20))
		}
		return &entry{later: func() (*entry, error) { return j.decode(raw, *final, at) }}, nil
	})
}

func (j *jsonReader) decode(raw []byte, list typeName, at place) (*entry, error) {
	o, fault := decodeJSON(raw)
	j.noteRevision(&o.Metadata)
	if o.Kind == "" {
		// The API server leaves the kind out of the items of a typed list.
		o.typeName = typeName{list.APIVersion, strings.TrimSuffix(list.Kind, "List")}
	}
	k, known := o.known()
	switch {
	case o.Kind == "":
		return nil, at.kindless()
	case o.Kind == "List":
		return nil, at.problem("a list stands within a list: make it a document of its own")
	case !known:
		if k, near := o.intended(); near {
			return at.invalid(o.Metadata.identity(k), o.slipFor(k)), nil
		}
		return nil, nil
	case fault != nil:
		return at.invalid(o.Metadata.identity(k), fault), nil
	}
	return o.reduce(k, at), nil
}

// decodeJSON returns at least the header, also with an error.
func decodeJSON(raw []byte) (*object, error) {
	o := new(object)
	if bytes.Count(raw, []byte{','}) > maxCommas {
		_ = json.Unmarshal(raw, &o.header)
		return o, errOversized
	}
	err := json.Unmarshal(raw, o)
	if _, known := o.known(); err != nil && (known || o.Kind == "") {
		*o = object{}
		err = json.Unmarshal(retyped(raw), o)
	}
	if err == nil {
		return o, nil
	}
	_ = json.Unmarshal(raw, &o.header)
	var mistyped *json.UnmarshalTypeError
	if !errors.As(err, &mistyped) {
		return o, errDamaged
	}
	// The decoder's path also names the embedded structs.
	path := slices.DeleteFunc(strings.Split(mistyped.Field, "."), func(name string) bool {
		return slices.Contains([]string{"header", "typeName", "ServiceSpec", "Endpoint"}, name)
	})
	return o, fmt.Errorf("%s has a value of the wrong type: write %s", strings.Join(path, "."), describe(mistyped.Type))
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "text, in quotes"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a list"
	case reflect.Struct, reflect.Map:
		return "keys with values"
	}
	return "a whole number, without quotes"
}
