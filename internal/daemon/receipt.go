package daemon

import (
	"context"
	"time"
)

// saveReceipt records the active configuration in run_dir, beside the loop.
func (d *daemon) saveReceipt() {
	result, facts := d.result, d.shown.Load().facts
	d.receiptWriter.Put(d.started.RunDir, "the receipt of what is served", func() error {
		return d.receipt.Save(result, facts)
	})
}

// awaitReceipt waits until the receipt is up to date, but not long for a run_dir that hangs.
func (d *daemon) awaitReceipt(ctx context.Context) {
	briefly, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	d.receiptWriter.Flush(briefly)
}
