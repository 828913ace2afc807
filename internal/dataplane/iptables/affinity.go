package iptables

import (
	"bytes"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/render"
	"stillproxy/services"
)

// FullAffinityLists warns of each service that has an endpoint with as many
// clients as the kernel remembers. Any goroutine may call it.
func FullAffinityLists(catalog *services.Catalog) []conditions.Condition {
	return fullAffinityLists(os.DirFS("/"), catalog)
}

func fullAffinityLists(machine fs.FS, catalog *services.Catalog) (problems []conditions.Condition) {
	limit := 0
	for _, s := range catalog.Services() {
		if s.StickyFor() == 0 {
			continue
		}
		if limit == 0 {
			text, _ := fs.ReadFile(machine, "sys/module/xt_recent/parameters/ip_list_tot")
			if limit, _ = strconv.Atoi(string(bytes.TrimSpace(text))); limit == 0 {
				return nil // the module is not loaded
			}
		}
		if AffinityClients(machine, s, limit) > 0 {
			problems = append(problems, s.Condition(backend.AffinityFull, services.KeyAffinity,
				"a session affinity list is full: the kernel remembers %d clients for each endpoint, so the oldest lose theirs; "+
					"raise ip_list_tot of the xt_recent module (\"stillproxy doctor\" shows how), or shorten session_affinity_timeout", limit))
		}
	}
	return problems
}

// AffinityClients returns the most clients that any endpoint of a service has
// under session affinity, or 0 if that is fewer than atLeast.
func AffinityClients(machine fs.FS, s *services.Service, atLeast int) (most int) {
	// The kernel removes an expired client only when it needs to.
	current := func(age time.Duration) bool { return age <= s.StickyFor() }
	for _, name := range render.AffinityLists(s) {
		list, _ := fs.ReadFile(machine, "proc/net/xt_recent/"+name)
		if bytes.Count(list, []byte("\n")) < atLeast {
			continue
		}
		clients := 0
		for _, ages := range RecentClients(string(list)) {
			if slices.ContainsFunc(ages, current) {
				clients++
			}
		}
		if clients >= atLeast {
			most = max(most, clients)
		}
	}
	return most
}

// clientLists holds clients by the name of an xt_recent list.
type clientLists map[string][]netip.Addr

// clientsOfPortLists returns the clients that a release with a list for each port
// remembers, under the lists that take over from those.
func clientsOfPortLists(p *plan.Plan) clientLists {
	lists := clientLists{}
	for _, definition := range p.Catalog.Services() {
		if definition.StickyFor() == 0 || !definition.ProxiedIn(p.Family) {
			continue
		}
		s := p.Service(definition)
		for _, port := range s.Ports {
			for _, t := range port.Targets() {
				text, _ := os.ReadFile("/proc/net/xt_recent/" + render.PortAffinityList(s.Name, &port, t))
				for client, ages := range RecentClients(string(text)) {
					if name := render.AffinityList(s.Name, t.Server); slices.Min(ages) <= s.Sticky {
						lists[name] = append(lists[name], client)
					}
				}
			}
		}
	}
	return lists
}

// remember adds the clients to the kernel's lists. One that is refused only gets an endpoint anew.
func (l clientLists) remember() {
	for name, clients := range l {
		for _, client := range clients {
			_ = os.WriteFile("/proc/net/xt_recent/"+name, []byte("+"+client.String()+"\n"), 0)
		}
	}
}

// RecentClients reads an xt_recent list, with lines such as
// "src=10.0.0.1 ttl: 64 last_seen: 7 oldest_pkt: 2 5, 7". For each client it
// returns how long ago its packets were seen.
func RecentClients(list string) map[netip.Addr][]time.Duration {
	now, tick := jiffies()
	clients := map[netip.Addr][]time.Duration{}
	for line := range strings.Lines(list) {
		fields := strings.Fields(strings.ReplaceAll(line, ",", ""))
		if len(fields) < 8 {
			continue
		}
		client, _ := netip.ParseAddr(strings.TrimPrefix(fields[0], "src="))
		for _, field := range fields[7:] {
			stamp, _ := strconv.ParseUint(field, 10, 64)
			// Far in the future means so old that the 32 bits have wrapped.
			clients[client] = append(clients[client], (time.Duration(int32(now-uint32(stamp))) * tick).Abs())
		}
	}
	return clients
}

// jiffies tick with the coarse monotonic clock, and start five minutes before
// their 32 bits wrap.
func jiffies() (now uint32, tick time.Duration) {
	var resolution, clock unix.Timespec
	if unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &resolution) != nil || unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &clock) != nil {
		return 0, 0
	}
	return uint32((clock.Nano() - int64(5*time.Minute)) / resolution.Nano()), time.Duration(resolution.Nano())
}
