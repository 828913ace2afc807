// Package store keeps the last good definitions and the health status in a
// directory, so that they outlive a restart. Every write is atomic and synced.
//
// The format is described in docs/reloads.md. Each version of it must open in
// every later release.
package store

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"

	"stillproxy/internal/source/files"
	"stillproxy/services"
	"stillproxy/services/kube"
)

const (
	version    = 1
	indexFile  = "index.json"
	contentDir = "content"
)

// ErrNewer means that the directory is in a format of a later release. It is
// then neither read nor written.
var ErrNewer = errors.New("a newer release of stillproxy wrote it")

// Index says what was active.
type Index struct {
	Files []File `json:"files"`
	// BlockedOf is how many services were active when the guard began to block a change.
	BlockedOf int `json:"held_of,omitempty"`
	// ServiceCIDRs are the service ranges that were served.
	ServiceCIDRs []netip.Prefix `json:"service_cidr,omitempty"`
}

// File is the last good content of one source.
type File struct {
	Path string     `json:"path"`
	Kind files.Kind `json:"kind"`
	// Format is the source's format as it is shown to users.
	Format string `json:"format,omitempty"`
	// Identity tells whether the source still holds Content, without decoding that.
	Identity string `json:"identity,omitempty"`
	Content  Sum    `json:"content,omitempty"`
	// LeftOut names the services of Content that were not active.
	LeftOut []services.Name `json:"left_out,omitempty"`
	// Kept is a service file with the earlier definitions that were still active.
	Kept Sum `json:"kept,omitempty"`
	// BlockedAs is the identity of a change whose removals are blocked, or "deleted".
	BlockedAs string `json:"held,omitempty"`
	// Revision is the etcd revision that an export had reached in the kernel.
	Revision int64 `json:"revision,omitempty"`
	// Unknown means that the source is invalid or an empty export, and its last good content was lost.
	Unknown bool `json:"unknown,omitempty"`
}

// Sum names stored content by its SHA-256.
type Sum string

// SumOf returns the name under which data is stored.
func SumOf(data []byte) Sum { return Sum(files.Sum(data)) }

func (s Sum) valid() bool {
	raw, err := hex.DecodeString(string(s))
	return err == nil && len(raw) == sha256.Size
}

type versioned struct {
	Version int `json:"version"`
	Index
}

// Dir is a state directory, which need not exist yet. Index and Content may be
// called at any time; Save by one goroutine at a time.
type Dir struct {
	path    string
	checked map[Sum]bool          // content that is known to be whole
	loaded  map[Sum][]byte        // by Snapshot
	sums    map[*kube.Objects]Sum // of the last save
	written []byte                // the index, once this process has written it
}

// At returns the state directory at path.
func At(path string) *Dir { return &Dir{path: path} }

// Index returns what was last saved, which is empty if nothing was.
func (d *Dir) Index() (Index, error) {
	data, err := os.ReadFile(filepath.Join(d.path, indexFile))
	if absent(err) {
		return Index{}, nil
	} else if err != nil {
		return Index{}, err
	}
	return decodeIndex(data)
}

// Snapshot is Index for a reader beside a running daemon, which removes old
// content. It loads all that the index names, for Content to return later.
func (d *Dir) Snapshot() (Index, error) {
	d.loaded = map[Sum][]byte{}
	index, err := d.Index()
	for tries := 0; err == nil && !d.load(index) && tries < 100; tries++ {
		before := index
		if index, err = d.Index(); reflect.DeepEqual(index, before) {
			break // the content is really lost
		}
	}
	return index, err
}

func (d *Dir) load(index Index) (whole bool) {
	whole = true
	for _, f := range index.Files {
		for _, sum := range []Sum{f.Content, f.Kept} {
			if data, err := d.Content(sum); err == nil {
				d.loaded[sum] = data
			} else if sum != "" {
				whole = false
			}
		}
	}
	return whole
}

func decodeIndex(data []byte) (Index, error) {
	// A field of a later version with another type fails the decoding, but
	// leaves the version set.
	var stored versioned
	err := json.Unmarshal(data, &stored)
	switch {
	case stored.Version > version:
		return Index{}, fmt.Errorf("%w, in format %d", ErrNewer, stored.Version)
	case err != nil || stored.Version < 1:
		return Index{}, fmt.Errorf("%s is not a whole index", indexFile)
	}
	return stored.Index, nil
}

// Content returns stored content, and fails if it has changed since.
func (d *Dir) Content(sum Sum) ([]byte, error) {
	if data, ok := d.loaded[sum]; ok {
		return data, nil
	}
	if !sum.valid() {
		return nil, fmt.Errorf("%s names content that cannot exist", indexFile)
	}
	data, err := os.ReadFile(filepath.Join(d.path, contentDir, string(sum)))
	if err == nil && SumOf(data) != sum {
		return nil, fmt.Errorf("%s/%.12s... does not match its checksum", contentDir, sum)
	}
	return data, err
}

// Save replaces what is stored by the index that build returns, and writes only
// what differs. Until it succeeds, the earlier state stays whole. It also
// reports whether it found content damaged, and wrote that again.
func (d *Dir) Save(build func(*Batch) (Index, error)) (repaired bool, err error) {
	onDisk, _ := os.ReadFile(filepath.Join(d.path, indexFile))
	if !bytes.Equal(onDisk, d.written) {
		if _, err := decodeIndex(onDisk); errors.Is(err, ErrNewer) {
			return false, err
		}
	}
	batch, err := d.begin()
	if err != nil {
		return false, err
	}
	index, err := build(batch)
	if err == nil {
		err = d.commit(batch, index, onDisk)
	}
	if err != nil {
		batch.discard()
		return false, err
	}
	batch.prune()
	return batch.repaired, nil
}

func (d *Dir) commit(batch *Batch, index Index, onDisk []byte) error {
	data, err := json.MarshalIndent(versioned{version, index}, "", "\t")
	if err != nil {
		return err
	}
	data = append(data, '\n')
	if err := batch.sync(); err != nil {
		return err
	}
	// The first save always writes, so that a read-only directory shows at start.
	if bytes.Equal(data, onDisk) && d.written != nil {
		return nil
	}
	if err := replace(d.path, indexFile, data); err != nil {
		return err
	}
	d.written = data
	return nil
}
