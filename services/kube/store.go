package kube

import (
	"context"
	"maps"
	"reflect"
	"slices"
)

// Store holds the values of a live etcd. It decodes each once, when it is put.
type Store struct {
	file    string
	entries map[string]*entry
	keys    []string // sorted; nil when it must be made again
}

// NewStore returns an empty store. file is for messages.
func NewStore(file string) *Store { return &Store{file: file, entries: map[string]*entry{}} }

// Put reports whether anything that is read has changed, which a node's heartbeat does not.
func (s *Store) Put(key string, value []byte) (changed bool) {
	id, _ := identify(key)
	if id.Kind == "" {
		return false
	}
	e, err := new(collector).run(func() (*entry, error) { return decodeValue(id, value, place{file: s.file}) })
	if err != nil {
		// It fails Objects, unless slices make the value needless.
		e = &entry{id: id, later: func() (*entry, error) { return nil, err }}
	}
	before := s.entries[key]
	switch {
	case e == nil:
		return s.Delete(key)
	case reflect.DeepEqual(e, before):
		return false
	case before == nil && s.keys != nil:
		at, _ := slices.BinarySearch(s.keys, key)
		s.keys = slices.Insert(s.keys, at, key)
	}
	s.entries[key] = e
	return true
}

// Delete reports whether the key held something that is read.
func (s *Store) Delete(key string) (changed bool) {
	if at, found := slices.BinarySearch(s.keys, key); found {
		s.keys = slices.Delete(s.keys, at, at+1)
	}
	changed = s.entries[key] != nil
	delete(s.entries, key)
	return changed
}

// Objects returns what the store holds now. Results share their unchanged objects, which Rejoin makes use of.
func (s *Store) Objects(ctx context.Context) (*Objects, error) {
	if s.keys == nil {
		s.keys = slices.Sorted(maps.Keys(s.entries))
	}
	c, entries := newCollector(ctx, s.file), make([]*entry, len(s.keys))
	for i, key := range s.keys {
		entries[i] = s.entries[key]
		if err := c.count(entries[i]); err != nil {
			return nil, err
		}
	}
	c.batches = append(c.batches, &entries)
	objects, err := c.finish(nil)
	if err != nil {
		return nil, err
	}
	objects.Whole = true
	if len(entries) == 0 {
		objects.content.Warnings = append(objects.content.Warnings, place{file: s.file}.problem(nothingFound))
	}
	return objects, nil
}
