package services

import "hash/maphash"

// entry is a node of a treap: sorted by name, and a heap by a hash of the name.
// A change copies one path, so two catalogs share all that they have in common,
// and comparing them skips it. The ordered maps of libraries offer no such comparison.
type entry struct {
	service     *Service
	digest      digest
	rank        uint64
	left, right *entry
}

var rankSeed = maphash.MakeSeed()

func newEntry(s *Service, known *entry) *entry {
	if known != nil && known.service == s {
		return known.between(nil, nil)
	}
	return &entry{service: s, digest: s.digest(), rank: maphash.Comparable(rankSeed, s.Name)}
}

func (e *entry) between(left, right *entry) *entry {
	return &entry{e.service, e.digest, e.rank, left, right}
}

// treeOf links new entries that are sorted by name.
func treeOf(sorted []*entry) *entry {
	if len(sorted) == 0 {
		return nil
	}
	top := 0
	for i, e := range sorted {
		if e.rank > sorted[top].rank {
			top = i
		}
	}
	sorted[top].left, sorted[top].right = treeOf(sorted[:top]), treeOf(sorted[top+1:])
	return sorted[top]
}

func (e *entry) find(name Name) *entry {
	for e != nil && e.service.Name != name {
		if name.Compare(e.service.Name) < 0 {
			e = e.left
		} else {
			e = e.right
		}
	}
	return e
}

func (e *entry) each(visit func(*entry)) {
	for ; e != nil; e = e.right {
		e.left.each(visit)
		visit(e)
	}
}

// split returns what sorts before the name, its entry if any, and what sorts after.
func (e *entry) split(name Name) (before, at, after *entry) {
	switch {
	case e == nil:
		return nil, nil, nil
	case e.service.Name == name:
		return e.left, e, e.right
	case name.Compare(e.service.Name) < 0:
		before, at, after = e.left.split(name)
		return before, at, e.between(after, e.right)
	}
	before, at, after = e.right.split(name)
	return e.between(e.left, before), at, after
}

func (e *entry) with(added *entry) *entry {
	switch name := added.service.Name; {
	case e == nil || added.rank >= e.rank:
		added.left, _, added.right = e.split(name)
		return added
	case name.Compare(e.service.Name) < 0:
		return e.between(e.left.with(added), e.right)
	}
	return e.between(e.left, e.right.with(added))
}

func (e *entry) without(name Name) *entry {
	before, _, after := e.split(name)
	return join(before, after)
}

func join(left, right *entry) *entry {
	switch {
	case left == nil:
		return right
	case right == nil:
		return left
	case left.rank > right.rank:
		return left.between(left.left, join(left.right, right))
	}
	return right.between(join(left, right.left), right.right)
}

// compareTrees visits, in order, the names that the trees may not share. An
// entry is nil where its tree lacks the name.
func compareTrees(a, b *entry, visit func(inA, inB *entry)) {
	switch {
	case a == b:
	case b == nil || a != nil && a.rank >= b.rank:
		before, at, after := b.split(a.service.Name)
		compareTrees(a.left, before, visit)
		visit(a, at)
		compareTrees(a.right, after, visit)
	default:
		before, at, after := a.split(b.service.Name)
		compareTrees(before, b.left, visit)
		visit(at, b)
		compareTrees(after, b.right, visit)
	}
}
