// Package tomlvalue reads a TOML file into values that know their lines, turns
// them into precise types, and collects every error on the way.
package tomlvalue

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/BurntSushi/toml"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stillproxy/internal/conditions"
)

// File is a parsed file and the problems found in it so far.
type File struct {
	Name string
	// Hints says, for keys that belong somewhere else, where that is.
	Hints map[string]string
	// Faults are where the file is not TOML or is past a limit. The rest of
	// each one's table is missing from Root. The caller reports them.
	Faults []Fault
	// Warnings are about valid values that are unlikely to be meant.
	Warnings []conditions.Condition

	root     map[string]any
	nodes    []node
	problems []conditions.Condition
	count    int
}

// Fault is a place that could not be read.
type Fault struct {
	Line    int
	Table   []string // the header above it
	Message string
}

// Parse reads as much of a file as it can.
func Parse(name string, data []byte) *File {
	f := &File{Name: name, root: map[string]any{}, nodes: make([]node, 1)}
	if len(data) > MaxSize {
		f.Faults = []Fault{{Message: fmt.Sprintf("the file is larger than the limit of %d MiB for TOML: split it into several files", MaxSize>>20)}}
		return f
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	if err != nil {
		f.Faults = []Fault{{Message: fmt.Sprintf("%v: save the file as UTF-8", err)}}
		return f
	}
	text := string(data)
	root, o, failed := decode(text, newUsage(len(text)))
	switch {
	case failed == nil:
		f.root, f.nodes = root, o.nodes
	case failed.pastLimit:
		f.Faults = []Fault{failed.Fault}
	default:
		f.salvage(text, failed)
	}
	return f
}

type failure struct {
	Fault
	offset    int // of the statement that holds the fault
	pastLimit bool
}

func decode(text string, u *usage) (map[string]any, *outline, *failure) {
	o, scanErr := scan(text, u)
	if scanErr != nil && !errors.Is(scanErr, errSyntax) {
		return nil, o, &failure{Fault: Fault{Line: int(o.line), Message: scanErr.Error()}, pastLimit: true}
	}
	// The library words the error, but gets next to nothing that was not scanned.
	scanned := text[:min(len(text), lineEnd(text, o.at)+1, o.at+64)]
	root, err := values(scanned)
	if table, ok := root.(map[string]any); ok && err == nil && scanErr == nil {
		return table, o, nil
	}
	line, message := int(o.line), errSyntax.Error()
	if parseErr, ok := errors.AsType[toml.ParseError](err); ok {
		// The library counts a line's end to the next line.
		line, message = max(1, min(line, parseErr.Position.Line)), parseErr.Message
	}
	start := statement{line: int32(line)}
	for _, s := range o.statements {
		if int(s.line) <= line {
			start = s
		}
	}
	return nil, o, &failure{Fault: Fault{Line: line, Message: explain(message, text, line, int(start.line))}, offset: start.offset}
}

func values(text string) (root any, err error) {
	// The library panics where it finds itself confused, and no file may end the daemon.
	defer func() {
		if recover() != nil {
			err = errSyntax
		}
	}()
	_, err = toml.NewDecoder(strings.NewReader(text)).Decode(&root)
	return root, err
}

// Root returns the top-level table.
func (f *File) Root() Value { return Value{file: f, raw: f.root} }

// Report records a problem.
func (f *File) Report(p conditions.Condition) {
	if f.count++; f.count <= maxProblems {
		f.problems = append(f.problems, p)
	}
}

// Count returns how many problems have been reported.
func (f *File) Count() int { return f.count }

// Problems returns what has been reported, sorted by line.
func (f *File) Problems() []conditions.Condition {
	slices.SortStableFunc(f.problems, func(a, b conditions.Condition) int { return cmp.Compare(a.Line, b.Line) })
	if more := f.count - len(f.problems); more > 0 {
		return append(f.problems, conditions.Condition{File: f.Name, Message: fmt.Sprintf("and %d more problems: fix those above first", more)})
	}
	return f.problems
}
