package daemon

// saveReceipt records the active configuration in run_dir, beside the loop.
func (d *daemon) saveReceipt() {
	result, facts := d.result, d.shown.Load().facts
	d.receiptWriter.Put(d.started.RunDir, "the receipt of what is served", func() error {
		return d.receipt.Save(result, facts)
	})
}
