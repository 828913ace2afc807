package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/plan"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// socketOwners maps the inodes of sockets to the names of their programs.
func socketOwners() map[string]string {
	owners := map[string]string{}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		name, _ := os.ReadFile(process + "/comm")
		descriptors, _ := os.ReadDir(process + "/fd")
		for _, fd := range descriptors {
			target, _ := os.Readlink(process + "/fd/" + fd.Name())
			if inode, isSocket := strings.CutPrefix(target, "socket:["); isSocket {
				owners[strings.TrimSuffix(inode, "]")] = strings.TrimSpace(string(name))
			}
		}
	}
	return owners
}

// A shadow is an address and port of this host that a service and another program both want.
type shadow struct {
	tracer.Target
	service  *services.Service
	nodePort bool
	// The program has a socket there, or else publishes a container's port there.
	inode     uint32
	publisher *tracer.Packet
}

func checkShadowedPorts(e *exam) {
	var shadows []shadow
	for _, s := range e.Catalog.Services() {
		for _, port := range s.Ports {
			shadows = append(shadows, e.shadowsOf(s, port)...)
		}
	}
	if len(shadows) == 0 {
		return
	}
	// The fixes are run one after another, so each allows for those before it.
	owners, taken, protected := socketOwners(), e.takenPorts(), slices.Clone(e.Settings.ProtectedPorts)
	for _, sh := range shadows {
		program := cmp.Or(owners[fmt.Sprint(sh.inode)], "a program")
		if program == "kube-proxy" {
			continue // Older ones hold node ports open, only to reserve them.
		}
		var c fix
		key := services.KeyExternalIPs
		if sh.nodePort {
			key, c = services.KeyPorts, e.moveNodePort(sh, taken)
		} else {
			if !slices.Contains(protected, sh.To.Port()) {
				protected = append(protected, sh.To.Port())
			}
			c = e.protect(protected)
		}
		file, line := sh.service.Origin.At(key)
		service := fmt.Sprintf("%s (%s)", sh.service.Name, services.Origin{File: file, Line: line})
		if p := sh.publisher; p != nil {
			e.found(c, "%s/%s belongs both to %s and to the host port that %s sends to %s: only the one whose rule comes first gets connections",
				sh.To, sh.Protocol, service, ownerOf(p), p.To)
		} else {
			e.found(c, "%s listens on %s/%s, but %s takes every new connection to it", program, sh.To, sh.Protocol, service)
		}
	}
}

func (e *exam) shadowsOf(s *services.Service, port services.Port) (shadows []shadow) {
	try := func(number uint16, nodePort bool, addresses []netip.Addr) {
		if slices.Contains(e.Settings.ProtectedPorts, number) || len(addresses) == 0 || e.leadsHere(s, port, number) {
			return
		}
		listeners := e.host.Listeners[port.Protocol]()[number]
		for _, addr := range addresses {
			sh := shadow{Target: tracer.Target{To: netip.AddrPortFrom(addr, number), Protocol: port.Protocol}, service: s, nodePort: nodePort}
			if !s.ProxiedIn(services.FamilyOf(addr)) || nodePort && !e.answersNodePortsAt(addr) {
				continue
			}
			p, i := e.withoutOurs(sh.Target), slices.IndexFunc(listeners, func(l tracer.Listener) bool { return l.Hears(addr) })
			if sh.publisher = e.publisherOf(sh.Target, p); sh.publisher == nil && i >= 0 && p.ExemptedBy == nil {
				sh.inode = listeners[i].Inode
			} else if sh.publisher == nil {
				continue
			}
			shadows = append(shadows, sh)
			return
		}
	}
	if port.NodePort != 0 {
		try(port.NodePort, true, e.host.Locality.Addresses)
	}
	var own []netip.Addr
	for _, family := range services.Families() {
		for _, f := range plan.Frontends(s, port, family) {
			if e.owns(f.Address) {
				own = append(own, f.Address)
			}
		}
	}
	for number := int(port.Port); len(own) > 0 && number <= int(port.Last()); number++ {
		try(uint16(number), false, own)
	}
	return shadows
}

// withoutOurs follows a connection from afar, as if stillproxy had no rules.
func (e *exam) withoutOurs(to tracer.Target) *tracer.Packet {
	family := services.FamilyOf(to.To.Addr())
	if e.rules[family].Ruleset == nil {
		return &tracer.Packet{}
	}
	far := route.FarAway[family]
	w := tracer.Walk{Target: to, Client: e.host.Arrival(far, cmp.Or(e.wayOut(family).Device, tracer.Loopback), to.To.Addr()), WithoutOurs: true, OneWay: true}
	return &w.Follow(e.host, e.rules[family].Ruleset)[0]
}

// publisherOf returns the packet that withoutOurs gave, if another program
// translates just that port of this host, as Docker and CNI's portmap do.
func (e *exam) publisherOf(to tracer.Target, p *tracer.Packet) *tracer.Packet {
	r := p.DirectedBy
	if r == nil || r.Action != tracer.Translate || r.Chain.OfKubeProxy() || !e.owns(to.To.Addr()) {
		return nil
	}
	if to.To = netip.AddrPortFrom(to.To.Addr(), 1); e.withoutOurs(to).DirectedBy == r {
		return nil
	}
	return p
}

// ownerOf names who published a port: by the chains that lead there, and their comments.
func ownerOf(p *tracer.Packet) string {
	var chains []string
	comment := p.DirectedBy.Comment
	for s := p.Trail; s != nil; s = s.Previous {
		if s.Chain == p.DirectedBy.Chain && len(chains) == 0 || len(chains) > 0 && s.By != nil {
			if chains = append([]string{s.Chain.Name}, chains...); s.By != nil {
				comment = cmp.Or(comment, s.By.Comment)
			}
		}
		if len(chains) > 0 && s.By == nil {
			break
		}
	}
	if comment != "" {
		comment = " (" + comment + ")"
	}
	return strings.Join(chains, " > ") + comment
}

// leadsHere reports whether the listener on a port number is the service's own endpoint.
func (e *exam) leadsHere(s *services.Service, port services.Port, number uint16) bool {
	return slices.ContainsFunc(s.Endpoints, func(endpoint services.Endpoint) bool {
		target, serves := endpoint.Serves(port)
		return serves && e.owns(endpoint.Address) && (target == number || port.IsRange())
	})
}

func (e *exam) protect(ports []uint16) fix {
	return e.set("protected_ports", "["+screen.Some(ports, len(ports))+"]").
		and("That gives the port back to the program. If the service should have it, stop the program instead.")
}

// takenPorts returns the numbers that a new node port cannot have.
func (e *exam) takenPorts() map[uint16]bool {
	taken := map[uint16]bool{}
	for _, number := range e.Settings.ProtectedPorts {
		taken[number] = true
	}
	for _, s := range e.Catalog.Services() {
		taken[s.HealthCheckNodePort] = true
		for _, port := range s.Ports {
			taken[port.NodePort] = true
		}
	}
	return taken
}

// moveNodePort is a command where the number stands once in a TOML file. It adds
// the new number to taken.
func (e *exam) moveNodePort(sh shadow, taken map[uint16]bool) fix {
	free := uint16(30000)
	for ; free < 32768 && (taken[free] || e.host.Listeners[sh.Protocol]()[free] != nil); free++ {
	}
	file, _ := sh.service.Origin.At(services.KeyPorts)
	old := fmt.Sprintf(`\b(node_port *= *)%d\b`, sh.To.Port())
	if strings.EqualFold(filepath.Ext(file), ".toml") && free < 32768 {
		if text, _ := os.ReadFile(file); len(regexp.MustCompile(old).FindAll(text, 2)) == 1 {
			taken[free] = true
			return run("%s && %s", shell("sed", "-E", "-i", "--follow-symlinks", fmt.Sprintf(`s/%s/\1%d/`, old, free), file), e.sync()).
				and("That moves the service to node port %d, which its clients must then use. Or move the program instead.", free)
		}
	}
	return byHand("give the service another node port, or move the program to another port")
}
