// Package tomlvalue reads a TOML file into values that know their lines, turns
// them into precise types, and collects every error on the way.
//
// [Parse] builds a tree (tree.go), or words its first syntax error (syntax.go).
// [Value.Read] then puts a table's values where its [Fields] say.
package tomlvalue

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2/unstable"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stillproxy/internal/conditions"
)

// The limits of a file.
const (
	MaxSize    = 32 << 20 // bytes
	MaxNesting = 100      // levels of lists, tables and dotted keys

	// maxSigns bounds memory, as the library holds a whole statement before we see any of it.
	maxSigns     = 8_000_000
	maxKeyLength = 1024
	maxProblems  = 100_000
)

var (
	// Invalid is an error in a file, which then keeps its last good content.
	Invalid = conditions.Define("invalid", conditions.Stale)
	// Suspicious is valid, but unlikely to do what was meant.
	Suspicious = conditions.Define("suspicious", conditions.Note)
)

// File is a parsed file and the problems found in it so far.
type File struct {
	Name string
	// Hints says, for keys that belong somewhere else, where that is.
	Hints map[string]string
	// Fault is where the file is not TOML or is past a limit, or nil. It is then the only problem.
	Fault    *Fault
	Warnings []conditions.Condition

	root     *node
	problems []conditions.Condition
	failures int
	unlisted int // problems past maxProblems
}

// Fault is the place at which reading stopped.
type Fault struct {
	Line    int
	Table   []string // the first two parts of the header above it
	Service string   // for the caller to fill in
	Message string
}

// Parse reads a file. With a fault, its root has only the sound settings at its top.
func Parse(name string, data []byte) *File {
	f := &File{Name: name, root: &node{kind: unstable.Table}}
	if len(data) > MaxSize {
		f.Fault = &Fault{Message: fmt.Sprintf("the file is larger than the limit of %d MiB for TOML: split it into several files", MaxSize>>20)}
		return f
	}
	if !utf8.Valid(data) || bytes.HasPrefix(data, []byte("\ufeff")) {
		// The decoders never fail: they replace what they cannot read.
		data, _, _ = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	}
	signs := 0
	for _, sign := range []byte(",.=[") {
		signs += bytes.Count(data, []byte{sign})
	}
	if signs > maxSigns {
		f.Fault = &Fault{Message: fmt.Sprintf("the file is past the limit of %d commas, dots, brackets and equals signs: split it into several files", maxSigns)}
	} else if root, fault := build(data); fault == nil {
		f.root = root
	} else {
		f.Fault, f.root.children = fault, soundSettings(data)
	}
	return f
}

var (
	headerLine  = regexp.MustCompile(`(?m)^[ \t]*\[+[ \t]*[A-Za-z]`)
	settingLine = regexp.MustCompile(`(?m)^[ \t]*["']?\w+["']?[ \t]*=.*\n?`)
)

// soundSettings reads the lines above the first header one by one. So a syntax
// error does not hide state_dir, where the last good settings are kept.
func soundSettings(data []byte) (sound []*node) {
	const top = 64 << 10
	data = data[:min(len(data), top)]
	if header := headerLine.FindIndex(data); header != nil {
		data = data[:header[0]]
	}
	for _, line := range settingLine.FindAll(data, -1) {
		if root, fault := build(line); fault == nil {
			sound = append(sound, root.children...)
		}
	}
	return sound
}

// FromFlags returns the command line's texts as a file's keys. In them, commas part a list's items.
func FromFlags(flags map[string]string) *File {
	f := Parse("command line", nil)
	for _, key := range slices.Sorted(maps.Keys(flags)) {
		f.root.children = append(f.root.children, &node{key: key, text: flags[key], kind: commaList})
	}
	return f
}

// Root returns the top-level table.
func (f *File) Root() Value { return Value{file: f, node: f.root} }

// Report records a problem.
func (f *File) Report(p conditions.Condition) {
	f.failures++
	if len(f.problems) == maxProblems {
		f.unlisted++
		return
	}
	f.problems = append(f.problems, p)
}

// Count grows with each value that is wrong.
func (f *File) Count() int { return f.failures }

// Problems returns the fault, or else what has been reported, sorted by line.
func (f *File) Problems() []conditions.Condition {
	if fault := f.Fault; fault != nil {
		return []conditions.Condition{{Code: Invalid, File: f.Name, Line: fault.Line, Service: fault.Service, Message: fault.Message}}
	}
	slices.SortStableFunc(f.problems, func(a, b conditions.Condition) int { return cmp.Compare(a.Line, b.Line) })
	if f.unlisted > 0 {
		return append(f.problems, Invalid.In(f.Name, "and %d more problems: fix those above first", f.unlisted))
	}
	return f.problems
}
