package backend

import (
	"strings"

	"stillproxy/services"
)

// Listing is one chain or set as text, either the kernel's or a plan's.
type Listing struct {
	Table, Name string
	Lines       []Line
}

// Line is a declaration, a rule or an element.
type Line struct {
	Owner services.Name // zero for a line that belongs to no one service
	Text  string
}

// OwnerIn returns the service of a comment "namespace/name:label", or the zero name.
func OwnerIn(comment string) services.Name {
	name, _, _ := strings.Cut(comment, ":")
	if namespace, name, found := strings.Cut(name, "/"); found {
		return services.Name{Namespace: namespace, Name: name}
	}
	return services.Name{}
}
