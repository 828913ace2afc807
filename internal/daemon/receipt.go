package daemon

// saveReceipt records the latest snapshot in run_dir, beside the loop.
func (d *daemon) saveReceipt() {
	shown := d.shown.Load()
	d.receiptWriter.Put(d.started.RunDir, "the receipt of what is served", func() error {
		return d.receipt.Save(shown.result, shown.facts)
	})
}
