// Package explain follows the first packet of a flow through the live kernel:
// through everyone's iptables rules, and through the routes before and after
// translation. It changes nothing.
//
// The files only put names to what the rules do. Every outcome comes from the
// kernel, so it holds with the daemon stopped and with invalid files.
package explain

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/services"
)

// Kernel reads each family's rules once, when they are first asked for.
type Kernel struct {
	families [2]func() (*snapshot, error)
}

type snapshot struct {
	rules *ruleSet
	nft   bool
}

// NewKernel returns a Kernel that has read nothing yet.
func NewKernel(ctx context.Context) *Kernel {
	k := &Kernel{}
	for _, family := range services.Families() {
		k.families[family] = sync.OnceValues(func() (*snapshot, error) {
			tools, err := (&iptables.Runner{Rules: 100_000}).Open(ctx, family)
			if err != nil {
				return nil, err
			}
			dump, err := tools.Save(ctx)
			return &snapshot{newRuleSet(dump), tools.NFT()}, err
		})
	}
	return k
}

// Prefetch starts to read a family's rules, so that the files can be read meanwhile.
func (k *Kernel) Prefetch(family services.Family) { go func() { _, _ = k.families[family]() }() }

// Explainer answers for one origin. It is for one goroutine.
type Explainer struct {
	kernel    *Kernel
	in        dataplane.Input
	host      *host
	origin    Origin
	container *container // nil unless the origin is another namespace
	unseen    map[services.Family][]string
}

// New looks at the host. Close the Explainer after use.
func New(kernel *Kernel, in dataplane.Input, origin Origin) (*Explainer, error) {
	site, err := dataplane.Survey(in)
	if err != nil {
		return nil, err
	}
	e := &Explainer{
		kernel: kernel, in: in, origin: origin, unseen: map[services.Family][]string{},
		host: &host{site, map[query]way{}, map[services.Protocol][]netip.AddrPort{}},
	}
	if origin.PID != 0 {
		e.container, err = openContainer(origin.PID)
	}
	return e, err
}

// Close lets go of the origin's namespace.
func (e *Explainer) Close() {
	if e.container != nil {
		e.container.close()
	}
}

// Explain follows new flows to a target.
func (e *Explainer) Explain(target Target) (*Flow, error) {
	family := services.FamilyOf(target.To.Addr())
	k, err := e.kernel.families[family]()
	if err != nil {
		return nil, err
	}
	w := e.newWalker(k.rules, target)
	ways := w.follow()
	flow := e.describe(w, ways)
	if slices.ContainsFunc(ways, func(p packet) bool { return p.sticky }) {
		// A probe asks the endpoints of other clients too.
		w = e.newWalker(k.rules, target)
		w.unbound = true
		flow.endpoints = e.describe(w, w.follow()).endpoints
	}
	if from := e.origin.Address; flow.Service != "" && e.container == nil && e.host.isRemotePod(from) && !e.host.isLocal(target.To.Addr()) {
		flow.Warnings = append(flow.Warnings, from.String()+" is a pod of another node, whose rules take its connections first: run this there")
	}
	if _, asked := e.unseen[family]; !asked {
		e.unseen[family] = e.unseenRules(family, k)
	}
	flow.Warnings = append(flow.Warnings, e.unseen[family]...)
	return flow, nil
}

func (e *Explainer) newWalker(rules *ruleSet, target Target) *walker {
	return &walker{rules: rules, host: e.host, client: e.clientFor(target.To.Addr()), target: target, futures: map[state]future{}}
}

// follow sends the client's packet on its way.
func (w *walker) follow() []packet {
	c := w.client
	start := packet{state: state{source: c.source, to: w.target.To, in: c.link, outcome: c.outcome}, share: 1, cause: c.cause}
	if !c.forwarded() {
		start.out = c.route.Interface
	}
	return w.walk(start)
}
