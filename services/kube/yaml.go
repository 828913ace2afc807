package kube

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"

	"stillproxy/services/internal/jsonstream"
	"stillproxy/services/internal/progress"
	"stillproxy/services/internal/slip"
)

const (
	// maxYAML is the size limit of YAML, which cannot be streamed.
	maxYAML = 32 << 20
	// The parser takes some 200 bytes for each value, however short. kubectl's
	// output of maxYAML has some two thirds as many separators.
	maxSeparators = 2_500_000
	// maxExpansion bounds what aliases make of a file.
	maxExpansion = 3 * maxYAML
)

// ReadYAML reads Kubernetes objects and lists of them, in any number of
// documents. file is for messages.
func ReadYAML(ctx context.Context, file string, r io.Reader) (*Objects, error) {
	text, err := loadYAML(file, r)
	if err != nil {
		return nil, err
	}
	t := translation{file: file, line: 1, budget: min(maxExpansion, 1<<20+100*len(text))}
	decoder := yaml.NewDecoder(progress.Reader(ctx, bytes.NewReader(text), nil))
	for {
		var document yaml.Node
		err := decoder.Decode(&document)
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case errors.Is(err, io.EOF) && len(t.json) == 0:
			return &Objects{content: content{File: file}}, nil
		case errors.Is(err, io.EOF):
			return ReadJSON(ctx, file, bytes.NewReader(t.json))
		case err != nil:
			return nil, yamlProblem(file, text, err)
		}
		for _, root := range document.Content {
			if root.ShortTag() == "!!null" {
				continue
			}
			if err := t.document(root); err != nil {
				return nil, err
			}
		}
	}
}

// document translates one document. The first tells what kind of file this is.
func (t *translation) document(root *yaml.Node) error {
	if err := parsedSlip(t.file, root); err != nil {
		return err
	}
	first := len(t.json) == 0
	err := t.value(root, 0)
	// Other programs' output also repeats keys, which is not its real error.
	if pastLimit := err != nil && strings.Contains(err.Error(), "past the limit"); first && !pastLimit && !meantAsObjects(root) {
		return place{file: t.file}.problem(slip.NoObjects)
	}
	t.json = append(t.json, ' ')
	return err
}

// loadYAML returns the text as UTF-8, unless parsing it would cost too much.
func loadYAML(file string, r io.Reader) ([]byte, error) {
	tooLarge := place{file: file}.problem(fmt.Sprintf("the YAML is past the limit of %d MiB or %d values: export JSON instead, with -o json", maxYAML>>20, maxSeparators))
	raw, err := io.ReadAll(io.LimitReader(r, maxYAML+1))
	if err != nil {
		return nil, err
	}
	if len(raw) > maxYAML {
		return nil, tooLarge
	}
	text, _ := io.ReadAll(jsonstream.Text(bytes.NewReader(raw)))
	if separators(text) <= maxSeparators {
		// Files joined with cat keep their byte order marks.
		return bytes.ReplaceAll(text, []byte("\ufeff"), nil), nil
	}
	// Endless nesting has as many separators, and shows in the first part.
	if err := yaml.Unmarshal(text[:256<<10], new(yaml.Node)); err != nil && strings.Contains(err.Error(), parserTooDeep) {
		return nil, place{file: file}.problem(jsonstream.TooDeep)
	}
	return nil, tooLarge
}

// separators counts the signs that can start a value, or a key and its value.
func separators(text []byte) (n int) {
	for i, c := range text {
		switch c {
		case ',', '[', '{':
			n++
		case ':', '-', '?':
			if i+1 < len(text) && text[i+1] <= ' ' {
				n++
			}
		}
	}
	return n
}

const parserTooDeep = "exceeded max depth"
