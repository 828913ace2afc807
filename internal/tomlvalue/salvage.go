package tomlvalue

import (
	"fmt"
	"iter"
	"regexp"
	"strings"
)

// salvage reads a file with a syntax error table by table, so that one run
// finds the errors in all of them, and keeps what is sound.
func (f *File) salvage(text string, first *failure) {
	var sound strings.Builder
	u, line, headers := newUsage(len(text)), 1, map[string]int{}
	for section := range sections(text) {
		_, o, failed := decode(section, u)
		if failed != nil && failed.pastLimit || len(f.Faults) == maxProblems {
			f.Faults = append(f.Faults, first.Fault)[:max(1, len(f.Faults))]
			return
		}
		if name := strings.Join(o.header, "."); name != "" && !strings.HasPrefix(strings.TrimSpace(section), "[[") && (failed == nil || failed.Line > 1) {
			if earlier, repeated := headers[name]; repeated {
				failed = &failure{Fault: Fault{Line: 1, Message: fmt.Sprintf("the table %s is already defined on line %d: remove one, or rename it", Quote(name), earlier)}}
			} else {
				headers[name] = line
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
		f.Faults = append(f.Faults, failed.Fault)
		root, o, failed = decode(sound.String()[:failed.offset], newUsage(len(text)))
		f.Faults[len(f.Faults)-1].Table = o.header
	}
	if failed == nil {
		f.root, f.nodes = root, o.nodes
	}
	if len(f.Faults) == 0 {
		f.Faults = []Fault{first.Fault}
	}
}

var headerLine = regexp.MustCompile(`^[ \t]*\[\[?[ \t]*[A-Za-z]`)

// sections cuts text before each line that looks like a table's header.
func sections(text string) iter.Seq[string] {
	return func(yield func(string) bool) {
		start, at := 0, 0
		for line := range strings.Lines(text) {
			if at > start && strings.Contains(line, "[") && headerLine.MatchString(line) {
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
