package announce

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"stillproxy/internal/source/store"
)

const maxKeyFile = 4096

// readKeys returns the key to send with, then any other that is accepted.
func readKeys(path string) (keys [][]byte, err error) {
	var data []byte
	info, err := os.Stat(path)
	if err == nil && (!info.Mode().IsRegular() || info.Size() > maxKeyFile) {
		err = fmt.Errorf("%s is not a file of at most %d bytes", path, maxKeyFile)
	} else if err == nil {
		data, err = os.ReadFile(path)
	}
	for line := range strings.Lines(strings.TrimPrefix(string(data), "\ufeff")) {
		if secret := strings.TrimSpace(line); secret != "" {
			key := sha256.Sum256([]byte(secret))
			keys = append(keys, key[:])
		}
	}
	if err == nil && (len(keys) == 0 || len(keys) > 2) {
		err = fmt.Errorf("%s has %d lines of text", path, len(keys))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot use key_file: %w; "+
			"give every node the same file, with one line of secret text, or two during a rotation", err)
	}
	return keys, nil
}

// memory is what the next run of the daemon needs. It is kept in run_dir, so a reboot forgets it.
type memory struct {
	Floating []netip.Addr `json:"floating"`
	// After a clean stop: when it was, and this node's claim followed by its peers'.
	Stopped time.Time `json:"stopped,omitzero"`
	Claims  []claim   `json:"claims,omitempty"`
}

// File is the name of the memory in run_dir.
const File = "announce.json"

// recall takes a missing or damaged file for a first start.
func recall(runDir string) (m memory) {
	data, _ := store.ReadFile(filepath.Join(runDir, File))
	if json.Unmarshal(data, &m) != nil {
		return memory{}
	}
	return m
}

// remember replaces the memory. With no floating address, there is no file.
func (n *node) remember(m memory) {
	n.saved = m
	var data []byte
	if len(m.Floating) > 0 {
		data, _ = json.Marshal(m) // These types always encode.
	}
	n.Save(data)
}
