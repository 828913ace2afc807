package store

import (
	"os"
	"path/filepath"
)

const namesFile = "names.json"

// SaveNames stores the addresses of the endpoints that are host names.
func SaveNames(dir string, data []byte) error { return replace(dir, namesFile, data) }

// LoadNames returns what SaveNames stored, or nil.
func LoadNames(dir string) []byte {
	data, _ := os.ReadFile(filepath.Join(dir, namesFile))
	return data
}
