package store

import (
	"path/filepath"
)

const healthFile = "health.json"

// SaveHealth stores the health status.
func SaveHealth(dir string, data []byte) error { return Replace(dir, healthFile, data) }

// LoadHealth returns the stored health status, or nil when there is none.
func LoadHealth(dir string) ([]byte, error) {
	data, err := ReadFile(filepath.Join(dir, healthFile))
	if absent(err) {
		return nil, nil
	}
	return data, err
}
