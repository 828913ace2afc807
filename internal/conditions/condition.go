// Package conditions holds what is wrong now.
//
// Each part of the daemon defines the codes that it can raise, and gives the
// [Registry] all of its conditions whenever they change. The state, the log,
// metrics, systemd's status line, fitness to announce and doctor are views of
// the registry. Commands use the same [Condition] for errors in their input.
package conditions

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// Condition is one thing that is wrong. Its message says what to do about it.
// Without a file or a service, its subject is the node.
type Condition struct {
	Code    Code   `json:"code"`
	File    string `json:"file"`
	Line    int    `json:"line"`
	Service string `json:"service,omitempty"`
	Message string `json:"message"`
	// Fix is a command that repairs it, where there is one.
	Fix string `json:"fix,omitempty"`
	// At lists the addresses concerned, joined by ", ". It is empty for all of a service's.
	At string `json:"-"`
	// Shut lists those of them that no outside client reaches at any port.
	Shut string `json:"-"`

	// Since is set by the registry. It outlasts a change of the line or the message.
	Since time.Time `json:"since,omitzero"`
	// Kind is set from the code, by Split.
	Kind ProblemKind `json:"kind,omitempty"`
}

// ProblemKind is an older name for three of the codes. A daemon of the last
// release sends it and no code, so commands test it where it will do.
type ProblemKind string

// The kinds of problem.
const (
	StaleExport ProblemKind = "stale" // an export is older than stale_after
	HeldChange  ProblemKind = "held"  // max_removal blocks a change
	RolledBack  ProblemKind = "rollback"
)

var kinds = map[Code]ProblemKind{"stale-export": StaleExport, "blocked": HeldChange, "rolled-back": RolledBack}

// Error gives "file:line: service ns/name: message" on one line, whatever the
// file is called.
func (c Condition) Error() string {
	var parts []string
	if c.File != "" {
		parts = append(parts, Place(OneLine(c.File), c.Line))
	}
	if c.Service != "" {
		parts = append(parts, "service "+OneLine(c.Service))
	}
	return strings.Join(append(parts, OneLine(c.Message)), ": ")
}

// Place gives "file:line", or only the file for line zero.
func Place(file string, line int) string {
	if line == 0 {
		return file
	}
	return fmt.Sprintf("%s:%d", file, line)
}

// OneLine quotes text that could start a new line or steer a terminal.
func OneLine(text string) string {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) }) {
		return strconv.QuoteToGraphic(text)
	}
	return text
}

// Split sorts conditions into problems, which change the state, and warnings.
// Neither list is nil.
func Split(all []Condition) (problems, warnings []Condition) {
	problems, warnings = []Condition{}, []Condition{}
	for _, c := range all {
		c.Kind = cmp.Or(c.Kind, kinds[c.Code])
		switch effect := c.Code.Effect(); {
		case effect == Note:
			warnings = append(warnings, c)
		case effect > Note:
			problems = append(problems, c)
		}
	}
	return problems, warnings
}
