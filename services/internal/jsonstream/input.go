package jsonstream

import (
	"errors"
	"fmt"
	"io"

	"stillproxy/internal/conditions"
	"stillproxy/services"
)

const (
	// maxValue bounds what is held at once. etcd itself takes 1.5 MiB by default.
	maxValue = 64 << 20
	// readSize bounds the decoder's read-ahead, which Line has to count.
	readSize = 16 << 10
)

// TooDeep is the message for input past services.MaxNesting.
var TooDeep = fmt.Sprintf("the nesting is past the limit of %d levels: export only services, endpointslices and nodes", services.MaxNesting)

// input counts lines and enforces the limits before the decoder sees the bytes.
type input struct {
	file   string
	reader io.Reader
	failed error

	line, depth      int
	pending          int // bytes read since the last whole value
	inString, escape bool
}

func (in *input) Read(p []byte) (int, error) {
	if in.failed == nil && in.pending > maxValue {
		in.refuse(fmt.Sprintf("one value is past the limit of %d MiB: export only services, endpointslices and nodes", maxValue>>20))
	}
	if in.failed != nil {
		return 0, in.failed
	}
	n, err := in.reader.Read(p[:min(len(p), readSize)])
	if err != nil && !errors.Is(err, io.EOF) {
		in.failed = err
	}
	in.pending += n
	if allowed := in.scan(p[:n]); allowed < n {
		in.refuse(TooDeep)
		return allowed, in.failed
	}
	return n, err
}

func (in *input) refuse(message string) {
	in.failed = conditions.Condition{File: in.file, Line: in.line, Message: message}
}

// scan returns how many of the bytes lie within the nesting limit.
func (in *input) scan(p []byte) int {
	for i, c := range p {
		switch {
		case c == '\n':
			in.line++
		case in.escape:
			in.escape = false
		case c == '"':
			in.inString = !in.inString
		case in.inString:
			in.escape = c == '\\'
		case c == '}' || c == ']':
			in.depth--
		case c == '{' || c == '[':
			if in.depth++; in.depth > services.MaxNesting {
				return i
			}
		}
	}
	return len(p)
}
