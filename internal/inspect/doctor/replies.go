package doctor

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// RepliesBypass is the code for endpoints that answer this node, but send the replies to a service's
// source_address elsewhere. It is the service's and not the node's, as a fail-over would not help.
var RepliesBypass = conditions.Define("replies-bypass-node", conditions.LosesTraffic)

// maxReturns bounds the ways back that one run probes.
const maxReturns = 64

// A Return is the way from an endpoint back to an address of a source_address list or, with no Source, to clients.
type Return struct{ Endpoint, Source netip.Addr }

// Witnesses returns the source addresses that must all go unanswered to prove a Return lost. With none, it is not probed.
type Witnesses func(Return) []netip.Addr

func checkReplies(e *exam) {
	daemon := cmp.Or(e.Daemon, &control.Report{})
	found := slices.DeleteFunc(slices.Clone(daemon.Problems), func(c conditions.Condition) bool { return c.Code != RepliesBypass })
	if len(found) == 0 {
		found, _ = e.lostReplies(daemon.Announced, StandIns(e.host.Host))
	}
	for _, c := range found {
		var advice string
		c.Message, advice, _ = strings.Cut(c.Message, ": ")
		e.found(fix{text: advice, code: c.Code}, "%v", c)
	}
}

// StandIns returns witnesses that need no client to have failed. For a client, an address stands in that
// is nobody's. As a server may route only its clients' networks to this node, one that it has served is tried next.
func StandIns(host *dataplane.Host) Witnesses {
	served := sync.OnceValue(func() map[netip.Addr][]netip.Addr {
		clients := map[netip.Addr][]netip.Addr{}
		for _, family := range services.Families() {
			_ = netfilter.EachFlow(family, func(f services.Flow) {
				if f.Accepted && f.Target != f.Dialled && f.Source == f.Client.Addr() && !slices.Contains(host.Locality.Addresses, f.Source) {
					clients[f.Target.Addr()] = []netip.Addr{f.Source}
				}
			})
		}
		return clients
	})
	return func(r Return) []netip.Addr {
		if r.Source.IsValid() {
			return []netip.Addr{r.Source}
		}
		return append([]netip.Addr{route.FarAway[services.FamilyOf(r.Endpoint)]}, served()[r.Endpoint]...)
	}
}

// LostReplies probes the ways back that have witnesses, and returns those that are lost, also as
// conditions. held lists the floating addresses that this node announces. It takes a few seconds.
func LostReplies(
	ctx context.Context, host *dataplane.Host, in dataplane.Input, held []netip.Addr, witnesses Witnesses,
) ([]conditions.Condition, map[Return]bool) {
	return gather(ctx, host, Subject{Input: in}).lostReplies(held, witnesses)
}

func (e *exam) lostReplies(held []netip.Addr, witnesses Witnesses) (found []conditions.Condition, lost map[Return]bool) {
	var probes sync.WaitGroup
	verdicts := map[Return]*bool{}
	for _, s := range e.Catalog.Services() {
		for r, to := range e.returns(s, held) {
			if from := witnesses(r); len(from) > 0 && verdicts[r] == nil && len(verdicts) < maxReturns {
				verdict, own := new(false), e.host.Hop(r.Endpoint).Source
				verdicts[r] = verdict
				answers := func(from netip.Addr) bool { return e.comesBack(from, to) }
				// The node asks first and last, as an endpoint may stop or start meanwhile.
				probes.Go(func() { *verdict = answers(own) && !slices.ContainsFunc(from, answers) && answers(own) })
			}
		}
	}
	probes.Wait()
	lost = map[Return]bool{}
	for _, s := range e.Catalog.Services() {
		var endpoints, sources []netip.Addr
		for r := range e.returns(s, held) {
			if verdicts[r] != nil && *verdicts[r] {
				lost[r], endpoints, sources = true, append(endpoints, r.Endpoint), append(sources, r.Source)
			}
		}
		if len(endpoints) > 0 {
			found = append(found, e.bypass(s, sortedSet(endpoints), sortedSet(sources)))
		}
	}
	return found, lost
}

func sortedSet(list []netip.Addr) []netip.Addr {
	slices.SortFunc(list, netip.Addr.Compare)
	return slices.Compact(list)
}

// returns lists the ways back that a service needs to lead to this node now, each with a port to probe.
func (e *exam) returns(s *services.Service, held []netip.Addr) map[Return]netip.AddrPort {
	if s.SourceAddress.IsNode() {
		return nil
	}
	all := map[Return]netip.AddrPort{}
	for _, p := range e.plans {
		planned := p.Service(s)
		for i := 0; planned != nil && i < len(planned.Ports); i++ {
			port := &planned.Ports[i]
			targets := port.Cluster
			if s.ExternalPolicy == services.PolicyLocal && port.Local != nil {
				targets = port.Local.Targets
			}
			for _, source := range e.sourcesAt(port.Frontends, held) {
				for _, t := range targets {
					r := Return{t.Address.Addr(), source}
					// For the other protocols, a reset from the TCP port of that number will do.
					if !e.owns(r.Endpoint) && (!all[r].IsValid() || port.Protocol == services.TCP) {
						all[r] = t.Address
					}
				}
			}
		}
	}
	return all
}

// sourcesAt returns the sources that this node gives outside clients, with the zero address for their own.
// A standby gives none, and no reply should come to it.
func (e *exam) sourcesAt(frontends []plan.Frontend, held []netip.Addr) (sources []netip.Addr) {
	for _, f := range frontends {
		// An address that a router brings, and a node port, may be in use at any node but a standby.
		here := len(e.Settings.Announce.Peers) == 0 || len(held) > 0
		if services.InSorted(e.Floating, f.Address) {
			here = slices.Contains(held, f.Address)
		} else if f.Kind != plan.NodePort && e.host.LANOf(f.Address, e.Settings.Announce) != nil {
			here = e.owns(f.Address)
		}
		switch {
		case !here || f.Source == nil:
		case len(f.Source.Pool) > 0:
			sources = append(sources, f.Source.Pool...)
		case f.Source.Host: // Or else a list has no address for this node.
			return []netip.Addr{{}}
		}
	}
	return sources
}

// bypass words the condition as "cause: fix".
func (e *exam) bypass(s *services.Service, endpoints, sources []netip.Addr) conditions.Condition {
	const cause = "replies from %s to %s do not come back through this node, though its own probes are answered: %s"
	to, fix := screen.Some(sources, 3), "list that under addresses in [announce], or route it to this node"
	if s.SourceAddress.Client {
		var gateways []netip.Addr
		for _, addr := range endpoints {
			gateways = append(gateways, e.gatewayOf(s, addr))
		}
		to = "clients"
		fix = fmt.Sprintf(`make %s the servers' default gateway, or set source_address = "node"`, screen.Some(sortedSet(gateways), 2))
	}
	return s.Condition(RepliesBypass, services.KeySourceAddress, cause, screen.Some(endpoints, 3), to, fix)
}

// gatewayOf returns the address of this node by which an endpoint should send: one that floats, if there is one.
func (e *exam) gatewayOf(s *services.Service, endpoint netip.Addr) netip.Addr {
	hop := e.host.Hop(endpoint)
	for _, addr := range slices.Concat(e.Settings.Announce.Together...) {
		if addr.Is4() == endpoint.Is4() && e.host.Hop(addr).Link == hop.Link && !slices.Contains(s.ExternalIPs, addr) {
			return addr
		}
	}
	return hop.Source
}

// comesBack sends a SYN from any address, and reports whether an answer passed this host. In doubt it says
// yes. Only conntrack can tell, as an answer to another's address is routed on and reaches no socket.
func (e *exam) comesBack(from netip.Addr, to netip.AddrPort) bool {
	source := netip.AddrPortFrom(from, 61000+rand.N[uint16](4000)) // above the ports that Linux gives clients
	dialer := net.Dialer{Timeout: probeWait, LocalAddr: net.TCPAddrFromAddrPort(source)}
	dialer.Control = func(_, _ string, raw syscall.RawConn) error {
		// This holds for IPv6 too. If it fails, so does the bind.
		return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1) })
	}
	if conn, err := dialer.DialContext(e.ctx, "tcp", to.String()); err == nil {
		return conn.Close() == nil
	}
	socket, err := netfilter.Open()
	if err != nil {
		return true
	}
	defer socket.Close()
	flow, _ := socket.FindTCP(source, to)
	return !flow.Unanswered
}
