package doctor

import (
	"net/netip"
	"slices"
	"strconv"

	"stillproxy/internal/screen"
	"stillproxy/services"
)

// checkStrayBridges finds endpoints on a bridge that is not known as the pods'.
func checkStrayBridges(e *exam) {
	var order []string
	broken := map[string]bool{}
	e.eachEndpoint(func(s *services.Service, endpoint *services.Endpoint) {
		addr, hop := endpoint.Address, e.host.Hop(endpoint.Address)
		if hop.IsLocal() || hop.Via.IsValid() || e.host.IsPod(addr) && e.host.Locality.IsLocal(endpoint) || !hop.Link.IsGuestBridge() || len(hop.Link.Ports) == 0 || services.InRanges(e.host.Locality.BridgeSubnets, addr) {
			return
		}
		if _, known := broken[hop.Device]; !known {
			order = append(order, hop.Device)
		}
		local := s.InternalPolicy == services.PolicyLocal || s.ExternalPolicy == services.PolicyLocal
		broken[hop.Device] = broken[hop.Device] || local && endpoint.Node == "" || len(e.Settings.DNS.Addresses) > 0 && !e.host.IsPod(addr)
	})
	for _, name := range order {
		c, report := e.set("bridge", strconv.Quote(name)), e.suggest
		if e.host.BridgeInUse() {
			c = byHand("give those endpoints this node's name, and add the subnet of %s to cluster_cidr", name)
		}
		if broken[name] {
			report = e.found
		}
		report(c, "endpoints are on the bridge %s, which is not known as the pods': a Local policy does not count them, they get no built-in DNS, and may not reach their own service", name)
	}
}

func checkPodRange(e *exam) {
	checkStrayBridges(e)
	var strays []netip.Addr
	e.eachEndpoint(func(_ *services.Service, endpoint *services.Endpoint) {
		addr := endpoint.Address
		family := services.FamilyOf(addr)
		guessed := len(family.Ranges(e.host.Guessed)) == len(family.Ranges(e.host.PodRanges))
		if guessed && e.speaks(family) && e.host.Locality.IsLocal(endpoint) && !services.InRanges(e.host.PodRanges, addr) && !e.owns(addr) && !e.onLink(addr) {
			strays = append(strays, addr)
		}
	})
	if len(strays) == 0 {
		return
	}
	slices.SortFunc(strays, netip.Addr.Compare)
	strays = slices.Compact(strays)
	ranges := slices.Clone(e.host.PodRanges)
	for _, addr := range strays {
		// The usual size of one node's share.
		ranges = append(ranges, netip.PrefixFrom(addr, [...]int{24, 64}[services.FamilyOf(addr)]))
	}
	guess := "no pod range is known"
	if len(e.host.Guessed) > 0 {
		guess = "the pod range is only guessed from the bridge (" + screen.Some(e.host.Guessed, 3) + ")"
	}
	e.found(e.set("cluster_cidr", tomlList(services.SortedRanges(ranges))).and("That covers this node's endpoints. If you know the whole cluster's pod range, set that instead."),
		"%s, and this node has endpoints outside it (%s): they count as outside clients, lose their source address, and get no built-in DNS", guess, screen.Some(strays, 3))
}

func checkNodeName(e *exam) {
	var (
		affected []services.Name
		matched  bool
		// called is what the sources call this host, going by its addresses.
		called, proof string
		here          = &e.host.Locality
	)
	e.eachEndpoint(func(s *services.Service, endpoint *services.Endpoint) {
		if endpoint.Node == "" {
			return
		}
		matched = matched || here.IsLocal(endpoint)
		if called == "" && (e.owns(endpoint.Address) || services.InRanges(here.BridgeSubnets, endpoint.Address)) {
			called, proof = endpoint.Node, "the endpoint "+endpoint.Address.String()
		}
		local := s.InternalPolicy == services.PolicyLocal || s.ExternalPolicy == services.PolicyLocal
		if local && (len(affected) == 0 || affected[len(affected)-1] != s.Name) {
			affected = append(affected, s.Name)
		}
	})
	if matched || len(affected) == 0 {
		return
	}
	for _, node := range e.Catalog.Cluster().Nodes {
		if node.Name != "" && e.owns(node.Address) {
			called, proof = node.Name, "the address "+node.Address.String()
		}
	}
	if called == "" || services.SameNode(called, here.NodeName) {
		// As on any master without pods.
		e.note("no endpoint names this node (%s), so the Local policy of %s drops traffic here; if it has pods, set node_name", here.NodeName, screen.Some(affected, 3))
		return
	}
	e.found(e.set("node_name", strconv.Quote(called)),
		"this node is named %s, but the sources put %s, which is here, on node %s: no endpoint counts as local, so the Local policy of %s drops traffic",
		here.NodeName, proof, called, screen.Some(affected, 3))
}
