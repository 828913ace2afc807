package daemon

import (
	"fmt"
	"net/netip"
	"slices"

	"stillproxy/internal/cli/screen"
	"stillproxy/internal/config"
	"stillproxy/internal/daemon/api"
	"stillproxy/internal/daemon/resolve"
	"stillproxy/route"
	"stillproxy/services"
)

// obstacles says what keeps a machine from being drained, as far as this node knows.
func (s *snapshot) obstacles(machine config.Machine) (list []string) {
	if !s.report.State.Healthy() || s.report.LastSync.IsZero() {
		return []string{`the kernel's rules may not match the active configuration: see "stillproxy status"`}
	}
	target := resolve.TargetOf(machine, s.catalog.Cluster(), &s.here)
	addresses, allMarked := map[netip.Addr]bool{}, true
	left := map[netip.Addr]bool{} // its endpoints that the files no longer have
	for _, entry := range s.maintenance {
		for _, addr := range entry.Seen {
			left[addr] = left[addr] || target.Within(entry) && target.Name != ""
		}
	}
	var users []services.Name
	for _, service := range s.catalog.Services() {
		has := false
		for i := range service.Endpoints {
			e := &service.Endpoints[i]
			if delete(left, e.Address); target.Has(e) {
				addresses[e.Address], has, allMarked = true, true, allMarked && e.Maintenance
			}
		}
		if failing := s.failing[service.Name]; has && slices.ContainsFunc(append(resolve.InUse(service, failing, nil), resolve.InUse(service, failing, &s.here)...), target.Has) {
			users = append(users, service.Name)
		}
	}
	if !slices.ContainsFunc(s.maintenance, target.Within) && (len(addresses) == 0 || !allMarked) {
		list = append(list, "it is not in maintenance: add it to that setting"+s.rejected())
	}
	if len(users) > 0 {
		list = append(list, "it still gets new connections from "+screen.Some(users, 3))
	}
	if held := s.report.Announced; len(held) > 0 && target.IsNode(&s.here) {
		list = append(list, "it still announces "+screen.Some(held, 3))
	}
	switch open, err := s.openConnections(func(addr netip.Addr) bool { return addresses[addr] || left[addr] || target.Covers(addr) }); {
	case err != nil:
		list = append(list, fmt.Sprintf("cannot count the connections: %v", err))
	case open > 0:
		list = append(list, "this node has "+screen.Count(open, "open connection")+" to it")
	}
	return list
}

func (s *snapshot) rejected() string {
	if slices.ContainsFunc(s.report.Sources, func(file api.Source) bool { return file.Rejected && file.Format == "settings" }) {
		return `, and fix the error that "stillproxy status" shows in the settings file`
	}
	return ""
}

// openConnections counts those that were sent to the addresses, also by a
// service that has gone since. Health checks and built-in DNS do not count.
func (s *snapshot) openConnections(to func(netip.Addr) bool) (open int, err error) {
	for _, rules := range s.rules {
		index := rules.Index()
		err := route.EachFlow(rules.Family, func(c services.Flow) {
			if c.Closed || !to(c.Target.Addr()) {
				return
			}
			if _, _, ours := index.Owner(c); ours || c.Target != c.Dialled && c.Target.Port() != s.dnsPort {
				open++
			}
		})
		if err != nil {
			return 0, err
		}
	}
	return open, nil
}
