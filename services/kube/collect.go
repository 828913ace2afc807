package kube

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

const (
	// maxObjects bounds those that count against no other limit, such as invalid ones.
	maxObjects = 1_000_000

	batchJobs  = 128
	batchBytes = 1 << 20
)

// entry is what came of one object.
type entry struct {
	id       identity
	part     part   // nil where the object is skipped or invalid
	sum      uint64 // not zero if a later read may use the part again
	invalid  bool
	warnings []conditions.Condition
	// later, when set, gives the real entry once the whole export has been seen.
	later job
}

// job decodes one object. An error rejects the whole export.
type job func() (*entry, error)

// collector runs jobs on all cores and keeps their entries in order.
type collector struct {
	ctx     context.Context
	file    string
	workers errgroup.Group
	failure atomic.Pointer[error]

	waiting      []job
	waitingBytes int
	batches      []*[]*entry
	listRevision int64

	mu        sync.Mutex
	lastWrite int64 // the highest resourceVersion

	objects, services, sliced, unsliced atomic.Int64
}

func newCollector(ctx context.Context, file string) *collector {
	c := &collector{ctx: ctx, file: file}
	c.workers.SetLimit(runtime.GOMAXPROCS(0))
	return c
}

// add queues a job that holds size bytes. It waits while all cores are busy.
func (c *collector) add(size int, j job) error {
	c.waiting = append(c.waiting, j)
	if c.waitingBytes += size; len(c.waiting) >= batchJobs || c.waitingBytes >= batchBytes {
		c.flush()
	}
	// A huge object is decoded alone, or memory would grow with the number of cores.
	if size > 2*batchBytes {
		_ = c.workers.Wait()
	}
	return c.err()
}

func (c *collector) err() error {
	if failure := c.failure.Load(); failure != nil {
		return *failure
	}
	return c.ctx.Err()
}

func (c *collector) flush() {
	jobs, entries := c.waiting, new([]*entry)
	c.waiting, c.waitingBytes, c.batches = nil, 0, append(c.batches, entries)
	c.workers.Go(func() error {
		for i := 0; i < len(jobs) && c.err() == nil; i++ {
			if e, err := c.run(jobs[i]); err != nil {
				c.failure.CompareAndSwap(nil, &err)
			} else if e != nil {
				*entries = append(*entries, e)
			}
		}
		return nil
	})
}

func (c *collector) run(j job) (e *entry, err error) {
	defer func() {
		// The panic's own text could quote the input.
		if recover() != nil {
			e, err = nil, errors.New("an object is too damaged to decode: export the file again")
		}
	}()
	if e, err = j(); e == nil || err != nil || e.later != nil {
		return e, err
	}
	return e, c.count(e)
}

func (c *collector) count(e *entry) error {
	take := func(counter *atomic.Int64, n, limit int, what string) error {
		if counter.Add(int64(n)) <= int64(limit) {
			return nil
		}
		return fmt.Errorf("the export is past the limit of %d %s: export only the namespaces that this host needs", limit, what)
	}
	if err := take(&c.objects, 1, maxObjects, "objects"); err != nil {
		return err
	}
	switch p := e.part.(type) {
	case *service:
		return take(&c.services, 1, services.MaxServices, "services")
	case *serviceFile:
		return take(&c.services, len(p.document.Services), services.MaxServices, "services")
	case *backends:
		// Endpoints objects repeat the slices, so each kind is counted by itself.
		if p.Slice == "" {
			return take(&c.unsliced, p.count(), services.MaxEndpoints, "endpoints")
		}
		return take(&c.sliced, p.count(), services.MaxEndpoints, "endpoints")
	}
	return nil
}

// wait returns the entries of all jobs so far.
func (c *collector) wait() ([]*entry, error) {
	c.flush()
	_ = c.workers.Wait()
	var entries []*entry
	for _, batch := range c.batches {
		entries = append(entries, *batch...)
	}
	c.batches = nil
	return entries, c.err()
}

// finish waits for the jobs, also where reading ended in readErr.
func (c *collector) finish(readErr error) (*Objects, error) {
	entries, err := c.wait()
	if readErr != nil {
		return nil, readErr
	}
	if err != nil {
		return nil, err
	}
	sliced := make(slicedServices, len(entries)/3)
	sliced.add(entries)
	for _, e := range entries {
		if e.later != nil && !sliced.replace(e.id) && c.add(0, e.later) != nil {
			break
		}
	}
	more, err := c.wait()
	if err != nil {
		return nil, err
	}
	sliced.add(more)
	return c.assemble(slices.DeleteFunc(append(entries, more...), func(e *entry) bool { return e.later != nil || sliced.replace(e.id) })), nil
}

// slicedServices are the services that have slices in this export.
type slicedServices map[services.Name]bool

func (s slicedServices) add(entries []*entry) {
	for _, e := range entries {
		if b, ok := e.part.(*backends); ok && b.Slice != "" {
			s[b.Service] = true
		}
	}
}

// replace reports whether id is an Endpoints object that slices make needless.
func (s slicedServices) replace(id identity) bool {
	return id.Kind == kindEndpoints && s[services.Name{Namespace: id.Namespace, Name: id.Name}]
}

// assemble lets the last of two objects with one name count, as kubectl apply does.
func (c *collector) assemble(entries []*entry) *Objects {
	objects := &Objects{Revision: c.lastWrite, decoded: map[uint64]part{}, content: content{File: c.file, ListRevision: c.listRevision}}
	all := &objects.content
	last := make(map[identity]*entry, len(entries))
	for _, e := range entries {
		if before := last[e.id]; before != nil && !sameMeaning(before.part, e.part) {
			all.Warnings = append(all.Warnings, place{file: c.file}.warning(e.id, "it stands twice in the file, and the last one counts: remove the other"))
		}
		last[e.id] = e
	}
	for _, e := range entries {
		if len(last) < len(entries) && last[e.id] != e {
			continue
		}
		all.Warnings = append(all.Warnings, e.warnings...)
		if e.invalid {
			all.Invalid = append(all.Invalid, e.id)
		} else if e.part != nil {
			e.part.addTo(all)
		}
		if e.sum != 0 {
			objects.decoded[e.sum] = e.part
		}
	}
	return objects
}

func sameMeaning(a, b part) bool {
	first, isService := a.(*service)
	if second, also := b.(*service); isService && also {
		moved := *first
		moved.Line = second.Line
		a = &moved
	}
	return reflect.DeepEqual(a, b)
}
