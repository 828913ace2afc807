package backend

import (
	"cmp"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Rules is what the rules of one family say, in no syntax. Both proxy modes lead
// from frontends through the same kinds of chain, so one walk serves both.
type Rules struct {
	Entries       map[services.Name][]Entry
	HealthPorts   map[services.Name]uint16
	Hairpins      map[netip.Addr]bool
	ServiceRanges []netip.Prefix
	// Chain reads a chain. One that is missing has no job.
	Chain func(name string) (Job, []Step)
}

// NewRules returns rules with no services.
func NewRules(chain func(name string) (Job, []Step)) *Rules {
	return &Rules{map[services.Name][]Entry{}, map[services.Name]uint16{}, map[netip.Addr]bool{}, nil, chain}
}

// Entry is the rule or element that takes a frontend's connections.
type Entry struct {
	plan.Socket
	Label    string
	External bool // it is no cluster IP
	Chain    string
	// Beside are chains of the same port that no frontend need lead to.
	Beside []string
	// Behind are the chains that source ranges would lead to, if they let anyone in.
	Behind []string
}

// Job is what a chain does for its service.
type Job uint8

// The jobs.
const (
	NoJob     Job = iota
	Balancer      // load balancer source ranges
	External      // the external traffic policy
	Pick          // picks one of all endpoints
	PickLocal     // picks one of this node's
	PickAmong     // goes on with some of those endpoints, or with one
	Allow         // allow_from
)

// Step is one rule of such a chain. The zero Step does nothing.
type Step struct {
	// Clients are those that it lets go on, unless it is for the host alone.
	Clients netip.Prefix
	Chance  float64
	Target  netip.AddrPort // with port zero for a range of ports
	Next    string
	Sticky  time.Duration
	Drop    bool
}

// Service reads a service back, or returns nil. Rules do not tell Draining, Own,
// Open, InRange or Insiders, nor a load balancer IP without source ranges from an
// external IP. A port's Cluster is nil where no rule picks among all endpoints.
func (r *Rules) Service(name services.Name) *plan.Service {
	entries := slices.Clone(r.Entries[name])
	if len(entries) == 0 {
		return nil
	}
	s := &plan.Service{Name: name, HealthPort: r.HealthPorts[name]}
	// Node ports come last.
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Or(b.Address.BitLen()-a.Address.BitLen(), a.Compare(b.Socket)) })
	for _, e := range entries {
		w := walk{Rules: r, service: s, seen: map[string]bool{}}
		w.read(e)
		addPort(s, w.port)
	}
	return s
}

// addPort joins the frontends of one port. A label may have been cut from a long name.
func addPort(s *plan.Service, p plan.Port) {
	f, best := p.Frontends[0], -1
	for i, other := range s.Ports {
		same := other.Frontends[0].First == f.First
		if f.Kind == plan.NodePort {
			same = best < 0 || slices.Equal(other.Cluster, p.Cluster) && other.Frontends[len(other.Frontends)-1].Kind != plan.NodePort
		}
		if same && other.Protocol == p.Protocol && other.Label == p.Label {
			best = i
		}
	}
	if best < 0 {
		s.Ports = append(s.Ports, p)
		return
	}
	port := &s.Ports[best]
	port.Frontends, port.Local = append(port.Frontends, f), cmp.Or(port.Local, p.Local)
	if port.Cluster == nil {
		port.Cluster, port.Hairpins = p.Cluster, append(port.Hairpins, p.Hairpins...)
	}
	if port.External == nil || f.Kind == plan.BalancerIP {
		port.External = p.External
	}
}

// walk follows the chains of one frontend.
type walk struct {
	*Rules
	service  *plan.Service
	port     plan.Port
	balancer *plan.Sources
	seen     map[string]bool
}

func (w *walk) read(e Entry) {
	w.port = plan.Port{Label: e.Label, Protocol: e.Protocol, Span: e.Last - e.First, Frontends: []plan.Frontend{{Socket: e.Socket}}}
	f := &w.port.Frontends[0]
	w.follow(e.Chain)
	for i := 0; w.balancer != nil && i < len(e.Behind); i++ {
		w.follow(e.Behind[i])
	}
	if w.port.Local != nil {
		f.Policy = services.PolicyLocal
	}
	for _, chain := range e.Beside {
		w.follow(chain)
	}
	switch {
	case !e.Address.IsValid():
		f.Kind = plan.NodePort
	case w.balancer != nil:
		f.Kind = plan.BalancerIP
	case e.External:
		f.Kind = plan.ExternalIP
	default:
		return
	}
	if w.balancer != nil && len(w.port.Cluster) == 0 {
		// Everyone goes on, to be refused.
		*w.balancer = nil
	}
	w.port.External = &plan.External{Policy: f.Policy, Balancer: w.balancer}
}

func (w *walk) follow(chain string) {
	if chain == "" || w.seen[chain] {
		return
	}
	w.seen[chain] = true
	job, steps := w.Chain(chain)
	switch job {
	case NoJob, PickAmong:
		return
	case External:
	case Allow:
		w.service.AllowFrom = clients(steps)
	case Balancer:
		w.balancer = clients(steps)
	case Pick:
		w.port.Cluster = w.targets(steps)
	case PickLocal:
		w.port.Local = &plan.Local{Targets: w.targets(steps), Drop: slices.ContainsFunc(steps, func(s Step) bool { return s.Drop })}
	}
	for _, step := range steps {
		w.follow(step.Next)
	}
}

func clients(steps []Step) *plan.Sources {
	var list plan.Sources
	for _, step := range steps {
		if step.Clients.IsValid() {
			list = append(list, step.Clients)
		}
	}
	return &list
}

// targets turns a run of chances back into the least whole weights.
func (w *walk) targets(steps []Step) []plan.Target {
	shares, most := map[netip.AddrPort]float64{}, 0.0
	w.share(shares, steps, 1)
	for _, share := range shares {
		most = max(most, share)
	}
	// Two ratios of weights up to maxWeight are further apart than tolerance, and the
	// kernel's 31-bit chances are closer.
	const maxWeight, tolerance = 1000, 4e-4
	addresses, scale := slices.SortedFunc(maps.Keys(shares), netip.AddrPort.Compare), 1.0
	uneven := func(a netip.AddrPort) bool { return math.Abs(math.Remainder(shares[a]/most*scale, 1)) > tolerance }
	for scale < maxWeight && slices.ContainsFunc(addresses, uneven) {
		scale++
	}
	list := make([]plan.Target, len(addresses))
	for i, a := range addresses {
		list[i] = plan.Target{Address: a, Weight: max(1, int(math.Round(shares[a]/most*scale)))}
		if w.Hairpins[a.Addr()] {
			w.port.Hairpins = append(w.port.Hairpins, a.Addr())
		}
	}
	return list
}

func (w *walk) share(shares map[netip.AddrPort]float64, steps []Step, left float64) {
	for _, step := range steps {
		w.service.Sticky = cmp.Or(w.service.Sticky, step.Sticky)
		taken := left * step.Chance
		if taken <= 0 {
			continue
		}
		if to := step.Target; to.IsValid() {
			shares[netip.AddrPortFrom(to.Addr(), cmp.Or(to.Port(), w.port.Frontends[0].First))] += taken
		} else if job, below := w.Chain(step.Next); job == PickAmong {
			w.share(shares, below, taken)
		} else {
			continue
		}
		left -= taken
	}
}
