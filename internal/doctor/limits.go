package doctor

import (
	"slices"
	"strings"

	"stillproxy/internal/iptables"
	"stillproxy/internal/screen"
	"stillproxy/render"
	"stillproxy/services"
)

// nearlyFull leaves time to act.
func nearlyFull(used, limit int) bool { return limit > 0 && used*10 >= limit*8 }

func checkConntrack(e *exam) {
	used, _ := e.machineNumber("proc/sys/net/netfilter/nf_conntrack_count")
	if limit, _ := e.machineNumber("proc/sys/net/netfilter/nf_conntrack_max"); nearlyFull(used, limit) {
		e.found(run("sysctl -w net.netfilter.nf_conntrack_max=%d", 2*max(used, limit)).and("Put the same in a file in /etc/sysctl.d, to keep it after a reboot."),
			"the conntrack table holds %d of %d flows: once it is full, new connections are dropped", used, limit)
	}
}

func checkAffinity(e *exam) {
	limit, _ := e.machineNumber("sys/module/xt_recent/parameters/ip_list_tot")
	var crowded []services.Name
	most := 0
	for _, s := range e.Catalog.Services() {
		if clients := e.mostClients(s); nearlyFull(clients, limit) {
			crowded, most = append(crowded, s.Name), max(most, clients)
		}
	}
	if len(crowded) == 0 {
		return
	}
	larger := max(10_000, 10*limit)
	c := run("echo 'options xt_recent ip_list_tot=%d' > /etc/modprobe.d/stillproxy-affinity.conf", larger).
		and("The module reads this only when it is loaded, so it counts from the next reboot.")
	if m := e.modules(); !m.modular || strings.Contains(m.builtIn, "/xt_recent.ko") {
		c = byHand("add xt_recent.ip_list_tot=%d to the kernel's command line, and reboot", larger)
	}
	e.found(c, "an endpoint of %s has %d clients under session affinity, and the kernel remembers %d for each: beyond that, the oldest lose their endpoint",
		screen.Some(crowded, 3), most, limit)
}

// mostClients returns the length of a service's longest list of clients.
func (e *exam) mostClients(s *services.Service) (most int) {
	if s.StickyFor() == 0 {
		return 0
	}
	for _, family := range e.served {
		for _, pick := range render.Picks(s) {
			for _, rule := range e.tables[family].dump[render.NAT.String()].Rules(pick.Chain) {
				words := iptables.Words(rule)
				if i := slices.Index(words, "--name"); i >= 0 && slices.Contains(words, "--set") {
					list, _ := e.machineText("proc/net/xt_recent/" + words[i+1])
					most = max(most, strings.Count(list, "src="))
				}
			}
		}
	}
	return most
}
