package iptables

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"stillproxy/render"
	"stillproxy/services"
)

// loadLegacyModule brings back ip_tables or ip6_tables, which firewalld before
// 1.0 unloads when it stops. The kernel loads every other module when a rule
// needs it; for these iptables runs modprobe, which the unit does not allow.
//
// Asked for a link that it lacks, the kernel loads the module "netdev-NAME" for
// a caller with CAP_NET_ADMIN. The package's modprobe.conf has those aliases.
func loadLegacyModule(family services.Family) {
	module := [...]string{"ip_tables", "ip6_tables"}[family]
	if _, err := os.Stat("/proc/self/net/" + module + "_names"); err == nil {
		return
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer func() { _ = unix.Close(socket) }()
	if request, err := unix.NewIfreq("still-" + family.String()); err == nil {
		// There is never such a link. If the module stays away, iptables says so.
		_ = unix.IoctlIfreq(socket, unix.SIOCGIFINDEX, request)
	}
}

// ModulesFor lists the kernel modules that the wanted rules need, and ours in the
// dump do not show to work. Any one of each inner list will do.
func (d Dump) ModulesFor(family services.Family, wanted render.RuleSet) (needs [][]string) {
	working := extensionsOf(d.Ours())
	for name := range extensionsOf(wanted) {
		if names := providers(family, name); names != nil && !working[name] {
			needs = append(needs, names)
		}
	}
	return needs
}

// providers gives the modules of which one provides a match or target. Their
// names have changed between kernels.
func providers(family services.Family, name string) []string {
	own := [...]string{"ipt_", "ip6t_"}[family]
	switch name {
	case "ACCEPT", "DROP", "RETURN", "icmp6":
		return nil
	case "tcp", "udp":
		return []string{"xt_tcpudp"}
	case "DNAT", "SNAT":
		return []string{"xt_nat"}
	case "MARK", "CONNMARK":
		return []string{"xt_" + strings.ToLower(name)}
	case "REJECT":
		return []string{own + name}
	}
	return []string{"xt_" + name, own + name}
}

// extensionsOf lists the matches and targets that rules use.
func extensionsOf(rules render.RuleSet) map[string]bool {
	names := map[string]bool{}
	for _, chains := range rules {
		for _, text := range chains {
			var flag string
			for word := range strings.FieldsSeq(text) {
				if flag == "-m" || flag == "-j" && !isOurs(word) {
					names[word] = true
				}
				flag = word
			}
		}
	}
	return names
}
