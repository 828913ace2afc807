package main

import (
	"fmt"
	"net/netip"
	"strings"

	"stillproxy/internal/testing/lab"
)

const (
	servicesPerFile = 100
	maxServices     = 20_000
	targetPort      = 8080
	firstNodePort   = 30000
)

var (
	podRange = netip.MustParsePrefix("10.128.0.0/12")
	// Every endpoint has an address of its own. One host answers at all of
	// oldEndpoints, and another at all of newEndpoints.
	oldEndpoints = netip.MustParsePrefix("10.128.0.0/14")
	newEndpoints = netip.MustParsePrefix("10.132.0.0/14")
	nodeSubnet   = netip.MustParsePrefix("10.140.0.0/24")
)

// workload is a set of services, each with one TCP port.
type workload struct {
	services, endpoints int
	perFile             int
	nodePorts           int // the first so many services have one
}

func usual(services int) workload {
	return workload{services: services, endpoints: 5, perFile: servicesPerFile}
}

func nth(r netip.Prefix, n int) netip.Addr {
	a := r.Addr().As4()
	return netip.AddrFrom4([4]byte{a[0], a[1] + byte(n>>16), a[2] + byte(n>>8), a[3] + byte(n)})
}

func serviceName(i int) string { return fmt.Sprintf("s%05d", i) }

// clusterIP scatters the services over the range, as Kubernetes does.
func clusterIP(i int) netip.Addr { return nth(lab.ServiceRange, 256+i*7919%65000) }

// portOf lets services share an address once the range is full.
func portOf(i int) uint16 { return uint16(80 + i/65000) }

func serviceFlow(i int) lab.Flow {
	return lab.TCP(netip.AddrPortFrom(clusterIP(i), portOf(i)).String())
}

// endpointsOf gives a service that has moved one new endpoint for its first.
func (w workload) endpointsOf(i int, moved bool) []netip.Addr {
	list := make([]netip.Addr, w.endpoints)
	for e := range list {
		list[e] = nth(oldEndpoints, 1+(i*w.endpoints+e)%260_000)
	}
	if moved {
		list[0] = nth(newEndpoints, 1+i)
	}
	return list
}

func (w workload) file(n int, moved map[int]bool) (name, text string) {
	var b strings.Builder
	for i := n * w.perFile; i < min((n+1)*w.perFile, w.services); i++ {
		var nodePort string
		if i < w.nodePorts {
			nodePort = fmt.Sprintf(", node_port = %d", firstNodePort+i)
		}
		fmt.Fprintf(&b, "[services.%s]\ncluster_ip = \"%s\"\nports = [{ port = %d, target_port = %d%s }]\nendpoints = [", serviceName(i), clusterIP(i), portOf(i), targetPort, nodePort)
		for _, e := range w.endpointsOf(i, moved[i]) {
			fmt.Fprintf(&b, "\"%s\", ", e)
		}
		b.WriteString("]\n\n")
	}
	return fmt.Sprintf("part-%03d.toml", n), b.String()
}
