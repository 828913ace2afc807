package explain

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"stillproxy/internal/announce"
	"stillproxy/internal/conditions"
	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/inspect/trace"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

// JudgeOutsiders adds to each probe of an external address or node port what outside
// clients meet. No probe can stand for them: it takes other rules and links.
// held lists the addresses that the daemon announces.
func (e *Explainer) JudgeOutsiders(ctx context.Context, flows []*Flow, held []netip.Addr) error {
	var whole [2]bool
	lostReplies := sync.OnceValue(func() []conditions.Condition {
		standIns := doctor.StandIns(e.host.Host)
		found, _ := doctor.LostReplies(ctx, e.host.Host, e.in, held, func(r doctor.Return) []netip.Addr {
			isEndpoint := func(at netip.AddrPort) bool { return at.Addr() == r.Endpoint }
			if !slices.ContainsFunc(flows, func(f *Flow) bool { return slices.ContainsFunc(f.endpoints, isEndpoint) }) {
				return nil
			}
			return standIns(r)
		})
		return found
	})
	for _, f := range flows {
		at := e.find(f.target)
		if at.service == nil || at.Kind == plan.ClusterIP || f.Probe.Fault != "" {
			continue
		}
		family := services.FamilyOf(f.Destination.Addr())
		rules, err := e.kernel[family]()
		if err != nil {
			return err
		}
		if !whole[family] {
			whole[family] = true
			readEveryTable(ctx, rules)
		}
		fault, text, err := e.judgeOutsiders(f.target, rules, held)
		if err != nil {
			return err
		}
		if fault == "" && !at.service.SourceAddress.IsNode() {
			lost := lostReplies()
			if i := slices.IndexFunc(lost, func(c conditions.Condition) bool { return c.Service == f.Service }); i >= 0 {
				fault, text = FaultPath, lost[i].Message
			}
		}
		f.Probe.Outside = text
		if fault != "" {
			f.Probe.Fault, f.Probe.Finding = fault, "it fails from outside, whatever this probe met: "+text
		}
	}
	return nil
}

// readEveryTable adds what can be read. The flow already warns of these tables.
func readEveryTable(ctx context.Context, rules *tracer.Ruleset) {
	if t := rules.Tables; rules.Unread == nil && (rules.NFT && t.AnyLegacy || !rules.NFT && len(t.NFT) > 0) {
		_, _ = rules.ReadOther(ctx)
	}
	for _, name := range rules.Tables.Native {
		_ = rules.ReadNative(name)
	}
}

func (e *Explainer) judgeOutsiders(to tracer.Target, rules *tracer.Ruleset, held []netip.Addr) (Fault, string, error) {
	addr := to.To.Addr()
	family := services.FamilyOf(addr)
	lan, out := e.host.LANOf(addr, e.in.Settings.Announce), e.host.Hop(route.FarAway[family]).Link
	link := cmp.Or(lan, out)
	elsewhere := "this host does not announce " + addr.String() + ": run this on the machine that does"
	switch {
	case link == nil:
		return FaultPath, addr.String() + " is on no LAN of this host, which has no default route either", nil
	case !link.Has(unix.IFF_LOWER_UP):
		return FaultPath, link.Name + " is down, or has no carrier", nil
	case lan != nil && !e.host.IsLocal(addr) && !slices.Contains(held, addr):
		silent, err := announce.Unanswered([]netip.Addr{addr})
		if len(silent) > 0 {
			return FaultPath, "no machine on " + lan.Name + " answers ARP or neighbour discovery for " + addr.String(), err
		}
		return "", elsewhere, err
	case slices.Contains(e.in.Floating, addr) && !e.host.IsLocal(addr) && !slices.Contains(held, addr):
		return "", elsewhere, nil
	}
	// The zero subnet is for a client behind the router.
	subnets := slices.DeleteFunc(slices.Clone(family.Ranges(link.Addresses)), netip.Prefix.IsSingleIP)
	text := "the rules and routes let a client on " + link.Name + " through"
	for _, subnet := range append(subnets[:min(len(subnets), 1)], netip.Prefix{}) {
		w := &walk{Walk: tracer.Walk{Target: to, Client: e.host.Outsider(link, subnet, addr)}, host: e.host, rules: rules}
		exists := subnet.IsValid() || link == out
		if !exists && out != nil {
			_, exists = e.host.RouterOn(link, family, trace.ReversePathDrops())
		}
		for _, p := range w.Follow(e.host, rules) {
			by := p.Decision()
			stopped := w.Client.Name + " is " + outcomeWords[p.Outcome] + ": " + cmp.Or(p.Cause, w.causeOf(&p))
			switch {
			case p.Strays() != "":
				text = "the reply to " + w.Client.Name + " leaves by " + p.Strays() + ", where a router or firewall may drop it"
			case p.Outcome == tracer.Delivered:
			case by != nil && (by.Chain.Role == render.RoleAllow || by.Chain.Role == render.RoleFirewall):
				text = "the service admits only some clients: --from judges one"
			case p.Outcome == tracer.Unknown || !p.Certain():
				text = "the rules cannot be judged for " + w.Client.Name
			case !exists:
				text = "if there is one, " + stopped
			case by != nil:
				return FaultService, stopped, nil
			default:
				return FaultPath, stopped, nil
			}
		}
	}
	return "", text, nil
}
