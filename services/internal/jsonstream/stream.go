// Package jsonstream walks JSON of any length in bounded memory. Its errors
// give a line and never quote the input, which may hold Secrets.
package jsonstream

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"stillproxy/internal/conditions"
	"stillproxy/services/internal/slip"
)

// Text returns r as UTF-8 without a byte order mark.
func Text(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(unicode.UTF8.NewDecoder()))
}

// Stream is a position in a sequence of JSON documents.
type Stream struct {
	decoder *json.Decoder
	input   *input
}

// New returns a stream at the start of r. file is only for messages.
func New(file string, r io.Reader) *Stream {
	in := &input{file: file, reader: Text(r), line: 1}
	return &Stream{json.NewDecoder(in), in}
}

// Documents calls each at the start of every document; each must consume it.
func (s *Stream) Documents(each func() error) error {
	seen := false
	for s.decoder.More() {
		if err := each(); err != nil {
			return err
		}
		seen = true
	}
	_, err := s.decoder.Token()
	switch {
	case !errors.Is(err, io.EOF):
		return s.explain(err)
	case !seen:
		return s.Problem(0, "the file holds no JSON: export it again")
	}
	return nil
}

// AtList reports whether the next value is a list. It is for the start of a document.
func (s *Stream) AtList() bool {
	var first [1]byte
	_, err := s.decoder.Buffered().Read(first[:])
	return err == nil && first[0] == '['
}

// Fields calls each at every value of an object; each must consume it.
func (s *Stream) Fields(each func(key string) error) error {
	return s.within('{', "an object", func() error {
		token, err := s.decoder.Token()
		if err != nil {
			return s.explain(err)
		}
		key, _ := token.(string)
		return each(key)
	})
}

// Elements calls each at every element of a list; each must consume it.
func (s *Stream) Elements(each func() error) error { return s.within('[', "a list", each) }

func (s *Stream) within(open json.Delim, what string, each func() error) error {
	token, err := s.decoder.Token()
	switch {
	case err != nil:
		return s.explain(err)
	case token == nil:
		return nil
	case token != open:
		return s.Problem(s.Line(), "expected %s here, as kubectl or etcd would write: remove what is no Kubernetes object, or %s", what, slip.Export)
	}
	for s.decoder.More() {
		if err := each(); err != nil {
			return err
		}
		s.input.pending = 0
	}
	_, err = s.decoder.Token()
	return s.explain(err)
}

// Decode consumes the next value.
func (s *Stream) Decode(into any) error { return s.explain(s.decoder.Decode(into)) }

// Skip consumes the next value and drops it.
func (s *Stream) Skip() error { return s.Decode(new(ignored)) }

type ignored struct{}

func (*ignored) UnmarshalJSON([]byte) error { return nil }

// Line returns the line that the stream has reached.
func (s *Stream) Line() int {
	var ahead lineCount
	_, _ = io.Copy(&ahead, s.decoder.Buffered())
	return s.input.line - int(ahead)
}

type lineCount int

func (c *lineCount) Write(p []byte) (int, error) {
	*c += lineCount(bytes.Count(p, []byte{'\n'}))
	return len(p), nil
}

// Problem returns an error placed at a line of the file.
func (s *Stream) Problem(line int, format string, args ...any) error {
	return conditions.Condition{File: s.input.file, Line: line, Message: fmt.Sprintf(format, args...)}
}

func (s *Stream) explain(err error) error {
	var syntax *json.SyntaxError
	switch {
	case err == nil:
		return nil
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return s.Problem(s.input.line, "the JSON is cut short: export or copy the file again, under another name, and rename it when it is whole")
	case errors.As(err, &syntax):
		return s.syntaxProblem(syntax)
	case s.input.failed != nil:
		return s.input.failed
	}
	return s.Problem(s.Line(), "a value here is not of the type that kubectl or etcd writes: export the file again")
}

var placeholder = regexp.MustCompile(`^(\{\{|\{?%|\{[^"\n]*\}\})`)

// syntaxProblem scans the failed value again, because a json.Decoder's offsets
// leave out whatever was read as tokens.
func (s *Stream) syntaxProblem(fault *json.SyntaxError) error {
	rest, _ := io.ReadAll(s.decoder.Buffered())
	rest = bytes.TrimLeft(rest, " \t\r\n")
	var again *json.SyntaxError
	if errors.As(json.Unmarshal(rest, new(ignored)), &again) && again.Error() == fault.Error() {
		rest = rest[max(0, again.Offset-1):]
	}
	message := "this is not valid JSON: look for a comment, a curly quote, a no-break space, " +
		"or a stray or missing comma, quote or bracket; or export the file again"
	if placeholder.Match(rest) {
		message = slip.Template
	} else if bytes.HasPrefix(rest, []byte("```")) {
		message = slip.NoObjects
	}
	return s.Problem(s.input.line-bytes.Count(rest, []byte{'\n'}), "%s", message)
}
