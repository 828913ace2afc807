package explain

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"stillproxy/internal/inspect/trace"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

const (
	probesAtOnce = 32
	// probeRounds times the time-out of one probe bounds them all.
	probeRounds = 5
	// The rules pick at random, so it takes several connections to meet a fault on one way.
	triesPerEndpoint, maxTries = 8, 24
	maxProbedEndpoints         = 256
)

// Reply is what one probe met.
type Reply string

// The replies.
const (
	ReplyOK          Reply = "ok"
	ReplyRefused     Reply = "refused"
	ReplyTimeout     Reply = "timeout"
	ReplyUnreachable Reply = "unreachable"
	// ReplySilent is a time-out in UDP, where a sound server may say nothing.
	ReplySilent Reply = "silent"
	// ReplyBlocked is an endpoint that this host lets the client reach only through the service.
	ReplyBlocked Reply = "blocked"
	ReplySkipped Reply = "skipped"
)

func (r Reply) failed() bool { return r == ReplyRefused || r == ReplyTimeout || r == ReplyUnreachable }

// Probe is what real connections met.
type Probe struct {
	// Service counts the replies to connections to the connection's own address.
	Service   map[Reply]int   `json:"service"`
	Endpoints []EndpointProbe `json:"endpoints"`
	// Drops is what the kernel dropped of them on this host, where it tells.
	Drops []string `json:"drops,omitempty"`
	// Outside says what a client outside this host meets, at an external address or a node port.
	Outside string `json:"outside,omitempty"`
	// Fault is empty where nothing is known to fail.
	Fault   Fault  `json:"fault,omitempty"`
	Finding string `json:"finding"`
}

// EndpointProbe is one connection straight to an endpoint.
type EndpointProbe struct {
	Endpoint netip.AddrPort `json:"endpoint"`
	Reply    Reply          `json:"reply"`
}

// A job is one connection.
type job struct {
	tracer.Target
	reply  *Reply
	direct bool
}

// CanProbe reports whether this machine can send packets as the origin.
func (e *Explainer) CanProbe() bool {
	return e.container != nil || !e.origin.Address.IsValid() || e.host.IsLocal(e.origin.Address)
}

// Probe connects to each connection's address and to its endpoints, and adds what it met to the connection.
func (e *Explainer) Probe(ctx context.Context, flows []*Flow, timeout time.Duration) error {
	var first, rest []job
	var filter trace.Filter
	tries := make([][]Reply, len(flows))
	for i, f := range flows {
		f.Probe = &Probe{Service: map[Reply]int{}, Endpoints: make([]EndpointProbe, len(f.endpoints))}
		tries[i] = make([]Reply, 1)
		if len(f.Paths) > 1 {
			tries[i] = make([]Reply, min(triesPerEndpoint*len(f.Paths), maxTries))
		}
		first = append(first, job{f.target, &tries[i][0], false})
		for j, endpoint := range f.endpoints {
			direct, probe := tracer.Target{To: endpoint, Protocol: f.target.Protocol}, &f.Probe.Endpoints[j]
			probe.Endpoint = endpoint
			switch {
			case j >= maxProbedEndpoints:
				probe.Reply = ReplySkipped
			case e.blocks(direct):
				probe.Reply = ReplyBlocked
			default:
				rest = append(rest, job{direct, &probe.Reply, true})
			}
		}
		for j := range tries[i][1:] {
			rest = append(rest, job{f.target, &tries[i][j+1], false})
		}
	}
	jobs := slices.Concat(first, rest)
	for _, j := range jobs {
		t := trace.Target{Protocol: j.Protocol, Address: j.To.Addr(), First: j.To.Port(), Last: j.To.Port()}
		if !slices.Contains(filter.Targets, t) {
			filter.Targets = append(filter.Targets, t)
		}
	}
	var err error
	traced := trace.During(ctx, filter, probeRounds*timeout+time.Second, func() { err = e.connectAll(ctx, jobs, timeout) })
	if err != nil {
		return err
	}
	for i, f := range flows {
		for _, reply := range tries[i] {
			f.Probe.Service[reply]++
		}
		f.Probe.Fault, f.Probe.Finding = f.diagnose()
		f.addTrace(traced)
	}
	return nil
}

// addTrace takes the client's connections through the service. The kernel has
// the last word: a rule that could not be judged may be the one that drops.
func (f *Flow) addTrace(traced []*trace.Connection) {
	p, hint := f.Probe, ""
	for _, c := range traced {
		if c.Protocol == f.Protocol && c.Request.To == f.Destination && c.Request.From.Addr() == f.Source {
			hint = cmp.Or(hint, c.Hint)
			if c.Cause() != "" && !slices.Contains(p.Drops, c.Cause()) {
				p.Drops = append(p.Drops, c.Cause())
			}
		}
	}
	switch {
	case len(p.Drops) == 0 && p.Fault == FaultPath && hint != "":
		p.Finding += ". From the trace: " + hint
	case len(p.Drops) == 0:
	case p.Fault == FaultPath || p.Fault == "" && p.Service[ReplySilent] > 0:
		p.Fault, p.Finding = FaultPath, "the path fails on this host: "+p.Drops[0]
	case p.Fault == "":
		// No fault, as firewalls also drop what comes late to a closed connection.
		p.Finding += ", but then " + p.Drops[0]
	}
}

func (e *Explainer) connectAll(ctx context.Context, jobs []job, timeout time.Duration) error {
	lastStart := time.Now().Add((probeRounds - 1) * timeout)
	var group errgroup.Group
	group.SetLimit(probesAtOnce)
	for _, j := range jobs {
		*j.reply = ReplySkipped
		group.Go(func() error {
			if j.Protocol == services.SCTP || time.Now().After(lastStart) {
				return nil
			}
			var err error
			entered := e.container.Do(func() { *j.reply, err = connect(ctx, e.origin.Address, j.Target, j.direct, timeout) })
			return errors.Join(entered, err)
		})
	}
	return group.Wait()
}

// blocks reports whether a firewall of this host stops a direct connection. It
// may well let the service's traffic by, so the probe would prove nothing.
func (e *Explainer) blocks(direct tracer.Target) bool {
	w, err := e.follow(direct, false)
	return err == nil && !slices.ContainsFunc(w.ways, func(p tracer.Packet) bool {
		return p.EndedBy == nil && p.Outcome != tracer.Dropped || p.Outcome == tracer.Unknown
	})
}

// connect returns an error only for a fault of the probe itself.
func connect(ctx context.Context, from netip.Addr, target tracer.Target, direct bool, timeout time.Duration) (Reply, error) {
	dialer := net.Dialer{Timeout: timeout}
	if source := netip.AddrPortFrom(from, 0); from.IsValid() && target.Protocol == services.UDP {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(source)
	} else if from.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(source)
	}
	var queue netfilter.ErrorQueue
	defer queue.Close()
	if direct {
		dialer.Control = queue.Control
	}
	conn, err := dialer.DialContext(ctx, target.Protocol.String(), target.To.String())
	if err == nil {
		defer conn.Close()
		if target.Protocol == services.UDP {
			err = exchange(conn, timeout)
		}
	}
	// An endpoint's own refusal is a reset in TCP, and in UDP comes from its address.
	icmp, sender := queue.Read()
	byFirewall := icmp != "" && (target.Protocol == services.TCP || sender != target.To.Addr())
	switch {
	case err == nil:
		return ReplyOK, nil
	case errors.Is(err, unix.ECONNREFUSED) && byFirewall:
		return ReplyUnreachable, nil
	case errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ECONNRESET):
		return ReplyRefused, nil
	case os.IsTimeout(err) && target.Protocol == services.UDP:
		return ReplySilent, nil
	case os.IsTimeout(err) || errors.Is(err, unix.EPERM):
		return ReplyTimeout, nil
	case errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE):
		return ReplySkipped, err
	}
	return ReplyUnreachable, nil
}

// exchange sends a DNS query, whatever the port: most UDP services that answer
// a stranger at all are name servers, and to the rest it is a few odd bytes.
func exchange(conn net.Conn, timeout time.Duration) error {
	query := new(dns.Msg).SetQuestion(".", dns.TypeNS)
	query.RecursionDesired = false
	datagram, err := query.Pack()
	if err == nil {
		err = conn.SetDeadline(time.Now().Add(timeout))
	}
	if err == nil {
		_, err = conn.Write(datagram)
	}
	// A rule of the sender's own fails the send, and only the ICMP error that may
	// follow tells a refusal from a drop.
	if err == nil || errors.Is(err, unix.EPERM) {
		if _, heard := conn.Read(make([]byte, 1)); err == nil || !os.IsTimeout(heard) {
			err = heard
		}
	}
	return err
}
