package tomlfile

import (
	"bytes"
	"cmp"
	"slices"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

// Reparse is Parse for a file whose earlier text gave a document with no problems.
// It decodes only the tables that differ, and takes the other services from there.
func Reparse(file string, data, earlierData []byte, earlier *services.Document) (*services.Document, []conditions.Condition) {
	// Inside a string of several lines, a header is none.
	for _, text := range [][]byte{data, earlierData} {
		if len(text) > MaxSize || bytes.Contains(text, []byte(`"""`)) || bytes.Contains(text, []byte("'''")) {
			return Parse(file, data)
		}
	}
	known := plainTables(earlierData, earlier)
	var (
		rest  []byte
		kept  = make([]*services.Service, 0, len(known))
		names = make(map[services.Name]bool, len(known))
		first = true
	)
	for _, t := range sections(data) {
		s := known[string(t.text)]
		// One header stays, for any other spelling of [services] to conflict with.
		if s == nil || first || names[s.Name] {
			rest, first = append(rest, t.text...), first && s == nil
			continue
		}
		kept, names[s.Name] = append(kept, movedTo(s, t.line)), true
		for range t.lines {
			rest = append(rest, '\n')
		}
	}
	document, problems := Parse(file, rest)
	if len(problems) > 0 || len(kept)+len(document.Services) > services.MaxServices ||
		slices.ContainsFunc(document.Services, func(s *services.Service) bool { return names[s.Name] }) ||
		slices.ContainsFunc(document.Warnings, func(w conditions.Condition) bool {
			name, _ := services.ParseName(w.Service)
			return names[name]
		}) {
		return Parse(file, data)
	}
	document.Services = append(kept, document.Services...)
	slices.SortStableFunc(document.Services, func(a, b *services.Service) int { return cmp.Compare(a.Origin.Line, b.Origin.Line) })
	return document, nil
}

// section is the text from one header to the next.
type section struct {
	text        []byte
	line, lines int
}

func sections(data []byte) []section {
	list, start, at := []section{{line: 1}}, 0, 0
	for line := range bytes.Lines(data) {
		last := &list[len(list)-1]
		if bytes.HasPrefix(bytes.TrimLeft(line, " \t"), []byte("[")) {
			list, start = append(list, section{line: last.line + last.lines}), at
			last = &list[len(list)-1]
		}
		at += len(line)
		last.text, last.lines = data[start:at], last.lines+1
	}
	return list
}

// plainTables returns, by their text, the services that one table defines whole
// and without a warning.
func plainTables(data []byte, document *services.Document) map[string]*services.Service {
	warned := map[string]bool{}
	for _, w := range document.Warnings {
		warned[w.Service] = true
	}
	list, known := sections(data), make(map[string]*services.Service, len(document.Services))
	for _, s := range document.Services {
		i, found := slices.BinarySearchFunc(list, s.Origin.Line, func(t section, line int) int { return cmp.Compare(t.line, line) })
		if !found || !bytes.HasPrefix(list[i].text, []byte("[services.")) || len(warned) > 0 && (warned[""] || warned[s.Name.String()]) {
			continue
		}
		// A key on the header's own line is a table inside the service.
		elsewhere := func(k services.KeyLine) bool { return k.Line <= list[i].line || k.Line >= list[i].line+list[i].lines }
		if !slices.ContainsFunc(s.Origin.Keys, elsewhere) {
			known[string(list[i].text)] = s
		}
	}
	return known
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
