package backend

import (
	"iter"
	"maps"

	"stillproxy/services"
)

// Key names a chain, a set or an element of a set.
type Key struct {
	Kind          Kind
	Name, Element string
}

// Kind tells a driver's sorts of object apart. Each driver numbers its own.
type Kind uint8

// Object is spelt as the kernel gives it back, so to compare two is to compare
// Text and Comment.
type Object struct {
	Text, Comment string
	// Owner and Detail are for the driver's own use.
	Owner  services.Name
	Detail any
}

// Objects is all of one family's objects, or some of them.
type Objects map[Key]Object

// Has reports whether there is an object with the key.
func (o Objects) Has(k Key) bool {
	_, found := o[k]
	return found
}

// Update holds some objects as the kernel has them, and as it should have them.
// Each of After is written, and each that only Before has is deleted.
type Update struct{ Before, After Objects }

func emptyUpdate() Update { return Update{Objects{}, Objects{}} }

// Trim removes the objects that do not change.
func (u Update) Trim() {
	for k, before := range u.Before {
		if after, stays := u.After[k]; stays && before.Text == after.Text && before.Comment == after.Comment {
			u.drop(k)
		}
	}
}

func (u Update) drop(k Key) {
	delete(u.Before, k)
	delete(u.After, k)
}

func (u Update) has(k Key) bool { return u.Before.Has(k) || u.After.Has(k) }

// Keys yields each key of either side once.
func (u Update) Keys() iter.Seq[Key] {
	return func(yield func(Key) bool) {
		for k := range u.Before {
			if !u.After.Has(k) && !yield(k) {
				return
			}
		}
		maps.Keys(u.After)(yield)
	}
}

// then adds a later update to one that has failed, perhaps half-way. So an object
// that changes back is still written, and one that came and went is still deleted.
func (u Update) then(next Update) {
	for k, before := range next.Before {
		if !u.Before.Has(k) {
			u.Before[k] = before
		}
		delete(u.After, k)
	}
	maps.Copy(u.After, next.After)
}
