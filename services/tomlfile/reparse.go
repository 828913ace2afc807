package tomlfile

import (
	"bytes"
	"cmp"
	"hash/maphash"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// Tables has a checksum for each service of a document: that of its table's text, or
// zero unless one table defines it whole and without a warning.
type Tables []uint64

// Earlier is what Reparse gave for a text with no problems. It may be empty.
type Earlier struct {
	*services.Document
	Tables Tables
}

// Reparse is Parse that decodes only the tables that differ from the earlier text's.
//
// The services of a published file have no lines, like those of any export. Otherwise
// one more endpoint would move, and so replace, every service below it.
func Reparse(file string, data []byte, earlier Earlier) (*services.Document, Tables, []conditions.Condition) {
	list := sections(data)
	rest, kept := data, map[services.Name]bool{}
	if len(list) > 0 && len(earlier.Tables) > 0 {
		rest, kept = earlier.takeKnown(list)
	}
	document, problems := Parse(file, rest)
	// Inside a string of several lines, a header is none.
	miscut := bytes.Contains(rest, []byte(`"""`)) || bytes.Contains(rest, []byte("'''"))
	if len(kept) > 0 && (miscut || len(problems) > 0 || !earlier.fits(document, kept)) {
		return Reparse(file, data, Earlier{})
	}
	warned := map[string]bool{}
	for _, w := range document.Warnings {
		warned[w.Service] = true
	}
	isPublished := document.Cluster.SourceRevision > 0
	all := slices.DeleteFunc(slices.Clone(list), func(t section) bool { return t.service == nil })
	for _, s := range document.Services {
		t := section{service: s, line: s.Origin.Line}
		if !miscut && !warned[s.Name.String()] {
			t.sum = sumOfTable(list, s)
		}
		if isPublished {
			s.Origin = services.Origin{File: file}
		}
		all = append(all, t)
	}
	slices.SortStableFunc(all, func(a, b section) int { return cmp.Compare(a.line, b.line) })
	tables := make(Tables, len(all))
	document.Services = slices.Grow(document.Services[:0], len(all))
	for i, t := range all {
		if !isPublished {
			t.service = movedTo(t.service, t.line)
		}
		document.Services, tables[i] = append(document.Services, t.service), t.sum
	}
	return document, tables, problems
}

// takeKnown gives the unchanged sections their services. In the text that it returns, they are blank lines.
func (e Earlier) takeKnown(list []section) (rest []byte, kept map[services.Name]bool) {
	known := make(map[uint64]*services.Service, len(e.Tables))
	for i, sum := range e.Tables {
		known[sum] = e.Services[i]
	}
	delete(known, 0)
	kept = make(map[services.Name]bool, len(known))
	first := true
	for i, t := range list {
		s := known[t.sum]
		// One header stays, for any other spelling of [services] to conflict with.
		if s == nil || first || kept[s.Name] {
			rest, first = append(rest, t.text...), first && s == nil
			continue
		}
		list[i].service, kept[s.Name] = s, true
		for range t.lines {
			rest = append(rest, '\n')
		}
	}
	return rest, kept
}

// fits reports whether the rest of a text leaves the kept services as they were.
func (e Earlier) fits(rest *services.Document, kept map[services.Name]bool) bool {
	return (rest.Cluster.SourceRevision > 0) == (e.Cluster.SourceRevision > 0) &&
		len(kept)+len(rest.Services) <= services.MaxServices &&
		!slices.ContainsFunc(rest.Services, func(s *services.Service) bool { return kept[s.Name] }) &&
		!slices.ContainsFunc(rest.Warnings, func(w conditions.Condition) bool {
			name, _ := services.ParseName(w.Service)
			return kept[name]
		})
}

// section is the text from one header to the next.
type section struct {
	text        []byte
	line, lines int
	sum         uint64
	service     *services.Service
}

var seed = maphash.MakeSeed()

// sections returns none for a text that is too large to parse.
func sections(data []byte) (list []section) {
	if len(data) > MaxSize {
		return nil
	}
	for line := 1; len(data) > 0; {
		text := data[:nextHeader(data)]
		lines := bytes.Count(text, []byte("\n"))
		list = append(list, section{text: text, line: line, lines: lines, sum: maphash.Bytes(seed, text)})
		data, line = data[len(text):], line+lines
	}
	return list
}

// nextHeader returns where the next line that opens with a bracket starts, or the end.
func nextHeader(data []byte) int {
	for at := 0; ; at++ {
		i := bytes.IndexByte(data[at:], '[')
		if i < 0 {
			return len(data)
		}
		at += i
		if before := bytes.TrimRight(data[:at], " \t"); bytes.HasSuffix(before, []byte("\n")) {
			return len(before)
		}
	}
}

// sumOfTable returns zero unless one section defines the whole service.
func sumOfTable(list []section, s *services.Service) uint64 {
	i, found := slices.BinarySearchFunc(list, s.Origin.Line, func(t section, line int) int { return cmp.Compare(t.line, line) })
	if !found || !bytes.HasPrefix(list[i].text, []byte("[services.")) {
		return 0
	}
	// A key on the header's own line is a table inside the service.
	elsewhere := func(k services.KeyLine) bool { return k.Line <= list[i].line || k.Line >= list[i].line+list[i].lines }
	if slices.ContainsFunc(s.Origin.Keys, elsewhere) {
		return 0
	}
	return list[i].sum
}

func movedTo(s *services.Service, line int) *services.Service {
	by := line - s.Origin.Line
	if by == 0 {
		return s
	}
	moved := *s
	moved.Origin.Line, moved.Origin.Keys = line, slices.Clone(s.Origin.Keys)
	for i := range moved.Origin.Keys {
		moved.Origin.Keys[i].Line += by
	}
	return &moved
}
