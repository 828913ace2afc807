// Package export reads every input that is not TOML.
package export

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"stillproxy/services/kube"
)

// Recognise reports whether the file is an export rather than TOML.
func Recognise(file string, head []byte) bool { return !strings.EqualFold(filepath.Ext(file), ".toml") }

// Read reads an export.
func Read(ctx context.Context, file string, f *os.File, progress func(done, total int64)) (objects *kube.Objects, format string, err error) {
	return nil, "", errors.ErrUnsupported
}
