package cli

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"golang.org/x/term"

	"stillproxy/internal/source"
)

// load reads once, and shows the progress of a long read on a terminal.
func (a *app) load(ctx context.Context, options source.Options) *source.Result {
	if !term.IsTerminal(int(a.stderr.Fd())) {
		return source.Load(ctx, options)
	}
	const clearLine = "\r\x1b[K"
	drawn, next := false, time.Now().Add(500*time.Millisecond)
	options.Progress = func(file string, done, total int64) {
		if now := time.Now(); now.After(next) && total > 0 {
			_, _ = fmt.Fprintf(a.stderr, clearLine+"reading %.50q: %d%%", filepath.Base(file), 100*done/total)
			next, drawn = now.Add(100*time.Millisecond), true
		}
	}
	result := source.Load(ctx, options)
	if drawn {
		_, _ = io.WriteString(a.stderr, clearLine)
	}
	return result
}
