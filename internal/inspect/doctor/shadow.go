package doctor

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"stillproxy/services"
)

type listenPort struct {
	protocol services.Protocol
	port     uint16
}

type listener struct {
	address netip.Addr
	inode   string
}

// listeners reads the sockets that wait for clients.
func (e *exam) listeners() map[listenPort][]listener {
	all := map[listenPort][]listener{}
	for _, file := range []string{"tcp", "tcp6", "udp", "udp6"} {
		protocol, waiting := services.TCP, "0A"
		if file[0] == 'u' {
			protocol, waiting = services.UDP, "07"
		}
		text, _ := e.machineText("proc/net/" + file)
		for line := range strings.Lines(text) {
			fields := strings.Fields(line)
			if len(fields) < 10 || fields[3] != waiting {
				continue
			}
			addrText, portText, _ := strings.Cut(fields[1], ":")
			raw, _ := hex.DecodeString(addrText)
			// The kernel prints each four bytes as a number of the machine's own.
			for i := 0; i+4 <= len(raw); i += 4 {
				binary.NativeEndian.PutUint32(raw[i:], binary.BigEndian.Uint32(raw[i:]))
			}
			addr, _ := netip.AddrFromSlice(raw)
			port, _ := strconv.ParseUint(portText, 16, 16)
			at := listenPort{protocol, uint16(port)}
			all[at] = append(all[at], listener{addr.Unmap(), fields[9]})
		}
	}
	return all
}

func (l listener) hears(addr netip.Addr) bool {
	return l.address == addr || l.address.IsUnspecified() && (l.address.Is6() || addr.Is4())
}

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

// A shadow is an address and port of this host that a service takes from a listener.
type shadow struct {
	service  *services.Service
	protocol services.Protocol
	at       netip.AddrPort
	nodePort bool
	listener listener
}

func checkShadowedPorts(e *exam) {
	var shadows []shadow
	listeners := e.listeners()
	for _, s := range e.Catalog.Services() {
		for _, port := range s.Ports {
			shadows = append(shadows, e.shadowsOf(s, port, listeners)...)
		}
	}
	if len(shadows) == 0 {
		return
	}
	// The cures are run one after another, so each allows for those before it.
	owners, taken, protected := socketOwners(), e.takenPorts(), slices.Clone(e.Settings.ProtectedPorts)
	for _, sh := range shadows {
		program := owners[sh.listener.inode]
		if program == "kube-proxy" {
			continue // Older ones hold node ports open, only to reserve them.
		} else if program == "" {
			program = "a program"
		}
		var c cure
		key := services.KeyExternalIPs
		if sh.nodePort {
			key, c = services.KeyPorts, e.moveNodePort(sh, listeners, taken)
		} else {
			if !slices.Contains(protected, sh.at.Port()) {
				protected = append(protected, sh.at.Port())
			}
			c = e.protect(protected)
		}
		file, line := sh.service.Origin.At(key)
		e.found(c, "%s listens on %s/%s, but %s (%s) takes every new connection to it",
			program, sh.at, sh.protocol, sh.service.Name, services.Origin{File: file, Line: line})
	}
}

func (e *exam) shadowsOf(s *services.Service, port services.Port, listeners map[listenPort][]listener) (shadows []shadow) {
	try := func(number uint16, nodePort bool, addresses []netip.Addr) {
		for _, l := range listeners[listenPort{port.Protocol, number}] {
			for _, addr := range addresses {
				_, served := s.ClusterIP(services.FamilyOf(addr))
				if served && l.hears(addr) && (!nodePort || e.answersNodePortsAt(addr)) && !slices.Contains(e.Settings.ProtectedPorts, number) && !e.leadsHere(s, port, number) &&
					!e.hostAnswers(port.Protocol, netip.AddrPortFrom(addr, number)) {
					shadows = append(shadows, shadow{s, port.Protocol, netip.AddrPortFrom(addr, number), nodePort, l})
					return
				}
			}
		}
	}
	if port.NodePort != 0 {
		try(port.NodePort, true, e.site.Locality.Addresses)
	}
	own := slices.DeleteFunc(slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs), func(a netip.Addr) bool { return !e.owns(a) })
	for number := int(port.Port); len(own) > 0 && number <= int(port.Last()); number++ {
		try(uint16(number), false, own)
	}
	return shadows
}

// leadsHere reports whether the listener on a port number is the service's own endpoint.
func (e *exam) leadsHere(s *services.Service, port services.Port, number uint16) bool {
	return slices.ContainsFunc(s.Endpoints, func(endpoint services.Endpoint) bool {
		target, serves := endpoint.Serves(port)
		return serves && e.owns(endpoint.Address) && (target == number || port.IsRange())
	})
}

func (e *exam) protect(ports []uint16) cure {
	var words []string
	for _, number := range ports {
		words = append(words, strconv.Itoa(int(number)))
	}
	return e.set("protected_ports", "["+strings.Join(words, ", ")+"]").and("That gives the port back to the program. If the service should have it, stop the program instead.")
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
func (e *exam) moveNodePort(sh shadow, listeners map[listenPort][]listener, taken map[uint16]bool) cure {
	free := uint16(30000)
	for ; free < 32768 && (taken[free] || listeners[listenPort{sh.protocol, free}] != nil); free++ {
	}
	file, _ := sh.service.Origin.At(services.KeyPorts)
	old := fmt.Sprintf(`\b(node_port *= *)%d\b`, sh.at.Port())
	if strings.EqualFold(filepath.Ext(file), ".toml") && free < 32768 {
		if text, _ := os.ReadFile(file); len(regexp.MustCompile(old).FindAll(text, 2)) == 1 {
			taken[free] = true
			return run("%s && %s", shell("sed", "-E", "-i", "--follow-symlinks", fmt.Sprintf(`s/%s/\1%d/`, old, free), file), e.sync()).
				and("That moves the service to node port %d, which its clients must then use. Or move the program instead.", free)
		}
	}
	return byHand("give the service another node port, or move the program to another port")
}
