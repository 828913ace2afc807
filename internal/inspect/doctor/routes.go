package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

func (e *exam) clusterIPs(keep func(netip.Addr) bool) (ips []netip.Addr) {
	for _, s := range e.Catalog.Services() {
		for _, ip := range s.ClusterIPs {
			if keep(ip) {
				ips = append(ips, ip)
			}
		}
	}
	return ips
}

func checkRangeOverlap(e *exam) {
	for _, family := range e.served {
		link := e.wayOut(family).Link
		if link == nil || link == e.host.Bridge {
			continue
		}
		for _, lan := range family.Ranges(link.Addresses) {
			if i := slices.IndexFunc(e.host.PodRanges, lan.Overlaps); i >= 0 {
				e.note("the pod range %s overlaps %s on %s: clients there are taken for pods, and keep their source address", e.host.PodRanges[i], lan.Masked(), link.Name)
			}
		}
	}
	if len(e.overlaps) == 0 {
		for _, pods := range e.host.PodRanges {
			if i := slices.IndexFunc(e.ServiceRanges, pods.Overlaps); i >= 0 {
				e.note("the pod range %s overlaps the service range %s: a pod that is given an address in both cannot be reached", pods, e.ServiceRanges[i])
			}
		}
		return
	}
	var causes []string
	for _, o := range e.overlaps {
		causes = append(causes, fmt.Sprintf("service range %s overlaps %s on %s", o.ServiceRange, o.Network, o.Link))
	}
	c := byHand("move that network, or give service_cidr and the services' cluster IPs a range that this host's networks do not use")
	if ranges := e.narrowedRanges(); ranges != nil {
		c = e.set("service_cidr", tomlList(ranges)).and("That holds every cluster IP of today. If you know the cluster's true range, set that instead.")
	}
	e.found(c, "%s: the host keeps its networks, but a service takes its address and ports from any machine there", strings.Join(causes, ", and "))
}

// narrowedRanges returns service ranges that hold every cluster IP and overlap
// nothing, or nil. It changes only the ranges that overlap.
func (e *exam) narrowedRanges() []netip.Prefix {
	free := func(r netip.Prefix) bool {
		host, err := route.Inspect(route.Wanted{Bridge: route.NoBridge, ServiceRanges: []netip.Prefix{r}})
		return err == nil && len(subnetOverlaps(host)) == 0 && !slices.ContainsFunc(e.host.PodRanges, r.Overlaps)
	}
	ranges := slices.Clone(e.ServiceRanges)
	for i, r := range ranges {
		if free(r) {
			continue
		}
		ips := append(e.clusterIPs(r.Contains), slices.DeleteFunc(slices.Clone(e.Settings.DNS.Addresses), func(a netip.Addr) bool { return !r.Contains(a) })...)
		if len(ips) == 0 {
			return nil
		}
		// From 65,536 addresses down to 256.
		first, last := slices.MinFunc(ips, netip.Addr.Compare), slices.MaxFunc(ips, netip.Addr.Compare)
		for bits := first.BitLen() - 16; ranges[i] == r; bits++ {
			narrow := netip.PrefixFrom(first, bits).Masked()
			if bits > first.BitLen()-8 || !narrow.Contains(last) {
				return nil
			} else if bits > r.Bits() && free(narrow) {
				ranges[i] = narrow
			}
		}
	}
	return ranges
}

func checkServiceRoutes(e *exam) {
	// A sync sets the routes too, and they must not come before the rules.
	if e.drifted {
		return
	}
	wanted, warnings := e.host.Routes()
	for _, warning := range warnings {
		if e.Daemon == nil { // Its own warnings are notes already.
			e.note("%s", warning)
		}
	}
	present := e.host.Present()
	for _, r := range present {
		if !slices.ContainsFunc(wanted, func(w route.Route) bool { return w.Range == r.Range }) {
			e.found(run("%s", e.sync()), "stillproxy's route %s is left over from other settings", r)
		}
	}
	for _, serviceRange := range services.SortedRanges(e.ServiceRanges) {
		i := slices.IndexFunc(wanted, func(w route.Route) bool { return w.Range == serviceRange })
		switch {
		case i >= 0 && !slices.Contains(present, wanted[i]):
			e.found(run("%s", e.sync()), "the route %s is missing: this host's own connections to services get another source address, or find no route at all", wanted[i])
		case i >= 0:
			e.checkLookup(serviceRange, wanted[i].Device)
		case e.speaks(services.FamilyOf(serviceRange.Addr())):
			e.checkLookup(serviceRange, "")
		}
	}
	lost := e.clusterIPs(func(ip netip.Addr) bool {
		return e.host.Hop(ip).Link == nil && !services.InRanges(e.ServiceRanges, ip) && e.speaks(services.FamilyOf(ip))
	})
	if len(lost) > 0 {
		e.found(byHand("set service_cidr in %s to the range of the cluster IPs", e.Options.ConfigPath),
			"this host has no route to %s, so its own connections fail before the rules see them", screen.Some(lost, 3))
	}
}

// checkLookup asks the kernel which route wins in a service range. device is that
// of our route, if there is one.
func (e *exam) checkLookup(serviceRange netip.Prefix, device string) {
	family, rivals := services.FamilyOf(serviceRange.Addr()), e.host.Rivals(serviceRange)
	if bridge := e.host.Bridge; device == "" && len(rivals) > 0 && bridge != nil && e.Settings.Bridge != route.NoBridge && family == services.IPv4 {
		device = bridge.Name // Only the rival keeps our route from being there.
	}
	ips := append(e.clusterIPs(serviceRange.Contains), firstIn(serviceRange))
	i := slices.IndexFunc(ips, func(ip netip.Addr) bool {
		// Addresses that IPVS left on its link are local, and are translated all the same.
		hop := e.host.Hop(ip)
		return hop.Link == nil || device != "" && hop.Device != device && !hop.IsLocal() && !e.isOnHostNetwork(ip)
	})
	if i < 0 {
		return
	}
	ip, outcome := ips[i], "this host's own connections to it fail as unreachable"
	if link := e.host.Hop(ip).Link; link != nil {
		outcome = "it leads to " + link.Name + ", not " + device
	}
	rivals = slices.DeleteFunc(rivals, func(r route.Route) bool { return !r.Range.Contains(ip) })
	switch {
	case len(rivals) > 0:
		winner := slices.MaxFunc(rivals, func(a, b route.Route) int { return cmp.Compare(a.Range.Bits(), b.Range.Bits()) })
		e.found(run("%s route del %s && %s", ipProgram(family), winner.Range, e.sync()).and("Remove it also from wherever it is configured."),
			"someone else's route for %s wins the look-up of %s: %s", winner.Range, ip, outcome)
	case device != "":
		e.found(run("%s rule add to %s lookup main pref 1", ipProgram(family), serviceRange).and(`"%s rule" lists the rules.`, ipProgram(family)),
			"a routing rule wins the look-up of %s over the service route: %s", ip, outcome)
	case e.Settings.Bridge == route.NoBridge:
		e.found(e.set("bridge", `"auto"`), `no route covers %s, and bridge = "none" sets none: %s`, ip, outcome)
	default:
		e.found(byHand("bring up an interface with an %s address, or remove the route or rule that makes %s unreachable", family, serviceRange), "no route leads to %s: %s", ip, outcome)
	}
}

// checkBridgesUp is for the pods as clients, whether or not any is an endpoint.
func checkBridgesUp(e *exam) {
	for _, bridge := range e.host.PodBridges() {
		running := func(port *route.Link) bool { return port.Has(unix.IFF_LOWER_UP) }
		if len(e.served) > 0 && !bridge.Up && slices.ContainsFunc(bridge.Ports, running) {
			e.found(run("%s", shell("ip", "link", "set", "dev", bridge.Name, "up")), "the bridge %s is down, so its pods reach no service", bridge.Name)
		}
	}
}

func checkEndpointRoutes(e *exam) {
	type group struct {
		why  string
		fix  fix
		node netip.Addr // where a plain route would do
	}
	var order []group
	lost, seen, overlay, nodes := map[group][]netip.Addr{}, map[netip.Addr]bool{}, e.overlay(), e.nodeAddresses()
	users, podRoutes := map[group]services.Name{}, e.podRoutes()
	e.eachEndpoint(func(s *services.Service, endpoint *services.Endpoint) {
		addr, g := endpoint.Address, group{fix: byHand("see that the pod network (such as flanneld) runs here and on their nodes, or correct the endpoints")}
		family := services.FamilyOf(addr)
		tunnelled := overlay != nil && overlay.Speaks(family)
		hop, hole, dead := e.host.Hop(addr), netip.Prefix{}, ""
		if hop.Link == nil {
			hole = e.host.Blackhole(addr)
		}
		// The default gateway may well reach a dead link's subnet, but not its pods.
		if hop.Link == nil || e.host.IsPod(addr) && e.host.ByDefault(hop) {
			dead = e.deadLinkTo(addr, podRoutes)
		}
		switch {
		case seen[addr] || !e.speaks(family) || hop.Unasked():
			return
		case hole.IsValid() && e.watching && e.host.IsPod(addr) && hole.Bits() > e.host.PodRangeOf(hole).Bits():
			return // Calico covers the node's own block so, and a pod there has just ended.
		case hole.IsValid():
			g.why, g.fix = "a blackhole, prohibit or unreachable route for "+hole.String()+" covers", byHand(`run "%s route del %s", or correct the endpoints`, ipProgram(family), hole)
		case dead != "":
			g.why = dead + ", so no packet reaches"
		case hop.Link == nil:
			g.why = "no route leads to"
		case hop.Link.IsBridge() && hop.Link != e.host.Bridge && !hop.IsLocal() && !hop.Via.IsValid() && e.isElsewhere(addr, hop.Link, podRoutes):
			g.why, g.fix = "the subnet of "+hop.Device+" overlaps another link's, and takes the packets for", byHand("give the network on %s another subnet", hop.Device)
		case services.InRanges(e.ServiceRanges, addr) && len(e.overlaps) == 0 && !hop.IsLocal() && !slices.Contains(s.ClusterIPs, addr):
			g.why = "only the service route, which ends at this host, covers"
		case e.host.ByDefault(hop) && tunnelled && services.InRanges(e.host.PodRanges, addr):
			g.why = "the overlay " + overlay.Name + " has no route, so the default gateway gets the packets for"
		case e.host.ByDefault(hop) && e.routesPods(addr, podRoutes):
			g.why = "the route to their node is missing, so the default gateway gets the packets for"
		default:
			return
		}
		if via := nodes[strings.ToLower(endpoint.Node)]; !tunnelled && (hop.Link == nil || e.host.ByDefault(hop)) && !hole.IsValid() && family.Has(via) && e.onLink(via) {
			g.node = via
		}
		seen[addr] = true
		if lost[g] == nil {
			order, users[g] = append(order, g), s.Name
		}
		lost[g] = append(lost[g], addr)
	})
	for _, g := range order {
		c := g.fix
		if g.node.IsValid() {
			var commands []string
			for _, addr := range lost[g] {
				commands = append(commands, shell("ip", "route", "replace", addr.String(), "via", g.node.String()))
			}
			c = run("%s", strings.Join(commands, " && ")).and("That is a stopgap: the pod network should route their node's whole subnet.")
		}
		e.found(c, "%s %s (%s, of %s)%s", g.why, screen.Count(len(lost[g]), "endpoint"), screen.Some(lost[g], 3), users[g], e.bareLinks())
	}
	if len(order) == 0 {
		checkBridgesUp(e)
	}
}

// deadLinkTo says what is wrong with a link that should lead to an address, if anything is.
func (e *exam) deadLinkTo(addr netip.Addr, podRoutes []route.Route) string {
	if link := e.host.Find(func(l *route.Link) bool { return !l.Up && !l.Overlay && services.InRanges(l.Addresses, addr) }); link != nil {
		return "the link " + link.Name + " is down"
	}
	name := e.host.Overlays[e.host.PodRangeOf(netip.PrefixFrom(addr, addr.BitLen()))]
	if name == "" {
		return ""
	}
	switch overlay := e.host.Named(name); {
	case slices.ContainsFunc(podRoutes, func(r route.Route) bool { return r.Link == overlay || r.Range.Contains(addr) }):
		return ""
	case overlay.Index == 0:
		return "the overlay " + name + " has been deleted"
	case overlay.Up:
		return "the overlay " + name + " has no routes"
	}
	return "the overlay " + name + " is down"
}

// routesPods reports whether an address is a pod for which this host should have a route
// of its own: flannel gives it one for each node, or it has those to other nodes of that range.
// Otherwise the gateway may well route the pods.
func (e *exam) routesPods(addr netip.Addr, podRoutes []route.Route) bool {
	pods := e.host.PodRangeOf(netip.PrefixFrom(addr, addr.BitLen()))
	// A route of the pod network's may lead to the default gateway too.
	covers := func(r route.Route) bool { return r.Range.Contains(addr) }
	return !slices.ContainsFunc(podRoutes, covers) && (services.InRanges(e.host.Flannel.Networks, addr) ||
		slices.ContainsFunc(podRoutes, func(r route.Route) bool { return pods.Overlaps(r.Range) }))
}

// isElsewhere reports whether an address is also in the subnet of another link that is up, or of another node's pods.
func (e *exam) isElsewhere(addr netip.Addr, link *route.Link, podRoutes []route.Route) bool {
	return slices.ContainsFunc(podRoutes, func(r route.Route) bool { return r.Via.IsValid() && r.Range.Contains(addr) }) ||
		!e.host.IsPod(addr) && link.IsGuestBridge() &&
			slices.ContainsFunc(e.host.Links, func(l *route.Link) bool { return l != link && l.Up && services.InRanges(l.Addresses, addr) })
}

// isOnHostNetwork reports whether an address is the host's own, or in a subnet of
// one of its links. The host keeps those, also inside a service range.
func (e *exam) isOnHostNetwork(addr netip.Addr) bool {
	return slices.ContainsFunc(e.host.Links, func(l *route.Link) bool { return services.InRanges(l.Addresses, addr) })
}

func (e *exam) nodeAddresses() map[string]netip.Addr {
	addresses := map[string]netip.Addr{}
	for _, node := range e.Catalog.Cluster().Nodes {
		if node.Name != "" && node.Address.IsValid() {
			addresses[strings.ToLower(node.Name)] = node.Address
		}
	}
	return addresses
}

// onLink reports whether an address is a neighbour of this host, but not one of its pods.
func (e *exam) onLink(addr netip.Addr) bool {
	return !e.owns(addr) && slices.ContainsFunc(e.host.Links, func(l *route.Link) bool {
		return !l.IsBridge() && services.InRanges(l.Addresses, addr)
	})
}
