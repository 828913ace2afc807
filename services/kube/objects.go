// Package kube reads Kubernetes objects and joins them into services.
package kube

import "stillproxy/services"

// Objects is what one export holds.
type Objects struct{}

// KeepLastGood gives each invalid object its definition in previous, which may be nil.
func (o *Objects) KeepLastGood(previous *Objects) {}

// Join returns what each export defines.
func Join(exports []*Objects) []*services.Document {
	documents := make([]*services.Document, len(exports))
	for i := range documents {
		documents[i] = &services.Document{}
	}
	return documents
}
