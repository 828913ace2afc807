// Package files notices and reads the settings file and the sources. It keeps a
// reading of each up to date, and decides nothing.
package files

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/services"
	"stillproxy/services/export"
	"stillproxy/services/kube"
	"stillproxy/services/published"
	"stillproxy/services/tomlfile"
)

// Options says what to read. source.Options explains the fields.
type Options struct {
	ConfigPath     string
	Sources        []string
	Flags          config.Flags
	AsDest, AsFile string
	Progress       func(file string, done, total int64)
}

// Kind says how a file is read. The state directory stores these words.
type Kind string

// The kinds of content.
const (
	Settings Kind = "settings"
	Services Kind = "services" // TOML, published or not
	Export   Kind = "export"   // Kubernetes objects
)

// Content is what a file held at one time. It never changes, so a pointer stands for it.
type Content struct {
	Kind     Kind
	Format   string // as status shows it
	Identity string // equal for equal content; empty when that cannot be told
	Revision int64  // etcd's, if an export records one

	Data     []byte // the bytes of TOML
	Document *services.Document
	Settings *config.Settings
	Objects  *kube.Objects
	// Problems make it invalid. The document then holds what is sound by itself.
	Problems []conditions.Condition

	tables   tomlfile.Tables // of a service file's document
	checksum uint64          // of a large export's bytes, or zero
	prefix   string          // the etcd_prefix that an export was read with
}

// IsExport reports whether a program wrote the content, which may be nil.
func (c *Content) IsExport() bool { return c != nil && (c.Kind == Export || c.Revision > 0) }

// IsPublished reports whether the content, which may be nil, is a published file.
func (c *Content) IsPublished() bool { return c.IsExport() && c.Kind == Services }

// IsExportFormat says the same of a Format.
func IsExportFormat(format string) bool {
	return format != "" && format != "toml" && format != "settings"
}

// Lineage returns an export's. Other content, which may be nil, has one that matches no cluster.
func (c *Content) Lineage() kube.Lineage {
	switch {
	case !c.IsExport():
		return kube.Lineage{}
	case c.Objects != nil:
		return export.Lineage(c.Objects, c.Format, c.Revision)
	}
	return published.Lineage(c.Data, c.Revision)
}

// Sum returns the identity of a file's bytes.
func Sum(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

// ParseServices reads a service file.
func ParseServices(path string, data []byte) *Content {
	return reparse(path, data, Sum(data), tomlfile.Earlier{})
}

// reparse decodes only what differs from earlier.
func reparse(path string, data []byte, identity string, earlier tomlfile.Earlier) *Content {
	c := &Content{Kind: Services, Format: "toml", Identity: identity, Data: data}
	c.Document, c.tables, c.Problems = tomlfile.Reparse(path, data, earlier)
	if err := published.CheckEnd(data); err != nil {
		c.Problems = []conditions.Condition{{File: path, Message: err.Error()}}
	}
	c.Revision = c.Document.Cluster.SourceRevision
	if c.Revision > 0 {
		c.Format = "published TOML"
	}
	return c
}

// basis returns what reparse can start from. It has a list of its own, as
// merge exchanges services for equal ones.
func (c *Content) basis() tomlfile.Earlier {
	if c == nil || c.Kind != Services || len(c.Problems) > 0 {
		return tomlfile.Earlier{}
	}
	document := &services.Document{Services: slices.Clone(c.Document.Services), Cluster: c.Document.Cluster}
	return tomlfile.Earlier{Document: document, Tables: c.tables}
}

// ParseSettings reads a settings file. No data gives the defaults.
func ParseSettings(path string, data []byte, flags config.Flags) *Content {
	c := &Content{Kind: Settings, Format: "settings", Identity: Sum(data), Data: data}
	c.Settings, c.Document, c.Problems = config.Parse(path, data, flags)
	return c
}

// ReadState is how a look at a path ended.
type ReadState uint8

// The ends of a read. All but Read come with an error.
const (
	Read ReadState = iota
	Missing
	Busy // open for writing
	Unreadable
)

// Reading is the outcome of looking at a path. It never changes.
type Reading struct {
	State    ReadState
	Content  *Content
	Error    string // why there is no content, and what to do
	Modified time.Time
}

// Any returns the content, valid or not. The reading may be nil.
func (r *Reading) Any() *Content {
	if r == nil {
		return nil
	}
	return r.Content
}

// Valid returns the content if it has no problems. The reading may be nil.
func (r *Reading) Valid() *Content {
	if c := r.Any(); c != nil && len(c.Problems) == 0 {
		return c
	}
	return nil
}

// View is all that is known of the files.
type View struct {
	// Current is what the active settings name, Next what the settings file names now.
	Current, Next Layout
	// DirtySince is when the oldest change that is still being read was seen.
	DirtySince time.Time
}

// Layout is a list of files in order, the settings file first.
type Layout struct {
	Entries []Entry
	Skipped []string
	// Directories lists those that give no files, and stand where a file would be read.
	Directories []string
	// Conditions are about the list rather than a file.
	Conditions []conditions.Condition
}

// Entry is one path of a layout.
type Entry struct {
	Path    string
	Reading *Reading // nil while the first is awaited
	// Unreachable marks a named source that may be a directory, whose files are then unknown.
	Unreachable bool
	// Muted marks a settings file whose services do not count.
	Muted bool
}

// View returns the files as they were last read.
func (s *Scanner) View(active *config.Settings) View {
	if slices.Equal(s.next.roots, active.Sources) {
		s.current = s.next // the new settings have been accepted since the scan
	}
	v := View{Current: s.layout(s.current, active.EtcdPrefix), DirtySince: s.dirtySince()}
	v.Next = v.Current
	if s.next != s.current || s.prefix != active.EtcdPrefix {
		v.Next = s.layout(s.next, s.prefix)
	}
	return v
}

func (s *Scanner) layout(l *listing, prefix string) Layout {
	o := s.options
	entries := make([]Entry, 1, 1+len(l.files))
	entries[0] = Entry{Path: o.ConfigPath, Reading: s.Reading(o.ConfigPath), Muted: o.Sources != nil && !l.hasSettings}
	for _, file := range l.files {
		r := file.reading
		if c := r.Any(); c != nil && c.Kind == Export && c.prefix != prefix {
			r = nil // it was read for other settings
		}
		entries = append(entries, Entry{Path: file.path, Reading: r, Unreachable: file.unreachable != nil})
	}
	return Layout{Entries: entries, Skipped: l.skipped, Directories: l.directories, Conditions: append(o.standInProblems(l), l.conditions...)}
}
