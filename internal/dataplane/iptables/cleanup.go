package iptables

import (
	"context"
	"maps"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/render"
)

// Cleanup removes our chains and jumps.
func (t *Tools) Cleanup(ctx context.Context) (backend.Removal, error) {
	return t.remove(ctx, func(Table) func(string) bool { return isOurs }, true, isJump)
}

func isJump(chain, rule string) bool {
	return slices.ContainsFunc(allJumps, func(j render.Jump) bool { return j.From == chain && rule == "-j "+j.To })
}

// CleanupKubeProxy removes what kube-proxy left, but not kubelet's chains.
func (t *Tools) CleanupKubeProxy(ctx context.Context) (backend.Removal, error) {
	return t.remove(ctx, kubeProxyChains, false, func(chain, _ string) bool {
		return slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, chain)
	})
}

// IsKubeProxyChain reports whether kube-proxy makes a chain of that name, in its
// iptables, IPVS or userspace mode. kube-router's chains start with KUBE- too.
func IsKubeProxyChain(name string) bool {
	rest, kube := strings.CutPrefix(name, "KUBE-")
	kind, _, _ := strings.Cut(rest, "-")
	return kube && (slices.Contains([]string{"SVC", "SVL", "SEP", "EXT", "FW", "XLB", "PORTALS", "NODEPORT"}, kind) ||
		slices.Contains([]string{
			"SERVICES", "EXTERNAL-SERVICES", "NODEPORTS", "FORWARD", "PROXY-FIREWALL", "PROXY-CANARY", "POSTROUTING", "MARK-MASQ",
			"NODE-PORT", "LOAD-BALANCER", "SOURCE-RANGES-FIREWALL", "IPVS-FILTER", "IPVS-OUT-FILTER",
		}, rest))
}

func kubeProxyChains(table Table) func(string) bool {
	// Before 1.25 kubelet made the masquerading pair, beside KUBE-MARK-DROP, and
	// host port plug-ins still jump to it.
	_, shared := table.Chains["KUBE-MARK-DROP"]
	for name, rules := range table.Chains {
		shared = shared || !IsKubeProxyChain(name) && strings.Contains(rules, "-j KUBE-MARK-MASQ")
	}
	return func(name string) bool {
		return IsKubeProxyChain(name) && (!shared || name != "KUBE-MARK-MASQ" && name != "KUBE-POSTROUTING")
	}
}

// remove deletes the doomed chains and the jumps to them, one atomic step for
// each table. nat goes first, so no connection is translated and then not let through.
func (t *Tools) remove(ctx context.Context, doomedIn func(Table) func(string) bool, emptyLeft bool, isJump func(chain, rule string) bool) (backend.Removal, error) {
	var removal backend.Removal
	dump, err := t.Save(ctx)
	if err != nil {
		return removal, err
	}
	for _, name := range []string{"nat", "filter", "mangle"} {
		table := dump[name]
		doomed := doomedIn(table)
		update := render.Update{Table: name, Write: render.Chains{}}
		left := map[string]bool{}
		var keep func(chain string)
		keep = func(chain string) {
			if left[chain] {
				return
			}
			left[chain] = true
			if emptyLeft {
				update.Write[chain] = ""
				return
			}
			for _, rule := range table.Rules(chain) {
				if target, _ := Target(rule); doomed(target) {
					keep(target)
				}
			}
		}
		for _, chain := range slices.Sorted(maps.Keys(table.Chains)) {
			if doomed(chain) {
				update.Delete = append(update.Delete, chain)
				continue
			}
			for _, rule := range table.Rules(chain) {
				if target, _ := Target(rule); doomed(target) && isJump(chain, rule) {
					update.Commands = append(update.Commands, "-D "+chain+" "+rule)
				} else if doomed(target) {
					keep(target)
				}
			}
		}
		update.Delete = slices.DeleteFunc(update.Delete, func(chain string) bool { return left[chain] })
		if err := t.write(ctx, nil, update); err != nil {
			return removal, err
		}
		removal.Chains += len(update.Delete)
		removal.Left = append(removal.Left, slices.Sorted(maps.Keys(left))...)
	}
	return removal, nil
}
