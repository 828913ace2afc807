package nftables

import (
	"fmt"
	"net/netip"
	"strconv"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

const (
	chainServices = "services"
	chainDNS      = "dns"
	chainFloating = "floating"
	chainClaim    = "claim"
	chainRefuse   = "refuse"
	chainLAN      = "between-lans"
	chainLANTo    = "to-lan"

	chainSource      = "source"
	chainByFrontend  = "source-by-frontend"
	chainSNATCluster = "snat-cluster-ip"
	chainSNATAll     = "snat-all"
	chainSNATHost    = "snat-host"

	setHairpins = "hairpins"
	setStrays   = "strays"
	// No rule uses setHealthPorts. It lists the health check node ports, for an operator to see.
	setHealthPorts = "health-check-nodeports"
	// No rule uses setServers. It has the id and the timeout of each server with affinity, for the next start to see.
	setServers = "affinity-servers"
	// setAdmitted limits the new clients of each service with affinity.
	setAdmitted = "affinity-admitted"
	// setFull holds what was dialled by clients that were not admitted.
	setFull = "affinity-full"
)

// slots is the most endpoints that an ordinary port has. Each costs every new
// connection a random number.
const slots = 16

// space is a kind of key, which names its sets.
type space string

const (
	addressSpace  space = "address"
	nodePortSpace space = "nodeport"
)

// Ranges have a space for each protocol, as nft 1.0.6 cannot load a rule that
// looks up a protocol in an interval map.
func rangeSpace(p services.Protocol) space { return space(p.String() + "-range") }

var spaces = []space{addressSpace, nodePortSpace, rangeSpace(services.TCP), rangeSpace(services.UDP), rangeSpace(services.SCTP)}

func (sp space) isRange() bool { return sp != addressSpace && sp != nodePortSpace }

func spaceOf(f plan.Frontend) space {
	switch {
	case f.Kind == plan.NodePort:
		return nodePortSpace
	case f.Last > f.First:
		return rangeSpace(f.Protocol)
	}
	return addressSpace
}

// ordinary is the set of ports whose endpoints stand in slots. Ranges have none.
func (sp space) ordinary() string {
	if sp == addressSpace {
		return "addresses"
	}
	return "nodeports"
}

func (sp space) pick() string      { return "pick-" + string(sp) }
func (sp space) slot(i int) string { return string(sp) + "-slot-" + strconv.Itoa(i) }
func (sp space) chains() string    { return string(sp) + "-chains" }
func (sp space) sources() string   { return string(sp) + "-sources" }

func (sp space) fields() []field { return keyOf(sp, addressField, protocolField, portField) }

func (sp space) key(address, port value) rule { return key(keyOf(sp, address, protocol, port)...) }

// keyOf returns the parts that a space's keys have.
func keyOf[T any](sp space, address, protocol, port T) []T {
	switch sp {
	case addressSpace:
		return []T{address, protocol, port}
	case nodePortSpace:
		return []T{protocol, port}
	}
	return []T{address, port}
}

// frameSets are the same on every host.
var frameSets = func() map[string]*set {
	sets := map[string]*set{
		setHairpins:    {key: []field{addressField, addressField}},
		setHealthPorts: {key: nodePortSpace.fields()},
		setFull:        {key: addressSpace.fields(), dynamic: true, size: 1 << 16},
		setServers:     {key: []field{markField, markField}, data: []field{markField, markField}},
		setAdmitted:    {key: []field{markField}, dynamic: true, size: 1 << 20},
		setStrays:      {key: []field{addressField, portField}},
	}
	for _, sp := range spaces {
		jumps := &set{key: sp.fields(), data: []field{verdictField}, interval: sp.isRange()}
		if sets[sp.chains()], sets[sp.sources()] = jumps, jumps; sp.isRange() {
			continue
		}
		sets[sp.ordinary()] = &set{key: sp.fields()}
		for i := range slots {
			sets[sp.slot(i)] = &set{key: sp.fields(), data: []field{addressField, portField}, counted: true}
		}
	}
	return sets
}()

// add appends a rule to a chain, which it makes if need be. With no parts it only makes the chain.
func (t *table) add(name string, parts ...rule) *chain {
	c := t.chains[name]
	if c == nil {
		c = &chain{}
		t.chains[name] = c
	}
	if len(parts) > 0 {
		c.rules = append(c.rules, join(parts...))
	}
	return c
}

// addFrame adds all that belongs to no service.
func (t *table) addFrame(h *plan.Host) {
	for name, s := range frameSets {
		t.objects[setKey(name)] = backend.Object{Detail: s}
	}
	for name, number := range map[string]nftables.ChainHook{"prerouting": unix.NF_INET_PRE_ROUTING, "output": unix.NF_INET_LOCAL_OUT} {
		t.add(name, jump(chainServices)).hook = &hook{nftables.ChainTypeNAT, number, -101}
		// The kernel runs no further nat chain once one has translated a connection. A
		// packet that met a commit between two lookups may have missed both, so it tries again.
		t.add(name+"-unused", jump(chainServices)).hook = &hook{nftables.ChainTypeNAT, number, -50}
		for _, serviceRange := range h.ServiceRanges {
			t.add(name+"-unused", t.destination().in(serviceRange), notToHost, goTo(chainRefuse))
		}
	}
	// Either mark says that a connection is ours, as another program may overwrite one.
	t.add(chainClaim, ctMark.setBit(h.Mark()), packetMark.setBit(h.Mark()))
	t.add(chainRefuse, speaks(services.TCP), count, reset)
	t.add(chainRefuse, count, t.unreachable())
	t.addDispatch(h)
	t.addMasquerading(h)
	t.separateLANs(h)

	for _, pods := range h.PodRanges {
		// Such a packet would leave untranslated, and its answer reset the connection.
		t.add("forward-guard", invalid, t.source().in(pods), speaks(services.TCP), drop).hook = &hook{nftables.ChainTypeFilter, unix.NF_INET_FORWARD, -1}
	}
	if t.family == services.IPv6 && h.MustNotRedirect() {
		// IPv6 has no sysctl for this.
		t.add("output-guard", icmpRedirect, drop).hook = &hook{nftables.ChainTypeFilter, unix.NF_INET_LOCAL_OUT, -1}
	}
}

// separateLANs drops what is only passing from one LAN to another.
func (t *table) separateLANs(h *plan.Host) {
	if len(h.SeparateLANs) == 0 {
		return
	}
	t.add(chainLAN, underWay, back).hook = &hook{nftables.ChainTypeFilter, unix.NF_INET_FORWARD, -1}
	t.add(chainLAN, translated, back)
	for _, link := range h.GatewayLinks {
		t.add(chainLAN, inLink.isLink(link), back)
	}
	for _, link := range h.SeparateLANs {
		// An endpoint whose address is the service's own needs no translation, and has our mark.
		t.add(chainLAN, inLink.isLink(link), outLink.isNotLink(link), ctMark.lacksBit(h.Mark()), goTo(chainLANTo))
		t.add(chainLANTo, outLink.isLink(link), drop)
	}
}

func (t *table) addDispatch(h *plan.Host) {
	to := t.destination()
	t.add(chainServices, to.in(netip.MustParsePrefix([...]string{"127.0.0.0/8", "::1/128"}[t.family])), back)
	for _, protected := range h.ProtectedPorts {
		t.add(chainServices, toPort(protected), toHost, back)
	}
	for _, at := range h.DNSSockets() {
		t.add(chainServices, to.is(at.Address, at.Address.AsSlice()), speaks(at.Protocol), toPort(at.First), goTo(chainDNS))
	}
	if h.DNSPort != 0 {
		t.add(chainDNS, jump(chainClaim))
		for _, p := range []services.Protocol{services.UDP, services.TCP} {
			for _, pods := range h.PodRanges {
				t.add(chainDNS, t.source().in(pods), speaks(p), redirect(h.DNSPort))
			}
			t.add(chainDNS, fromHost, speaks(p), redirect(h.DNSPort))
		}
		t.add(chainDNS, goTo(chainRefuse))
	}

	address, nodePort := addressSpace.key(to, port), nodePortSpace.key(to, port)
	t.add(chainServices, address.inSet(addressSpace.ordinary()), goTo(addressSpace.pick()))
	t.add(chainServices, address.through(addressSpace.chains()))
	for p := range services.SCTP + 1 {
		t.add(chainServices, speaks(p), rangeSpace(p).key(to, port).through(rangeSpace(p).chains()))
	}
	for _, addr := range h.Floating {
		t.add(chainServices, to.is(addr, addr.AsSlice()), notToHost, goTo(chainFloating))
	}
	if len(h.Floating) > 0 {
		// The host answers the ping, and the translation gives its reply the floating address.
		t.add(chainFloating, t.ping(), redirectToHost)
		// See plan.Strays.
		t.add(chainFloating, tcpFlags(ack, ack), drop)
		t.add(chainFloating, goTo(chainRefuse))
	}
	nodePortRanges := h.NodePortRanges
	if len(nodePortRanges) == 0 {
		nodePortRanges = []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0)}
	}
	for _, r := range nodePortRanges {
		t.add(chainServices, to.in(r), nodePort.inSet(nodePortSpace.ordinary()), toHost, goTo(nodePortSpace.pick()))
		t.add(chainServices, to.in(r), toHost, nodePort.through(nodePortSpace.chains()))
	}
	for sp, k := range map[space]rule{addressSpace: address, nodePortSpace: nodePort} {
		t.add(sp.pick(), jump(chainClaim))
		for i := slots - 1; i >= 0; i-- {
			t.add(sp.pick(), chance(1, i+1), t.translateBy(k, sp.slot(i)))
		}
		t.add(sp.pick(), k.inSet(sp.ordinary()), goTo(chainRefuse))
	}
}

// addMasquerading goes by what the client dialled, and never by a mark alone, which
// another program may use too.
func (t *table) addMasquerading(h *plan.Host) {
	t.add("postrouting", translated, jump(chainSource)).hook = &hook{nftables.ChainTypeNAT, unix.NF_INET_POST_ROUTING, 99}
	if h.DNSPort != 0 {
		t.add(chainSource, toLoopback, toPort(h.DNSPort), back)
	}
	t.add(chainSource, jump(chainByFrontend))
	// Our route gives the host's packets the bridge's address. Where another
	// proxy translates one, it takes that for a pod's and does not masquerade.
	for _, serviceRange := range h.ServiceRanges {
		t.add(chainSource, t.dialled().in(serviceRange), notToLoopback, fromHost, masquerade)
	}
	for _, subnet := range h.PrivateSubnets() {
		ours := ctMark.hasBit(fmt.Sprintf("& %#x != 0", h.Mark()), h.Mark())
		t.add(chainSource, t.source().in(subnet), outLink.isNotLink(h.PrivateNetworks[subnet]), ours, masquerade)
	}
	t.add(chainSource, key(t.source(), t.destination()).inSet(setHairpins), masquerade)

	// nft knows the type of a dialled port only after a match on the protocol.
	lookUp := func(p services.Protocol, sp space) {
		t.add(chainByFrontend, speaks(p), sp.key(t.dialled(), dialledPort).through(sp.sources()))
	}
	for p := range services.SCTP + 1 {
		lookUp(p, addressSpace)
		lookUp(p, rangeSpace(p))
	}
	// Another proxy may have translated the rest.
	t.add(chainByFrontend, ctMark.lacksBit(h.Mark()), packetMark.lacksBit(h.Mark()), back)
	for _, serviceRange := range h.ServiceRanges {
		t.add(chainByFrontend, t.dialled().in(serviceRange), goTo(chainSNATCluster))
	}
	for p := range services.SCTP + 1 {
		lookUp(p, nodePortSpace)
	}

	// A pod's connection that kube-proxy translated and marked, such as a hairpin, keeps that mark.
	for _, pods := range h.PodRanges {
		if !h.MasqueradeAll {
			t.add(chainSNATCluster, ctMark.lacksBit(h.Mark()), t.source().in(pods), notFromHost, back)
		}
	}
	for _, name := range []string{chainSNATCluster, chainSNATAll, chainSNATHost} {
		// An overlay's outer packet inherits the mark, and kube-proxy's rules act on it.
		t.add(name, packetMark.clearBit(h.Mark()))
	}
	// The host's own packets carry the bridge's address, which lies in a pod range
	// but means nothing on the LAN.
	for _, pods := range h.PodRanges {
		if !h.MasqueradeAll {
			t.add(chainSNATCluster, t.source().in(pods), notFromHost, back)
		}
	}
	t.add(chainSNATCluster, masquerade)
	t.add(chainSNATAll, masquerade)
	t.add(chainSNATHost, fromHost, masquerade)
}
