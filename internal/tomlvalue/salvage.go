package tomlvalue

import (
	"fmt"
	"iter"
	"regexp"
	"strings"

	"github.com/BurntSushi/toml"
)

// salvage reads a file with a syntax error table by table, so that one run
// finds the errors in all of them, and keeps what is sound.
func (f *File) salvage(text string, first *failure) {
	var sound strings.Builder
	u, line, headers := newUsage(len(text)), 1, map[string]int{}
	for section := range sections(text) {
		_, o, failed := decode(section, u)
		if failed != nil && failed.pastLimit {
			f.Faults = []Fault{first.Fault}
			return
		}
		if len(f.Faults) == maxProblems {
			return
		}
		if name := toml.Key(o.header).String(); o.headerIsWhole && !strings.HasPrefix(strings.TrimSpace(section), "[[") {
			if earlier, repeated := headers[name]; !repeated {
				headers[name] = line
			} else if len(o.header) <= 2 { // deeper ones may belong to different items of a list
				failed = &failure{Fault: Fault{Line: 1, Message: fmt.Sprintf("[%.200s] is already defined on line %d: remove one, or rename it", name, earlier)}}
			}
		}
		keep := len(section)
		if failed != nil {
			keep = failed.offset
			fault := Fault{Line: line + failed.Line - 1, Message: failed.Message}
			if o.headerIsWhole {
				fault.Table = o.header
			}
			f.Faults = append(f.Faults, fault)
		}
		sound.WriteString(section[:keep])
		sound.WriteString(strings.Repeat("\n", strings.Count(section[keep:], "\n")))
		line += strings.Count(section, "\n")
	}
	root, o, failed := decode(sound.String(), newUsage(len(text)))
	if failed != nil {
		// Tables that are sound one by one contradict each other.
		fault := failed.Fault
		root, o, failed = decode(sound.String()[:failed.offset], newUsage(len(text)))
		if !headerLine.MatchString(nthLine(text, fault.Line)) {
			fault.Table = o.header
		}
		f.Faults = append(f.Faults, fault)
	}
	if failed == nil {
		f.root, f.nodes = root, o.nodes
	}
	if len(f.Faults) == 0 {
		f.Faults = []Fault{first.Fault}
	}
}

var (
	headerLine = regexp.MustCompile(`^[ \t]*\[\[?[ \t]*[A-Za-z]`)
	// Keys inside a value of several lines are indented.
	keyLine = regexp.MustCompile(`^\w+[ \t]*=`)
)

// sections cuts text before each line that looks like a table's header. Above
// the first it also cuts before each key, so that a slip in one setting does
// not hide the others.
func sections(text string) iter.Seq[string] {
	return func(yield func(string) bool) {
		start, at, top := 0, 0, true
		for line := range strings.Lines(text) {
			header := strings.Contains(line, "[") && headerLine.MatchString(line)
			if top = top && !header; at > start && (header || top && keyLine.MatchString(line)) {
				if !yield(text[start:at]) {
					return
				}
				start = at
			}
			at += len(line)
		}
		yield(text[start:])
	}
}
