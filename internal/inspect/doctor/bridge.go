package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// keptBy says who sees to a setting from then on.
func (e *exam) keptBy() string {
	if e.Daemon == nil {
		return "A running daemon sees to this by itself."
	}
	return "The daemon sets this within sync_period: if it stays off, look for the program that turns it off."
}

func checkForwarding(e *exam) {
	for _, family := range e.served {
		if !e.speaks(family) {
			continue
		}
		name := route.ForwardingSysctl(family)
		if route.IsOff(name) {
			name = strings.ReplaceAll(name, "/", ".")
			c := run("sysctl -w %s=1", name).and("%s", e.keptBy())
			if family == services.IPv6 {
				c = run("%s", e.sync()).and("Unlike sysctl, that keeps a default route learned from router advertisements.")
			}
			e.found(c, "%s is 0, so this host passes on no packet between pods, endpoints and other hosts", name)
			continue
		}
		lans := e.host.SeparateLANs(family)
		if lans = slices.DeleteFunc(lans, func(name string) bool { return !e.host.Named(name).Speaks(family) }); len(lans) > 1 {
			between := screen.Some(lans, 3)
			for _, link := range e.plans[family].Host.GatewayLinks {
				between += ", and what comes from the servers on " + link
			}
			e.note(`stillproxy turned %s forwarding on, so only service traffic passes between %s; to make this host a router, run "sysctl -w %s=1 && %s"`,
				family, between, route.ForwardingMark(family), e.sync())
		}
		// IPv4 has a further switch on the interface that a packet comes in by.
		for _, link := range slices.Compact(route.Links{e.host.Bridge, e.wayOut(family).Link}) {
			if link == nil || family != services.IPv4 {
				continue
			}
			name := route.LinkForwarding(family, link.Name)
			if route.IsOff(name) {
				e.found(run("%s", shell("sysctl", "-w", name+"=1")), "forwarding is off on %s, so what comes in there reaches no endpoint beyond this host", link.Name)
			}
		}
	}
}

func checkBridgeNetfilter(e *exam) {
	for _, bridge := range e.host.PodBridges() {
		e.checkFiltered(bridge)
	}
}

func (e *exam) checkFiltered(bridge *route.Link) {
	for _, family := range e.served {
		on, err := bridge.Filtered(family)
		switch {
		case on || !bridge.Speaks(family):
		case errors.Is(err, route.ErrNoBridgeNetfilter):
			if bridge == e.host.Bridge { // One finding is enough.
				e.foundNoBridgeNetfilter(bridge.Name)
			}
			return
		case err != nil:
			e.blind(err)
		default:
			name, option := bridge.Name, "nf_call_"+tracer.Program(family)
			command := e.setBridgeOption(name, option, "1")
			if e.drifted {
				command = e.sync() // Without our rules, a FORWARD policy would then stop the pods.
			}
			e.found(run("%s", command).and("%s", e.keptBy()),
				"%s is off on %s: an answer from one of its pods to another is not translated back, so they cannot reach each other through a service", option, name)
		}
	}
}

func (e *exam) setBridgeOption(bridge, option, value string) string {
	if strings.HasPrefix(e.modules().release, "3.") {
		return "echo " + value + " > " + shell("/sys/class/net/"+bridge+"/bridge/"+option)
	}
	return shell("ip", "link", "set", "dev", bridge, "type", "bridge", option, value)
}

// unfilter takes a LAN's bridge out of bridge netfilter. Hairpin mode on its uplink
// would work too, but two such nodes make a broadcast storm.
func (e *exam) unfilter(bridge *route.Link, family services.Family) fix {
	if slices.Contains(e.host.PodBridges(), bridge) {
		return byHand("give the pods a bridge without the uplink, or serve this address from another node")
	}
	commands := []string{e.setBridgeOption(bridge.Name, "nf_call_"+tracer.Program(family), "0"), e.sync()}
	if route.AllBridgesFiltered(family) {
		commands = slices.Insert(commands, 0, "sysctl -w net.bridge.bridge-nf-call-"+tracer.Program(family)+"=0")
	}
	return run("%s", strings.Join(commands, " && ")).
		and("The pods' bridges keep bridge netfilter; on any other, the firewall no longer sees traffic between ports. Make the same change at boot.")
}

func (e *exam) foundNoBridgeNetfilter(bridge string) {
	const name = "br_netfilter"
	c := run("modprobe %s && %s", name, e.sync()).and("Name it in a file in /etc/modules-load.d, so that it is loaded at boot.")
	if m := e.modules(); m.listed && !m.loadable(name) {
		c = m.fix()
	}
	e.found(c, "the %s module is not loaded, so pods on %s cannot reach each other through a service", name, bridge)
}

func checkHairpin(e *exam) {
	if len(e.served) == 0 {
		return
	}
	var names []string
	for _, bridge := range e.host.PodBridges() {
		ports, err := e.host.PortsWithoutHairpin(bridge)
		if err != nil {
			e.blind(err)
		}
		names = append(names, ports.Names()...)
	}
	if len(names) == 0 {
		return
	}
	command := e.sync()
	if len(names) == 1 {
		command = shell("bridge", "link", "set", "dev", names[0], "hairpin", "on")
	}
	e.found(run("%s", command).and("%s", e.keptBy()),
		"hairpin mode is off on %s, so a pod there hangs whenever its own service picks it", screen.Some(names, 3))
}

// overlay returns the narrowest tunnel that leads to other nodes' pods, or nil.
func (e *exam) overlay() (narrowest *route.Link) {
	used := map[string]bool{}
	for _, r := range e.podRoutes() {
		used[r.Device] = true
	}
	for _, link := range e.host.Links {
		// Any tun device that pods are routed into serves as one.
		inUse := used[link.Name] && (link.Overlay || link.Kind == "tuntap") || strings.HasPrefix(link.Name, "flannel")
		if inUse && link.Up && len(link.Addresses) > 0 && (narrowest == nil || link.MTU < narrowest.MTU) {
			narrowest = link
		}
	}
	return narrowest
}

func checkMTU(e *exam) {
	// An empty bridge takes the MTU of its first port, and one outside the pod
	// ranges sends nothing into the overlay.
	bridge := e.host.Bridge
	if len(e.served) == 0 || !e.host.BridgeInUse() {
		return
	}
	if own := bridge.Addresses[0].Addr(); !services.InRanges(e.host.PodRanges, own) || e.host.IsPrivate(own) {
		return
	}
	mtu, of := e.host.Flannel.MTU, "FLANNEL_MTU"
	if link := e.overlay(); link != nil {
		mtu, of = link.MTU, link.Name
	}
	if mtu > 0 && bridge.MTU > mtu {
		e.found(run("%s", shell("ip", "link", "set", "dev", bridge.Name, "mtu", fmt.Sprint(mtu))).
			and("Pods keep their own MTU until they are made again: give Docker --mtu=%d, or the network plug-in its mtu, and restart them.", mtu),
			"%s has MTU %d, above the %d of %s: connections to other nodes open, and may hang at their first large packet", bridge.Name, bridge.MTU, mtu, of)
	}
}
