package doctor

import (
	"context"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/plan"
	"stillproxy/route"
	"stillproxy/services"
)

// exam is one run of the checks, and the facts that several of them need.
type exam struct {
	Subject
	ctx context.Context
	// machine is the root directory, for what belongs to the whole machine.
	machine fs.FS

	host   *tracer.Host
	plans  [2]*plan.Plan
	served []services.Family // those with something to serve
	rules  [2]familyRules
	walked func() walked
	// overlaps are the host's own subnets in a service range.
	overlaps []route.Overlap
	// drifted means that the rules check has asked for a sync.
	drifted bool
	// watching means that the daemon runs the check. It then sends no packet, and finds only what is certain.
	watching bool

	check  string
	report Report
}

// familyRules is what the kernel holds in one family.
type familyRules struct {
	*tracer.Ruleset // nil with err
	// other is the iptables variant that we do not use, if it has rules.
	other *tracer.Ruleset
	// unread holds why other programs' nftables tables could not be read.
	unread        map[string]error
	err, otherErr error
}

// readRules reads everyone's tables into one rule set.
func (e *exam) readRules(family services.Family) (r familyRules) {
	if e.Kernel[family] == nil {
		return r
	}
	if r.Ruleset, r.err = e.Kernel[family](); r.err != nil || !e.Needs(family) {
		return r
	} else if r.Unread != nil && (!e.native() || iptables.InUse(family)) {
		// nftables mode needs iptables only to get past its firewall.
		return familyRules{err: r.Unread}
	}
	tables := r.Tables
	if r.Unread == nil && (r.NFT && tables.AnyLegacy || !r.NFT && len(tables.NFT) > 0) {
		r.other, r.otherErr = r.ReadOther(e.ctx)
	}
	r.unread = map[string]error{}
	for _, name := range slices.DeleteFunc(slices.Clone(tables.Native), isKubeProxyTable) {
		r.unread[name] = r.ReadNative(name)
	}
	return r
}

func gather(ctx context.Context, host *dataplane.Host, subject Subject) *exam {
	e := &exam{Subject: subject, ctx: ctx, machine: os.DirFS("/"), report: Report{Findings: []Finding{}, Notes: []Note{}}}
	e.host, e.walked, e.overlaps = tracer.NewHost(host), sync.OnceValue(e.walkLegs), subnetOverlaps(host.Net)
	for _, family := range services.Families() {
		if e.Needs(family) {
			e.served = append(e.served, family)
		}
		e.plans[family], e.rules[family] = host.Plan(family, e.Input), e.readRules(family)
	}
	return e
}

// wayOut returns the way of the host's packets to the rest of the world.
func (e *exam) wayOut(family services.Family) route.Hop { return e.host.Hop(route.FarAway[family]) }

func (e *exam) native() bool { return e.Settings.ProxyMode == config.NFTables }

func subnetOverlaps(host *route.Host) []route.Overlap {
	return slices.DeleteFunc(host.Overlaps(), func(o route.Overlap) bool { return o.Routed })
}

func firstIn(r netip.Prefix) netip.Addr {
	if r.IsSingleIP() {
		return r.Addr()
	}
	return r.Masked().Addr().Next()
}

// eachEndpoint visits the endpoints to which the rules may send a connection.
func (e *exam) eachEndpoint(visit func(*services.Service, *services.Endpoint)) {
	for _, s := range e.Catalog.Services() {
		if e.watching {
			for _, endpoint := range e.inUse(s) {
				visit(s, endpoint)
			}
			continue
		}
		for i := range s.Endpoints {
			endpoint := &s.Endpoints[i]
			if endpoint.State != services.Down && s.ProxiedIn(services.FamilyOf(endpoint.Address)) {
				visit(s, endpoint)
			}
		}
	}
}

// speaks reports whether the host has an address in the family. One that has
// none may still be handed a dual-stack cluster's services.
func (e *exam) speaks(family services.Family) bool {
	return slices.ContainsFunc(e.host.Locality.Addresses, family.Has)
}

func (e *exam) owns(addr netip.Addr) bool { return slices.Contains(e.host.Locality.Addresses, addr) }

func (e *exam) machineText(path string) (string, bool) {
	text, err := fs.ReadFile(e.machine, path)
	return strings.TrimSpace(string(text)), err == nil
}

func (e *exam) machineNumber(path string) (int, bool) {
	text, _ := e.machineText(path)
	n, err := strconv.Atoi(text)
	return n, err == nil
}
