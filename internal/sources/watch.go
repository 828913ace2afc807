package sources

import (
	"context"
	"errors"
)

// Load reads everything once.
func Load(context.Context, Options) *Result { return &Result{} }

// Remember stores what is in force as the last good content.
func (r *Result) Remember() error { return errors.ErrUnsupported }

// Watcher follows the files as they change.
type Watcher struct{ updates chan *Result }

// Watch reads everything, and goes on watching until Close.
func Watch(ctx context.Context, o Options) (*Watcher, *Result) { return &Watcher{}, Load(ctx, o) }

// Updates holds the newest Result that has not been taken.
func (w *Watcher) Updates() <-chan *Result { return w.updates }

// Reload reads everything now.
func (w *Watcher) Reload(context.Context, bool) (*Result, error) { return nil, errors.ErrUnsupported }

// Close stops watching.
func (w *Watcher) Close() {}
