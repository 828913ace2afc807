package dataplane

import (
	"context"
	"errors"
	"strings"

	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
)

var noSourceHash = conditions.Define("no-source-hash", conditions.Stale)

// write has the back end follow the way to a plan. Where the kernel cannot hash a client's
// address, such services pick at random from then on, as one refused rule would keep all others out.
func (f *familySyncer) write(ctx context.Context, from, to *plan.Plan, verify bool) (plan.Delta, backend.Written, error) {
	if f.noHash != nil && !to.Hashes() {
		f.noHash = nil
	}
	if f.noHash != nil {
		to = to.WithoutHash()
	}
	change := to.Since(from)
	f.sweeper.coming.Store(to)
	written, err := f.backend.Sync(ctx, change, verify)
	// iptables names the match. nftables only says that something does not exist.
	lacking := err != nil && (strings.Contains(err.Error(), "bpf") || errors.Is(err, unix.ENOENT))
	if !lacking || f.noHash != nil || !to.Hashes() {
		return change, written, err
	}
	f.noHash = []conditions.Condition{noSourceHash.New(`in %s, balance = "source" picks at random, and source_address uses one address of a list: `+
		"install the module xt_bpf, or in nftables mode nft_hash, and restart the daemon: %v", f.family, err)}
	change, written, err = f.write(ctx, from, to, verify)
	if err != nil {
		f.noHash = nil
	}
	return change, written, err
}
