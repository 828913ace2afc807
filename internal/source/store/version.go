package store

import (
	"bytes"
	"compress/gzip"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"stillproxy/internal/config"
	"stillproxy/internal/source/files"
	"stillproxy/services/kube"
)

// Version is what a file held at one time, in a form that can be stored.
// It is stored as gob, so the names of its fields must not change.
type Version struct {
	Path             string
	Kind             files.Kind // empty for a file that was not there
	Format, Identity string
	Revision         int64
	Data             []byte // TOML, or an export's objects as JSON

	// These are set while it is used instead of the file.
	Change int    // the number, in the history, of the change that it undoes
	Over   string // holds the identities of the content that it undoes; any other ends it
	Export bool
}

// VersionOf takes content, which is nil for a file that is not there.
func VersionOf(path string, c *files.Content) Version {
	if c == nil {
		return Version{Path: path}
	}
	return Version{Path: path, Kind: c.Kind, Format: c.Format, Identity: c.Identity, Revision: c.Revision, Data: dataOf(c, c.Objects)}
}

// dataOf returns what is stored of content: its bytes or, for an export, the objects.
func dataOf(c *files.Content, objects *kube.Objects) []byte {
	if objects == nil {
		return c.Data
	}
	data, _ := objects.MarshalJSON() // Content would tell of an error
	return data
}

// Content reads the version again. It is nil for a file that was not there.
func (v Version) Content(flags config.Flags) (c *files.Content, err error) {
	switch v.Kind {
	case "":
		return nil, nil
	case files.Settings:
		c = files.ParseSettings(v.Path, v.Data, flags)
	case files.Services:
		c = files.ParseServices(v.Path, v.Data)
	case files.Export:
		c = &files.Content{Kind: v.Kind, Format: v.Format, Identity: v.Identity, Revision: v.Revision, Objects: new(kube.Objects)}
		if err := json.Unmarshal(v.Data, c.Objects); err != nil {
			return nil, err
		}
	default:
		return nil, fmt.Errorf("it holds content of the unknown kind %q", v.Kind)
	}
	// Should this release be stricter than the one that wrote it, the rest still serves.
	c.Problems = nil
	return c, nil
}

// WriteVersions stores a list under a name. An empty list leaves no file.
func WriteVersions(dir, name string, list []Version) error {
	if len(list) == 0 {
		return WriteFile(filepath.Join(dir, name), nil)
	}
	var data bytes.Buffer
	packer, _ := gzip.NewWriterLevel(&data, gzip.BestSpeed)
	if err := errors.Join(gob.NewEncoder(packer).Encode(list), packer.Close()); err != nil {
		return err
	}
	return WriteFile(filepath.Join(dir, name), data.Bytes())
}

// ReadVersions returns what WriteVersions stored.
func ReadVersions(dir, name string) (list []Version, err error) {
	path := filepath.Join(dir, name)
	data, err := ReadFile(path)
	if err != nil {
		return nil, err
	}
	unpacker, err := gzip.NewReader(bytes.NewReader(data))
	if err == nil {
		// Only a read to the end compares the checksum.
		data, err = io.ReadAll(unpacker)
	}
	if err == nil {
		err = gob.NewDecoder(bytes.NewReader(data)).Decode(&list)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is damaged (%w)", path, err)
	}
	return list, nil
}
