package counts

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/control"
	"stillproxy/services"
)

// A command waits 30 s for the daemon, and should get the open connections even
// while iptables is locked.
const totalsLimit = 15 * time.Second

// Fill adds the counts to a service's report, which lists its endpoints in
// order. Removed endpoints that still have connections are added to it.
func (src Source) Fill(ctx context.Context, s *services.Service, report *control.Service) {
	if !s.Proxied() {
		return // Clients dial its endpoints themselves.
	}
	list := []*services.Service{s}
	open := map[netip.AddrPort]int{}
	ctx, cancel := context.WithTimeout(ctx, totalsLimit)
	defer cancel()
	totals, totalErr := src.Rules.Counters(ctx, list)
	openErr := src.eachOpen(list, func(owner services.Name, target netip.AddrPort) {
		if owner == s.Name {
			open[target]++
		}
	})

	lines := linesOf(s)
	for _, target := range slices.SortedFunc(maps.Keys(open), netip.AddrPort.Compare) {
		if _, listed := lines.find(target); !listed {
			address := lines.add(target, len(report.Endpoints))
			report.Endpoints = append(report.Endpoints, control.Endpoint{Address: address, IP: target.Addr(), State: control.Removed})
		}
	}
	for i := range report.Endpoints {
		if totalErr == nil {
			report.Endpoints[i].TotalConnections = new(uint64)
		}
		if openErr == nil {
			report.Endpoints[i].OpenConnections = new(int)
		}
	}
	for target, n := range totals[s.Name] {
		if i, listed := lines.find(target); listed && totalErr == nil {
			*report.Endpoints[i].TotalConnections += n
		}
	}
	for target, n := range open {
		if i, listed := lines.find(target); listed && openErr == nil {
			*report.Endpoints[i].OpenConnections += n
		}
	}
	if err := errors.Join(totalErr, openErr); err != nil {
		report.CountError = strings.ReplaceAll(err.Error(), "\n", "; ")
	}
}

// lines finds the line of a report that a target belongs to.
type lines struct {
	exact map[netip.AddrPort]int
	// An endpoint with no port of its own also takes the connections to a target
	// port that has since changed.
	anyPort map[netip.Addr]int
	// ownPorts means that the service's endpoints are written with ports.
	ownPorts bool
}

func linesOf(s *services.Service) *lines {
	l := &lines{exact: map[netip.AddrPort]int{}, anyPort: map[netip.Addr]int{}}
	for i := range slices.Backward(s.Endpoints) {
		e := &s.Endpoints[i]
		for _, port := range s.Ports {
			if number, serves := e.Serves(port); serves {
				l.exact[netip.AddrPortFrom(e.Address, number)] = i
			}
		}
		if e.Port == 0 {
			l.anyPort[e.Address] = i
		}
		l.ownPorts = l.ownPorts || e.Port != 0
	}
	return l
}

func (l *lines) find(target netip.AddrPort) (line int, listed bool) {
	if line, listed = l.exact[target]; !listed {
		line, listed = l.anyPort[target.Addr()]
	}
	return line, listed
}

// add gives a removed endpoint a line, and returns its address as the others are written.
func (l *lines) add(target netip.AddrPort, line int) string {
	if l.ownPorts {
		l.exact[target] = line
		return target.String()
	}
	l.anyPort[target.Addr()] = line
	return target.Addr().String()
}
