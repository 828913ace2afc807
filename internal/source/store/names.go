package store

import (
	"path/filepath"
)

// NameFile is a file about the endpoints that are host names.
type NameFile string

const (
	// Names holds their addresses.
	Names NameFile = "names.json"
	// Lookups holds their full names, and the endpoints that services fall back on.
	Lookups NameFile = "lookups.json"
)

// Save replaces the file.
func (f NameFile) Save(dir string, data []byte) error { return Replace(dir, string(f), data) }

// Load returns what Save stored, or nil.
func (f NameFile) Load(dir string) []byte {
	data, _ := ReadFile(filepath.Join(dir, string(f)))
	return data
}
