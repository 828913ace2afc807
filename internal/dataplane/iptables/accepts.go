package iptables

import (
	"context"
	"errors"
	"hash/maphash"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

// Accepts is all that iptables holds in nftables mode. An accept in our own table
// does not overrule a drop in iptables, so where INPUT or FORWARD has rules or
// drops by default, service traffic is accepted there too. It removes every other
// chain of ours, and runs no program on a host without iptables rules.
type Accepts struct {
	*Backend
	asker   netfilter.Socket
	rules   render.RuleSet // empty until they are needed
	due     bool           // they have changed
	tried   bool           // to find the programs
	failure error
	retry   time.Time // after a failure, which may have kept the caller waiting
	// legacy is the hash of a legacy filter table that lets everything by. A new
	// policy does not change its size.
	legacy uint64
}

// Accepts returns the part of nftables mode that needs iptables.
func (r *Runner) Accepts(family services.Family) *Accepts {
	return &Accepts{Backend: r.Backend(family)}
}

// inUse reports, without running a program, whether there may be a firewall or
// chains of ours. sure means that there are rules.
func (a *Accepts) inUse() (maybe, sure bool) {
	names, _ := os.ReadFile([...]string{"/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"}[a.family])
	for _, table := range render.Tables() {
		if slices.Contains(strings.Fields(string(names)), table.String()) {
			if maybe = true; table == render.Filter && LegacyTableInUse(a.family, table.String()) {
				return true, true
			}
		}
	}
	if !netfilter.Loaded() {
		return maybe, false
	}
	if a.asker.SocketHandle == nil {
		socket, err := netfilter.Open()
		if err != nil {
			return maybe, false
		}
		a.asker = socket
	}
	for _, at := range [][2]string{{"filter", "INPUT"}, {"filter", "FORWARD"}, {"nat", "STILL-SERVICES"}} {
		if text, _ := outline(a.asker, a.family, at[0], at[1]); text != "" && text != "-P "+at[1]+" ACCEPT\n" {
			return true, true
		}
	}
	return maybe, false
}

// InUse reports whether the filter table has rules, as it does wherever we have any.
func InUse(family services.Family) bool {
	a := new(Runner).Accepts(family)
	defer a.Close()
	_, sure := a.inUse()
	return sure
}

// Present implements backend.Backend.
func (a *Accepts) Present(ctx context.Context) (bool, error) {
	if maybe, _ := a.inUse(); !maybe {
		return false, nil
	}
	return a.Backend.Present(ctx)
}

// Widen comes before our table takes a change. It accepts what either plan
// needs, as the two cannot change in one step.
func (a *Accepts) Widen(ctx context.Context, change plan.Delta) (w backend.Written) {
	if !change.HostChanged() && !slices.ContainsFunc(change.Services, func(c plan.Change) bool { return !slices.Equal(openings(c.Before), openings(c.After)) }) {
		return w
	}
	old := a.rules
	if a.rules, a.due = (render.RuleSet{}), true; old[render.Filter] == nil || !a.kernel.firewall || a.failure != nil {
		return w
	}
	a.rules = acceptRules(change.To)
	both, _ := a.rules.Interim(old)
	// Sync tries again, and reports an error.
	w.Chains, _ = a.kernel.write(ctx, filterOf(both))
	return w
}

// Forget follows a change that our table did not take. The next may start from the same plan.
func (a *Accepts) Forget() { a.rules = render.RuleSet{} }

// Sync never fails, as our own table may be serving well. Problems tells what went wrong.
func (a *Accepts) Sync(ctx context.Context, change plan.Delta, verify bool) (w backend.Written, _ error) {
	began := time.Now()
	if !a.Checking() && (!a.due && !verify || began.Before(a.retry)) {
		return w, nil
	}
	defer func() {
		if a.due = a.failure != nil; a.due {
			a.retry = time.Now().Add(min(5*time.Since(began), time.Minute))
		}
	}()
	if a.kernel == nil {
		maybe, sure := a.inUse()
		if a.failure = nil; !maybe {
			return w, nil
		}
		a.tried = true
		if err := a.open(ctx); err != nil {
			if sure || !errors.Is(err, exec.ErrNotFound) {
				a.failure = err
			}
			return w, nil
		}
	}
	w, a.failure = a.kernel.Sync(ctx, func() render.RuleSet {
		if !a.kernel.firewall {
			return render.RuleSet{{}, {}}
		}
		if a.rules[render.Filter] == nil {
			a.rules = acceptRules(change.To)
		}
		return filterOf(a.rules)
	}, verify)
	return w, nil
}

// Drifted implements backend.Backend.
func (a *Accepts) Drifted() bool {
	if a.kernel == nil {
		maybe, sure := a.inUse()
		return (sure || maybe && !a.tried) && a.failure == nil
	}
	if a.kernel.firewall {
		a.legacy = 0
	} else if !a.kernel.tools.nft {
		var sum maphash.Hash
		sum.SetSeed(checksumSeed)
		if hashLegacyTable(&sum, a.family, render.Filter.String()) && sum.Sum64() != a.legacy {
			a.legacy, a.kernel.doubt = sum.Sum64(), anything
		}
	}
	return a.Backend.Drifted() || a.due && time.Now().After(a.retry)
}

// Problems implements backend.Backend.
func (a *Accepts) Problems() []string {
	if a.failure != nil {
		return []string{"this host's iptables rules may block service traffic, as accepts cannot be added to them: " + a.failure.Error()}
	}
	return a.Backend.Problems()
}

// Close implements backend.Backend.
func (a *Accepts) Close() {
	if a.Backend.Close(); a.asker.SocketHandle != nil {
		a.asker.Close()
	}
}

// openings lists what of a service needs a rule of its own, as no service range covers it.
func openings(s *plan.Service) (list []plan.Socket) {
	if s == nil {
		return nil
	}
	if s.HealthPort != 0 {
		list = append(list, plan.Socket{First: s.HealthPort})
	}
	for i := range s.Ports {
		port := &s.Ports[i]
		for _, f := range port.Frontends {
			if !f.InRange {
				list = append(list, f.Socket)
			}
		}
		for _, t := range port.Targets() {
			if t.Open {
				// Twice, to tell it from a frontend.
				list = append(list, port.SocketOf(t), port.SocketOf(t))
			}
		}
	}
	return list
}

// AcceptRules returns the chains that let a plan's traffic through an iptables firewall.
func AcceptRules(p *plan.Plan) render.RuleSet { return filterOf(acceptRules(p)) }

func filterOf(rules render.RuleSet) render.RuleSet {
	return render.RuleSet{render.Filter: rules[render.Filter], render.NAT: {}}
}

// acceptRules adds the one nat chain from which RuleSet.Interim learns the mark.
func acceptRules(p *plan.Plan) render.RuleSet {
	var list []*services.Service
	for _, s := range p.Catalog.Services() {
		if len(openings(p.Service(s))) > 0 {
			list = append(list, s)
		}
	}
	few := *p
	few.Catalog = services.NewCatalog(list, services.Cluster{}, p.Catalog)
	rules := Render(&few, false, nil).Rules
	all, kept := rules[render.Filter], render.Chains{}
	var keep func(chain string)
	keep = func(chain string) {
		if _, seen := kept[chain]; seen || !isOurs(chain) {
			return
		}
		kept[chain] = all[chain]
		if chain == "STILL-MATCHED" {
			// Its first rule accepts. Our own table does the refusing.
			kept[chain] = all[chain][:strings.IndexByte(all[chain], '\n')+1]
		}
		for rule := range strings.Lines(kept[chain]) {
			keep(lastWord(rule))
		}
	}
	for _, jump := range render.Jumps() {
		if jump.Placement == render.AfterDrops {
			keep(jump.To)
		}
	}
	return render.RuleSet{render.Filter: kept, render.NAT: {"STILL-MASQ": rules[render.NAT]["STILL-MASQ"]}}
}

// HasFirewall reports whether others' rules or a policy may drop what comes in or passes through.
func (d Dump) HasFirewall() bool {
	filter := d[render.Filter.String()]
	return slices.ContainsFunc([]string{"INPUT", "FORWARD"}, func(chain string) bool {
		return filter.Policies[chain] == "DROP" || slices.ContainsFunc(filter.Rules(chain), func(rule string) bool { return mayDrop(filter, rule) })
	})
}
