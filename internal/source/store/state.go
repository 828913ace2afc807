// Package store keeps what is active in a directory, so that it outlives a restart.
// The state directory and the receipt in run_dir have one format: state.go has
// it, save.go writes it and recall.go reads it. [Writer] saves in the background.
//
// index.json is an [Index]. It names files of content/ by their SHA-256: the bytes of
// a settings or service file, or an export's objects as JSON. Content is synced before
// the index that names it, so a crash leaves the old state or the new.
//
// Each version of the format must open in every later release. The tests hold it
// to the samples in internal/source/testdata; docs/reloads.md lists the other files.
package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"
	"unicode/utf8"

	"stillproxy/internal/config"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
)

const (
	version      = 1
	indexFile    = "index.json"
	contentDir   = "content"
	rollbackFile = "rollback.gz"
)

// ErrNewer means that the directory is in a format of a later release. It is
// then neither read nor written.
var ErrNewer = errors.New("a newer release of stillproxy wrote it")

// Index says what was active.
type Index struct {
	Version int    `json:"version"`
	Files   []File `json:"files"`
	// BlockedOf is how many services were active when the guard began to block a change.
	BlockedOf int `json:"held_of,omitempty"`
	// ServiceCIDRs are the service ranges that were served.
	ServiceCIDRs []netip.Prefix `json:"service_cidr,omitempty"`
	Run          Run            `json:"run,omitzero"`
}

// Run is what a receipt has beside the files.
type Run struct {
	ConfigPath Path         `json:"config,omitempty"`
	Flags      config.Flags `json:"flags,omitempty"`
	// SourcesGiven means that a command's arguments replaced the configured sources.
	SourcesGiven bool `json:"sources_given,omitempty"`
	// Rest is the caller's.
	Rest json.RawMessage `json:"rest,omitempty"`
}

// File is the last good content of one source.
type File struct {
	Path Path       `json:"path"`
	Kind files.Kind `json:"kind"`
	// Identity tells whether the source still holds Content, without decoding that.
	Identity string `json:"identity,omitempty"`
	// Content and Kept are names in the content directory. Kept is a service file
	// with the earlier definitions that were still active.
	Content string `json:"content,omitempty"`
	Kept    string `json:"kept,omitempty"`
	merge.Standing
	// Unknown is only read. It marks a source whose content an earlier release had lost.
	Unknown bool `json:"unknown,omitempty"`
}

// Path is a file's name. JSON holds only UTF-8, so any other is stored in Go's quotes.
type Path string

// MarshalText implements encoding.TextMarshaler.
func (p Path) MarshalText() ([]byte, error) {
	if utf8.ValidString(string(p)) && !strings.HasPrefix(string(p), `"`) {
		return []byte(p), nil
	}
	return strconv.AppendQuote(nil, string(p)), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Path) UnmarshalText(text []byte) error {
	*p = Path(text)
	if name, err := strconv.Unquote(string(text)); err == nil && text[0] == '"' {
		*p = Path(name)
	}
	return nil
}

// ReadIndex returns what was last saved in a directory, and its bytes.
func ReadIndex(dir string) (index Index, data []byte, err error) {
	data, err = ReadFile(filepath.Join(dir, indexFile))
	if err != nil {
		return Index{}, nil, err
	}
	// A field of a later version with another type fails the decoding, but leaves the version set.
	err = json.Unmarshal(data, &index)
	switch {
	case index.Version > version:
		return Index{}, nil, fmt.Errorf("%w, in format %d", ErrNewer, index.Version)
	case err != nil || index.Version < 1:
		return Index{}, nil, fmt.Errorf("%s is not a whole index", indexFile)
	}
	return index, data, nil
}

// readContent returns stored content, and fails if it has changed since.
func readContent(dir, sum string) ([]byte, error) {
	data, err := ReadFile(filepath.Join(dir, contentDir, filepath.Base(sum)))
	if err == nil && files.Sum(data) != sum {
		return nil, fmt.Errorf("%s/%.12s... does not match its checksum", contentDir, sum)
	}
	return data, err
}
