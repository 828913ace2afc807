package kube

import (
	"bytes"
	"errors"
	"io"
	"regexp"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/internal/jsonstream"
	"stillproxy/services/tomlfile"
)

// serviceFile is a valid TOML service file that was kept as an etcd value.
type serviceFile struct {
	Key  string `json:"key"`
	Text []byte `json:"text"`

	document *services.Document
}

func (f *serviceFile) identity() identity { return identity{Kind: kindServiceFile, Name: f.Key} }
func (f *serviceFile) addTo(c *content)   { c.Files = append(c.Files, f) }

func (f *serviceFile) parse(export string) (problems []conditions.Condition) {
	f.document, problems = tomlfile.Parse(export+":"+f.Key, f.Text)
	return problems
}

var ourTables = regexp.MustCompile(`(?im)^[\s\["']*(services|cluster)\b`)

func readServiceFile(id identity, value []byte, at place) *entry {
	if len(bytes.TrimSpace(value)) == 0 {
		return at.invalid(id, errors.New("the value is empty: put the file again, or delete the key to remove its services"))
	}
	f := &serviceFile{Key: id.Name, Text: value}
	problems := f.parse(at.file)
	if len(problems) == 0 {
		return &entry{id: id, part: f}
	}
	// Another program's settings may hold passwords, which a message could quote.
	if text, _ := io.ReadAll(jsonstream.Text(bytes.NewReader(value))); !ourTables.Match(text) {
		return at.invalid(id, errors.New("it has no [services.NAME] table: add one, or give the key a name that does not end in .toml"))
	}
	for i := range problems {
		problems[i].Message += "; until then the whole value is skipped, or keeps its last good definition"
	}
	return &entry{id: id, invalid: true, warnings: problems}
}
