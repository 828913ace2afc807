package doctor

import (
	"strings"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// nearlyFull leaves time to act.
func nearlyFull(used, limit int) bool { return limit > 0 && used*10 >= limit*8 }

func checkConntrack(e *exam) {
	used, _ := e.machineNumber("proc/sys/net/netfilter/nf_conntrack_count")
	if limit, _ := e.machineNumber("proc/sys/net/netfilter/nf_conntrack_max"); nearlyFull(used, limit) {
		e.found(run("sysctl -w net.netfilter.nf_conntrack_max=%d", 2*max(used, limit)).and("Put the same in a file in /etc/sysctl.d, to keep it after a reboot."),
			"the conntrack table holds %d of %d connections: once it is full, new connections are dropped", used, limit)
	}
}

func checkAffinity(e *exam) {
	if e.native() {
		for _, family := range e.served {
			for _, p := range nftables.FullAffinity(e.host.Plan(family, e.Input)) {
				e.found(byHand("do what that says"), "%v", p)
			}
		}
		return
	}
	limit, _ := e.machineNumber("sys/module/xt_recent/parameters/ip_list_tot")
	var crowded []services.Name
	most := 0
	for _, s := range e.Catalog.Services() {
		if clients := iptables.AffinityClients(e.machine, s, limit/2); nearlyFull(clients, limit) {
			crowded, most = append(crowded, s.Name), max(most, clients)
		}
	}
	if len(crowded) == 0 {
		return
	}
	larger := max(10_000, 2*limit)
	// The last value counts, and this name sorts after the package's stillproxy.conf.
	c := run("echo 'options xt_recent ip_list_tot=%d' > /etc/modprobe.d/xt_recent-stillproxy.conf", larger).
		and("The module reads this only when it is loaded, so it counts from the next reboot.")
	if m := e.modules(); !m.modular || strings.Contains(m.builtIn, "/xt_recent.ko") {
		c = byHand("add xt_recent.ip_list_tot=%d to the kernel's command line, and reboot", larger)
	}
	e.found(c, "an endpoint of %s has %d clients under session affinity, and the kernel remembers %d for each: beyond that, the oldest lose their endpoint",
		screen.Some(crowded, 3), most, limit)
}
