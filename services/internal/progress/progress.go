// Package progress lets a long read be watched and cancelled.
package progress

import (
	"context"
	"io"
)

// Step is the number of bytes from one report to the next.
const Step = 1 << 20

// Reader fails once ctx has ended. It tells report, which may be nil, how many bytes were read.
func Reader(ctx context.Context, r io.Reader, report func(done int64)) io.Reader {
	return &reader{ctx: ctx, source: r, report: report}
}

type reader struct {
	ctx    context.Context
	source io.Reader
	report func(done int64)
	done   int64
}

func (r *reader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := r.source.Read(p)
	r.done += int64(n)
	if r.report != nil && (r.done%Step < int64(n) || err != nil) {
		r.report(r.done)
	}
	return n, err
}
