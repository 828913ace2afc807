package doctor

import (
	"net/netip"
	"slices"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/services"
)

type untracked struct {
	walls     [2][]*wall // the raw table's, by family
	listeners map[listenPort][]listener
}

// hostAnswers reports whether a program of the host has taken a service's address
// and port on purpose, as NodeLocal DNSCache does: the host holds the address, the
// program listens, and a NOTRACK rule keeps the packets from our rules.
func (e *exam) hostAnswers(protocol services.Protocol, at netip.AddrPort) bool {
	if !e.owns(at.Addr()) {
		return false
	}
	if e.untracked == nil {
		e.untracked = &untracked{listeners: e.listeners()}
		for family, t := range e.tables {
			e.untracked.walls[family] = iptablesWalls(iptables.Dump{"raw": t.dump["raw"]}, true)
		}
	}
	// Such rules come in pairs, also for a program that needs one protocol alone.
	all := slices.Concat(e.untracked.listeners[listenPort{services.TCP, at.Port()}], e.untracked.listeners[listenPort{services.UDP, at.Port()}])
	if !slices.ContainsFunc(all, func(l listener) bool { return l.hears(at.Addr()) }) {
		return false
	}
	v := view{packet: &packet{protocol: protocol, dialled: at, dialsHost: true}}
	return slices.ContainsFunc(e.untracked.walls[services.FamilyOf(at.Addr())], func(w *wall) bool {
		result, by := new(walker).walk(w, w.entry, v)
		return result == block && (by.rule.target == "CT" || by.rule.target == "NOTRACK")
	})
}
