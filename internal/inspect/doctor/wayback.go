package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"stillproxy/internal/inspect/trace"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/plan"
	"stillproxy/route"
	"stillproxy/services"
)

// checkWayBack follows a client from behind the router of each LAN that has an external
// address and is not the way out of this host. Routing rules for the address do not
// help there, as a reply is routed while it still has the endpoint's address.
func checkWayBack(e *exam) {
	for _, family := range e.served {
		out := e.wayOut(family).Link
		if e.rules[family].Ruleset == nil || out == nil || e.drifted {
			continue
		}
		tries := map[*route.Link]int{}
		for s := range e.plans[family].Services() {
			for _, port := range s.Ports {
				for _, f := range port.Frontends {
					if f.Kind == plan.ClusterIP || f.Kind == plan.NodePort {
						continue
					}
					link := e.host.LANOf(f.Address, e.Settings.Announce)
					if link == nil || link == out || tries[link] >= walkedInFull {
						continue
					}
					tries[link]++
					if e.losesWayBack(link, s.Name, tracer.Target{To: netip.AddrPortFrom(f.Address, f.First), Protocol: f.Protocol}) {
						tries[link] = walkedInFull // One finding is enough.
					}
				}
			}
		}
	}
}

func (e *exam) losesWayBack(link *route.Link, service services.Name, to tracer.Target) bool {
	addr := to.To.Addr()
	family := services.FamilyOf(addr)
	w := tracer.Walk{Target: to, Client: e.host.Outsider(link, netip.Prefix{}, addr)}
	ways := w.Follow(e.host, e.rules[family].Ruleset)
	i := slices.IndexFunc(ways, func(p tracer.Packet) bool {
		return p.Certain() && (p.Misroute != nil && p.Misroute.Bridge == "" || p.Strays() != "")
	})
	if i < 0 {
		return false
	}
	router, likely := e.host.RouterOn(link, family, trace.ReversePathDrops())
	cause := "fails: " + ways[i].Cause
	if other := ways[i].Strays(); other != "" {
		// That can work, unless a table of the link's own shows that it is not meant to.
		cause = "is answered by way of " + other + ", where a router or firewall may drop the reply"
		likely = router.Link != nil && router.Table != unix.RT_TABLE_MAIN
	}
	report := e.suggest
	if likely {
		report = e.found
	}
	report(e.replyRouting(link, addr, router.Via), "traffic from %s to %s (%s) %s", w.Client.Name, addr, service, cause)
	return true
}

// replyRouting has replies leave by the link that their connection came in by.
func (e *exam) replyRouting(link *route.Link, addr, router netip.Addr) fix {
	family, via := services.FamilyOf(addr), "ROUTER"
	if router.IsValid() {
		via = router.String()
	}
	ip, mangle, dev := ipProgram(family), tracer.Program(family)+" -t mangle -A ", shell(link.Name)
	table, mark := 1000+link.Index, fmt.Sprintf("%#x/0xff", link.Index%255+1)
	dialled := netip.PrefixFrom(addr, addr.BitLen())
	var commands []string
	for _, subnet := range family.Ranges(link.Addresses) {
		commands = append(commands, fmt.Sprintf("%s route replace %s dev %s table %d", ip, subnet.Masked(), dev, table))
		if subnet.Contains(addr) {
			dialled = subnet.Masked()
		}
	}
	replies := fmt.Sprintf(" -m connmark --mark %s -m conntrack --ctdir REPLY -j MARK --set-xmark %[1]s", mark)
	commands = append(commands,
		fmt.Sprintf("%s route replace default via %s dev %s table %d", ip, via, dev, table),
		fmt.Sprintf("%s rule add fwmark %s lookup %d pref 1", ip, mark, table),
		fmt.Sprintf("%sPREROUTING -i %s -d %s -m conntrack --ctstate NEW -j CONNMARK --set-xmark %s", mangle, dev, dialled, mark),
		mangle+"PREROUTING"+replies, mangle+"OUTPUT"+replies)
	if family == services.IPv4 {
		commands = append(commands, shell("sysctl", "-w", "net/ipv4/conf/"+link.Name+"/rp_filter=2"))
	}
	f := run("%s", strings.Join(commands, " && "))
	if !router.IsValid() {
		f = byHand("with the address of that LAN's router for ROUTER, run: %s", f.text)
	}
	return f.and("That uses the low eight bits of marks, and loosens the link's reverse-path filter. Make the same changes at boot.")
}
