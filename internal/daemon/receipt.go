package daemon

import (
	"stillproxy/internal/control"
)

// facts returns what shaped the rules of a snapshot, beside the files.
func (d *daemon) facts(shown *snapshot) *control.Facts {
	return &control.Facts{
		RunDir: d.started.RunDir, ConfigPath: d.options.ConfigPath, Flags: d.options.Flags,
		Failing: shown.failing, DNSPort: shown.dnsPort, Floating: shown.floating, FlannelNetworks: shown.flannel,
		Names: shown.answers.Addresses(), Earlier: shown.earlier,
	}
}

// saveReceipt records the latest snapshot in run_dir, beside the loop.
func (d *daemon) saveReceipt() {
	shown := d.shown.Load()
	d.receiptWriter.Put(d.started.RunDir, "the receipt of what is served", func() error {
		return d.receipt.Save(shown.result, d.facts(shown))
	})
}
