package nftables

import (
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

const (
	// maxComment is nft's limit.
	maxComment = 128
	// A chain picks among this many endpoints. More are split over further chains.
	maxChoices = 32
	// Each frontend of an ordinary port repeats its endpoints. More share a chain.
	maxFrontends = 8
)

// portWriter adds one port of a service to a table.
type portWriter struct {
	*table
	service *plan.Service
	port    *plan.Port
}

func (t *table) addService(s *plan.Service) {
	if s == nil {
		return
	}
	if n := s.HealthPort; n != 0 {
		t.objects[elementKey(setHealthPorts, socketKey(plan.Socket{First: n}))] = backend.Object{Comment: s.Name.String()}
	}
	for i := range s.Ports {
		w := portWriter{t, s, &s.Ports[i]}
		for _, f := range w.port.Frontends {
			w.addFrontend(f)
		}
		w.addHairpins()
	}
}

func (w portWriter) addFrontend(f plan.Frontend) {
	sp, k := spaceOf(f), socketKey(f.Socket)
	put := func(set, data, comment string) {
		w.objects[elementKey(set, k)] = backend.Object{Text: data, Comment: comment, Owner: w.service.Name}
	}
	switch {
	case f.Source != nil:
		put(sp.sources(), w.sourceChain(f.Source), "")
	case f.Kind == plan.ClusterIP && f.InRange:
	case f.Kind == plan.ClusterIP:
		put(sp.sources(), chainSNATCluster, "")
	case f.Policy == services.PolicyLocal:
		put(sp.sources(), chainSNATHost, "")
	default:
		put(sp.sources(), chainSNATAll, "")
	}
	comment := w.service.Name.String()
	if label := w.port.Label; label != "" && len(comment)+len(label) < maxComment {
		comment += ":" + label
	}
	if !w.ordinary(f) {
		put(sp.chains(), w.entry(f), comment)
		return
	}
	put(sp.ordinary(), "", comment)
	for i, t := range w.port.Cluster {
		put(sp.slot(i), targetData(t.Address), "")
	}
}

// ordinary reports whether all that the frontend does is to pick evenly among a few endpoints.
func (w portWriter) ordinary(f plan.Frontend) bool {
	targets := w.port.Cluster
	sticky := w.service.Sticky > 0 && len(targets) > 0
	random := w.service.Balance == services.BalanceRandom || len(targets) < 2
	return w.port.Span == 0 && random && !sticky && w.service.AllowFrom == nil && f.Policy == services.PolicyCluster &&
		!w.limited(f) && !w.port.OnlySYN && len(targets) <= slots && len(w.port.Frontends) <= maxFrontends &&
		!slices.ContainsFunc(targets, func(t plan.Target) bool { return t.Weight != targets[0].Weight })
}

// limited reports whether source ranges apply. A port with no endpoint refuses everyone.
func (w portWriter) limited(f plan.Frontend) bool {
	return f.Kind == plan.BalancerIP && w.port.External.Balancer != nil && len(w.port.Cluster) > 0
}

// name is such as "pick/shop/web/tcp/http".
func (w portWriter) name(job string) string {
	return strings.TrimSuffix(strings.Join([]string{job, w.service.Name.String(), w.port.Protocol.String(), w.port.Label}, "/"), "/")
}

// once returns the name of a chain, which fill has then made.
func (w portWriter) once(name string, fill func(name string)) string {
	if w.chains[name] == nil {
		c := w.add(name)
		c.owner = w.service.Name
		if w.port.Span > 0 {
			c.rangePort = w.port.Frontends[0].First
		}
		fill(name)
	}
	return name
}

// entry returns the chain that a frontend's connections go to.
func (w portWriter) entry(f plan.Frontend) string {
	var next string
	switch {
	case f.Policy == services.PolicyCluster:
		next = w.pickAny()
	case f.Kind == plan.ClusterIP:
		next = w.pickLocal()
	default:
		next = w.once(w.name("external"), func(name string) {
			w.add(name, fromHost, goTo(w.pickAny()))
			for _, pods := range w.port.External.Insiders {
				w.add(name, w.source().in(pods), goTo(w.pickAny()))
			}
			w.add(name, goTo(w.pickLocal()))
		})
	}
	if !w.limited(f) {
		return next
	}
	return w.once(w.name("balancer"), func(name string) {
		for _, clients := range *w.port.External.Balancer {
			w.add(name, w.source().in(clients), goTo(next))
		}
		w.add(name, drop)
	})
}

func (w portWriter) pickAny() string { return w.pick("pick", w.port.Cluster, goTo(chainRefuse)) }

func (w portWriter) pickLocal() string {
	if w.port.Local.Drop {
		return w.pick("local", w.port.Local.Targets, drop)
	}
	return w.pick("local", w.port.Local.Targets, goTo(chainRefuse))
}

func (w portWriter) pick(job string, targets []plan.Target, otherwise rule) string {
	return w.once(w.name(job), func(name string) {
		if w.service.AllowFrom != nil {
			w.add(name, jump(w.allow()))
		}
		if w.port.OnlySYN {
			w.add(name, tcpFlags(syn, 0), goTo(chainRefuse))
		}
		if len(targets) == 0 {
			w.add(name, otherwise)
			return
		}
		w.add(name, jump(chainClaim))
		if w.service.Sticky > 0 {
			w.addAffinity(name, targets)
		}
		w.balance(name, targets, w.sendTo)
	})
}

// balance adds the rules that pick a target, each of which ends as send says.
func (w portWriter) balance(name string, targets []plan.Target, send func(plan.Target) rule) {
	if w.service.Balance == services.BalanceRandom {
		w.choose(name, targets, send, 0)
	}
	choices := w.service.Choices(targets)
	for _, c := range choices {
		if len(choices) <= len(targets) {
			w.add(name, w.passing(c.Tests), send(c.Target))
			continue
		}
		// The rules of one target share its translation, as the kernel's time goes by the expressions.
		own := w.once(name+"."+nameOfTarget(c.Target), func(own string) { w.add(own, send(c.Target)) })
		w.add(name, w.passing(c.Tests), goTo(own))
	}
}

func nameOfTarget(t plan.Target) string {
	return fmt.Sprint(strings.ReplaceAll(t.Address.Addr().String(), ":", "-"), "_", t.Address.Port())
}

func (w portWriter) allow() string {
	return w.once("allow/"+w.service.Name.String(), func(name string) {
		for _, clients := range *w.service.AllowFrom {
			w.add(name, w.source().in(clients), back)
		}
		w.add(name, fromHost, back)
		w.add(name, drop)
	})
}

// choose picks at random, by weight. Many targets are split by a hash of each, so that a
// connection meets few rules and a change rewrites few chains.
func (w portWriter) choose(name string, targets []plan.Target, send func(plan.Target) rule, depth int) {
	groups := slices.Collect(slices.Chunk(targets, 1))
	if len(targets) > maxChoices && depth < 6 {
		groups = make([][]plan.Target, 16)
		for _, t := range targets {
			digit := crc32.ChecksumIEEE([]byte(targetData(t.Address))) >> (4 * depth) % 16
			groups[digit] = append(groups[digit], t)
		}
	}
	left := plan.Weight(targets)
	for digit, group := range groups {
		switch share := plan.Weight(group); {
		case len(group) == 1:
			w.add(name, chance(share, left), send(group[0]))
		case len(group) > 1:
			// No port's name has a dot.
			below := w.once(fmt.Sprintf("%s.%x", name, digit), func(below string) { w.choose(below, group, send, depth+1) })
			w.add(name, chance(share, left), goTo(below))
		}
		left -= plan.Weight(group)
	}
}

func (w portWriter) sendTo(t plan.Target) rule {
	return join(speaks(w.port.Protocol), count, w.translate(t.Address, w.port.Span > 0))
}

func (w portWriter) addHairpins() {
	targets, only := onlyTargets(w.port)
	for _, addr := range w.port.Hairpins {
		_, found := slices.BinarySearchFunc(targets, addr, func(t plan.Target, a netip.Addr) int { return t.Address.Addr().Compare(a) })
		if found || !only {
			w.share(elementKey(setHairpins, strings.Repeat(string(addr.AsSlice()), 2)))
		}
	}
}

// onlyTargets returns those of one policy, if no frontend leads to the other's.
func onlyTargets(port *plan.Port) (targets []plan.Target, only bool) {
	switch {
	case port.Local == nil:
	case !slices.ContainsFunc(port.Frontends, func(f plan.Frontend) bool { return f.Policy == services.PolicyLocal }):
		return port.Cluster, true
	case !slices.ContainsFunc(port.Frontends, func(f plan.Frontend) bool { return f.Kind != plan.ClusterIP }):
		return port.Local.Targets, true
	}
	return nil, false
}
