package daemon

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/control"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

// obstacles says what keeps a machine from being drained, or this node from knowing that it is.
func (s *snapshot) obstacles(machine config.Machine) (list []string) {
	if !s.report.State.Healthy() || s.report.LastSync.IsZero() {
		return []string{`the kernel's rules may not match the active configuration: see "stillproxy status"`}
	}
	place := s.locate(machine)
	var users []services.Name
	var doubtful []netip.Addr // in use, and perhaps on the machine
	for _, service := range s.catalog.Services() {
		failing := s.failing[service.Name]
		for _, e := range append(plan.InUse(service, failing, nil), plan.InUse(service, failing, &s.here)...) {
			if place.has(e) {
				users = append(users, service.Name)
			} else if place.mayHave(e.Address) {
				doubtful = append(doubtful, e.Address)
			}
		}
	}
	if !slices.ContainsFunc(s.maintenance, place.Within) && (len(place.addresses) == 0 || place.unmarked) {
		list = append(list, "it is not in maintenance: add it to that setting"+s.rejected())
	}
	if len(users) > 0 {
		list = append(list, "it still gets new connections from "+screen.Some(slices.Compact(users), 3))
	}
	if held := s.report.Announced; len(held) > 0 && place.self {
		list = append(list, "it still announces "+screen.Some(held, 3))
	}
	open, passing, passes := 0, 0, s.passesThrough()
	err := s.eachConnection(func(c services.Flow, left time.Duration) {
		switch to := c.Target.Addr(); {
		case place.addresses[to] || place.Covers(to):
			open++
		case place.self && passes(c, left):
			passing++
		case place.mayHave(to):
			doubtful = append(doubtful, to)
		}
	})
	if err != nil {
		list = append(list, fmt.Sprintf("cannot count the connections: %v", err))
	} else if open > 0 {
		list = append(list, "this node has "+screen.Count(open, "open connection")+" to it")
	}
	if passing > 0 {
		list = append(list, "it carries "+screen.Count(passing, "open connection")+" between other machines")
	}
	slices.SortFunc(doubtful, netip.Addr.Compare)
	if !place.known() {
		list = append(list, "this node cannot tell, as it knows no node and no endpoint's address by that name: "+
			"check the spelling, or list and ask for its address or pod range")
	} else if len(doubtful) > 0 {
		list = append(list, "this node cannot tell whether it has "+screen.Some(slices.Compact(doubtful), 3)+
			", which connections go to: give endpoints their node, set cluster_cidr and [cluster] nodes, or list and ask for its address or pod range")
	}
	return list
}

// quietTime without a packet shows that routers have moved a connection to another node.
const quietTime = 10 * time.Second

// passesThrough returns the test for a connection that another machine makes through this node.
// Conntrack keeps an entry for days after its address has gone to another node.
func (s *snapshot) passesThrough() func(c services.Flow, left time.Duration) bool {
	// Each packet sets the time left to one of these.
	var timeouts []time.Duration
	for _, state := range []string{"established", "unacknowledged", "max_retrans"} {
		seconds, _ := route.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_" + state)
		timeouts = append(timeouts, time.Duration(seconds)*time.Second)
	}
	return func(c services.Flow, left time.Duration) bool {
		switch dialled := c.Dialled.Addr(); {
		case s.here.IsLocal(&services.Endpoint{Address: c.Client.Addr()}):
			return false
		case !slices.Contains(s.facts.Floating, dialled), slices.Contains(s.report.Announced, dialled):
			return true
		case s.result.Settings.Announce.RouteTable == 0:
			return false
		}
		recent := func(full time.Duration) bool { return left <= full && left > full-quietTime }
		return c.Protocol != services.TCP || slices.ContainsFunc(timeouts, recent)
	}
}

func (s *snapshot) rejected() string {
	if slices.ContainsFunc(s.report.Sources, func(file control.Source) bool { return file.Rejected && file.Format == "settings" }) {
		return `, and fix the error that "stillproxy status" shows in the settings file`
	}
	return ""
}

// eachConnection visits the open connections that were sent to an endpoint, also
// by a service that has gone since. Health checks and built-in DNS do not count.
func (s *snapshot) eachConnection(visit func(c services.Flow, left time.Duration)) error {
	for _, rules := range s.rules {
		index := rules.Index()
		err := netfilter.EachTimedFlow(rules.Family, func(c services.Flow, left time.Duration) {
			_, _, ours := index.Owner(c)
			if !c.Closed && (ours || c.Target != c.Dialled && c.Target.Port() != s.facts.DNSPort) {
				visit(c, left)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}
