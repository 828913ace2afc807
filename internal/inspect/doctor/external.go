package doctor

import (
	"net/netip"
	"slices"

	"stillproxy/internal/announce"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// checkExternalIPs finds addresses on the LAN whose traffic reaches no machine at all.
func checkExternalIPs(e *exam) {
	var addrs []netip.Addr
	for _, s := range e.Catalog.Services() {
		addrs = append(append(addrs, s.ExternalIPs...), s.LoadBalancerIPs...)
	}
	// A host does not hear its own answers.
	silent, err := announce.Unanswered(slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
		return e.Daemon != nil && services.InSorted(e.Daemon.Announced, addr)
	}))
	if err != nil {
		e.blind(err)
	}
	if len(silent) == 0 {
		return
	}
	fix := byHand("add it to addresses under [announce] in the settings file, or have keepalived or one machine hold it")
	if e.Settings.Announce.Covers(silent[0]) {
		fix = byHand(`run "stillproxy status" on the peers under [announce]: one of them must be running, and have the service`)
	}
	e.found(fix, "no machine on the LAN answers for the external IP %s, so clients there cannot reach it", screen.Some(silent, 3))
}
