package kube

import (
	"bytes"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"stillproxy/services/internal/jsonstream"
	"stillproxy/services/internal/slip"
)

// oddIndent also takes U+FFFD, which is what a no-break space in Latin-1 is read as.
const oddIndent = `(\x{fffd}|` + slip.OddSpaces + `)`

var oddKey = regexp.MustCompile(`^-?` + oddIndent + `|` + slip.OddSpaces + `$`)

// parsedSlip finds the mistakes that are valid YAML with another meaning:
// {{ x }} is a mapping with a mapping for its key, and an indent of no-break
// spaces is the start of a key, which moves the field out of its parent.
func parsedSlip(file string, n *yaml.Node) error {
	for i, child := range n.Content {
		switch isKey := n.Kind == yaml.MappingNode && i%2 == 0; {
		case isKey && child.Kind == yaml.MappingNode && n.Style&child.Style&yaml.FlowStyle != 0:
			return place{file, child.Line}.problem(slip.Template)
		case isKey && child.Style == 0 && isOddKey(child.Value):
			return place{file, child.Line}.problem(slip.OddSpace)
		}
		if err := parsedSlip(file, child); err != nil {
			return err
		}
	}
	return nil
}

// isOddKey spares the million plain keys of a large export the pattern.
func isOddKey(key string) bool {
	return utf8.RuneCountInString(key) < len(key) && oddKey.MatchString(key)
}

// meantAsObjects reports whether a document has any of the keys that all objects
// or lists have. What else it lacks is for the JSON reader to say.
func meantAsObjects(root *yaml.Node) bool {
	if root.Kind == yaml.SequenceNode {
		return len(root.Content) == 0 || meantAsObjects(root.Content[0])
	}
	for i := 0; i < len(root.Content); i += 2 {
		if slices.Contains([]string{"apiversion", "kind", "metadata", "items", "<<"}, strings.ToLower(root.Content[i].Value)) {
			return true
		}
	}
	return false
}

var (
	yamlError = regexp.MustCompile(`(?s)^yaml: (?:line (\d+): )?(.*)`)
	objectKey = regexp.MustCompile(`\b(apiVersion|kind)["']?[ \t]*:`)
	// A manifest's keys start in lower case, unlike the headings of kubectl and helm.
	manifestStart = regexp.MustCompile(`\A(?:\s*#.*\n)*\s*(?:[-%{"']|\[\s*\{|[a-z]\w*[ \t]*:)`)

	lineSlips = []struct {
		pattern *regexp.Regexp
		message string
		earlier int // how many lines before the parser's it may stand
	}{
		{regexp.MustCompile(`^[^"'#]*(\{\{|\{%|"[^"]*\{\{[^}\\]*".*\}\})`), slip.Template, 0},
		{regexp.MustCompile(`^[ -]*\t`), slip.Tab, 0},
		{regexp.MustCompile(`^[ -]*([\w./-]+: *)?` + oddIndent), slip.OddSpace, 2},
		{regexp.MustCompile("^\\s*(```|~~~)"), slip.NoObjects, 0},
	}
)

// yamlProblem words the parser's error. Its line may be a little off, so the
// cause is looked for on the lines around it.
func yamlProblem(file string, text []byte, err error) error {
	at, cause := place{file: file}, "it cannot be parsed"
	if match := yamlError.FindStringSubmatch(err.Error()); match != nil {
		at.line, _ = strconv.Atoi(match[1])
		cause = match[2]
	}
	switch {
	case strings.Contains(cause, parserTooDeep):
		return at.problem(jsonstream.TooDeep)
	case strings.HasPrefix(cause, "unknown anchor"):
		// The parser's only message that quotes the input, which may be a password.
		return at.problem("a value starts with * but names no anchor: put it in quotes")
	case !objectKey.Match(text) || !manifestStart.Match(text):
		return place{file: file}.problem(slip.NoObjects)
	}
	number := 0
	for line := range bytes.Lines(text) {
		number++
		for _, s := range lineSlips {
			if at.line-s.earlier <= number && number <= at.line+2 && s.pattern.Match(line) {
				return place{file, number}.problem(s.message)
			}
		}
	}
	return at.problem("this is not valid YAML (" + cause + "): check the quotes and the indentation, and that it is no unrendered template")
}
