package doctor

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// The causes that Blame finds.
var (
	ConnectionsDropped = conditions.Define("connections-dropped", conditions.LosesTraffic)
	PathSilent         = conditions.Define("path-silent", conditions.LosesTraffic)
)

// Failure is a kind of TCP connection that has really gone unanswered.
type Failure struct {
	Clients           []netip.Addr
	Dialled, Endpoint netip.AddrPort // The endpoint may be unknown.
	// Sent means that it left this host, and Dark that no connection to its service port is answered.
	Sent, Dark bool
}

// Cause is what this host, or its way to others, does to a Failure.
type Cause struct {
	conditions.Condition
	// Outsiders means that clients on other machines meet it.
	Outsiders bool
}

// Blame returns a cause for each failure. It is zero where the fault may lie with
// the application or a network policy. Blame may send probes, and wait for them.
func Blame(ctx context.Context, host *dataplane.Host, in dataplane.Input, failures []Failure) (causes []Cause, waited time.Duration) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	b := blamer{exam: gather(ctx, host, Subject{Input: in, Kernel: tracer.NewKernel(ctx)}), silent: map[passage]string{}}
	for _, f := range failures {
		cause := b.follow(f)
		if cause.Code == "" && f.Sent && f.Dark {
			if text := b.silence(f.Endpoint.Addr()); text != "" {
				cause = Cause{PathSilent.New(`%s: run "stillproxy doctor"`, text), true}
			}
		}
		causes = append(causes, cause)
	}
	return causes, b.waited
}

type blamer struct {
	*exam
	silent map[passage]string
	flows  map[netip.AddrPort]int // in conntrack, by endpoint
	waited time.Duration          // for probes
}

// follow has the tracer take the connection through the host, from each of its clients.
func (b *blamer) follow(f Failure) (cause Cause) {
	rules := b.rules[services.FamilyOf(f.Dialled.Addr())].Ruleset
	if rules == nil {
		return cause
	}
	for _, from := range f.Clients {
		l := &leg{optional: b.host.IsPrivate(from)}
		l.Target, l.Unbound = tracer.Target{To: f.Dialled, Protocol: services.TCP}, true
		l.Client = b.host.Client(from, f.Dialled.Addr())
		outsider := l.Client.Forwarded() && !b.host.IsPod(from)
		if l.Client.Forwarded() {
			// It stands for all of its kind, as a rule that shuts out only some clients is meant.
			l.Client.Group = b.host.MainRoute(from).Range
		}
		for _, way := range l.Follow(b.host, rules) {
			if f.Endpoint.IsValid() && way.Translated() && way.To != f.Endpoint {
				continue
			}
			if text := b.fault(f, l, &way); text != "" && !cause.Outsiders {
				cause = Cause{ConnectionsDropped.New("%s", text), outsider}
			}
		}
	}
	return cause
}

// fault says what is certainly wrong with one way of a connection, if anything is.
func (b *blamer) fault(f Failure, l *leg, way *tracer.Packet) string {
	s, stopped := b.stopOf(l, way)
	passes := way.Outcome == tracer.Delivered && len(l.Doubts) == 0
	switch {
	case stopped && (!way.Certain() || !s.matters() || s.singlesOut()):
	case stopped && s.rule != nil && !f.Dark && !b.losesConnections(s):
		// The service has its clients, and the firewall keeps outsiders away.
	case stopped && s.rule != nil:
		return fmt.Sprintf(`%s stops connections to services, by %s: run "stillproxy doctor"`, s.rule.Chain.Table.Program, s.rule)
	case stopped && b.host.IsPod(way.To.Addr()) && b.host.Blackhole(way.To.Addr()).IsValid():
		// That is where Calico sends packets for a pod that has ended.
	case stopped && (f.Dark || way.Misroute != nil && way.Misroute.Sysctl != ""):
		// While others get through, a missing route may be that of a dead node.
		return "connections to services fail: " + way.Cause
	case passes && !f.Sent && way.Masqueraded && b.flowsTo(way.To) > portsNearlyGone:
		return fmt.Sprintf("connections to %s fail, as all source ports to it are in use: add endpoints, or have clients reuse connections", way.To)
	case passes && f.Sent && way.LeaksPodAddress() && (f.Dark || b.manyPods(f.Clients)) && b.accepts(way.To):
		return fmt.Sprintf("%s answers this node but not its pods, whose addresses leave by %s with no masquerading: "+
			"restart the network plug-in to restore its rule, or set masquerade_all = true", way.To, way.Out)
	}
	return ""
}

// portsNearlyGone is where the kernel, which tries only some of the 64,512 ports, may begin to find none.
const portsNearlyGone = 50_000

func (b *blamer) flowsTo(endpoint netip.AddrPort) int {
	if b.flows == nil {
		b.flows = map[netip.AddrPort]int{}
		for _, family := range b.served {
			_ = netfilter.EachFlow(family, func(c services.Flow) { b.flows[c.Target]++ })
		}
	}
	return b.flows[endpoint]
}

func (b *blamer) manyPods(clients []netip.Addr) bool {
	return len(slices.DeleteFunc(slices.Clone(clients), func(a netip.Addr) bool { return !b.host.IsPod(a) })) > 1
}

// maxWait bounds the time that one run gives to endpoints that answer nobody.
const maxWait = 2 * time.Second

// accepts reports whether an endpoint takes a connection from this host itself.
func (b *blamer) accepts(endpoint netip.AddrPort) bool {
	if b.waited > maxWait {
		return false
	}
	began := time.Now()
	conn, err := (&net.Dialer{Timeout: probeWait / probeRounds}).DialContext(b.ctx, "tcp", endpoint.String())
	b.waited += time.Since(began)
	return err == nil && conn.Close() == nil
}
