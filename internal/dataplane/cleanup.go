package dataplane

import (
	"context"
	"errors"
	"os/exec"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/route"
	"stillproxy/services"
)

// Removal says what a clean-up did.
type Removal struct {
	backend.Removal
	Routes []route.Route
	// Forwarding says what became of forwarding, where we had turned it on.
	Forwarding route.Outcome
}

// Cleanup removes our routes, and the rules of both modes. The routes go first: without the rules
// they would send service traffic into the bridge.
func Cleanup(ctx context.Context) (Removal, error) {
	net, err := route.Inspect(route.Wanted{Bridge: route.NoBridge})
	if err != nil {
		return Removal{}, err
	}
	routed, routeErr := net.Set(nil)
	for a := range net.Announced {
		routed.Removed = append(routed.Removed, a.Route())
	}
	routeErr = errors.Join(routeErr, net.Announce(net.Announced, nil))
	forwarding := net.StopRouting()
	removal, err := eachFamily(ctx, nftables.TableName, (*iptables.Tools).Cleanup)
	return Removal{removal, routed.Removed, forwarding}, errors.Join(routeErr, err)
}

// CleanupKubeProxy removes what a stopped kube-proxy left, in either of its modes.
func CleanupKubeProxy(ctx context.Context) (Removal, error) {
	removal, err := eachFamily(ctx, nftables.KubeProxyTable, (*iptables.Tools).CleanupKubeProxy)
	return Removal{Removal: removal}, err
}

func eachFamily(ctx context.Context, table string, clean func(*iptables.Tools, context.Context) (backend.Removal, error)) (backend.Removal, error) {
	var (
		total backend.Removal
		errs  []error
	)
	// The size is not known yet, so the time limit is that of a large host.
	runner := &iptables.Runner{Rules: 200_000}
	for _, family := range services.Families() {
		removal, err := nftables.Remove(family, table)
		total.Chains, errs = total.Chains+removal.Chains, append(errs, err)
		tools, err := runner.Open(ctx, family)
		if errors.Is(err, exec.ErrNotFound) && !iptables.InUse(family) || family == services.IPv6 && !route.HasIPv6() {
			continue
		}
		if err == nil {
			removal, err = clean(tools, ctx)
			total.Chains += removal.Chains
			total.Left = append(total.Left, removal.Left...)
		}
		errs = append(errs, err)
	}
	return total, errors.Join(errs...)
}
