package daemon

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/internal/version"
)

// node returns what anyone on the network may know, but for the state.
func (d *daemon) node() control.Node {
	s := d.result.Settings
	staleAfter := "off"
	if s.StaleAfter > 0 {
		staleAfter = s.StaleAfter.String()
	}
	node := control.Node{
		Node: s.NodeName, Version: version.Version, Revision: d.result.Catalog.Revision(),
		LastSync: d.sync.last, SourceRevision: d.sync.sourceRevision,
		Settings: map[string]string{
			"service_cidr": sortedList(d.result.ServiceCIDRs), "cluster_cidr": sortedList(s.ClusterCIDRs),
			"masquerade_all": fmt.Sprint(s.MasqueradeAll), "max_removal": fmt.Sprint(s.MaxRemoval), "stale_after": staleAfter,
			"dns.address": sortedList(s.DNS.Addresses), "dns.domain": s.DNS.Domain,
		},
	}
	if a := s.Announce; len(a.Addresses) > 0 {
		node.Settings["announce.addresses"], node.Settings["announce.peers"] = sortedList(a.Addresses), sortedList(a.Peers)
	}
	return node
}

func sortedList[T any](items []T) string {
	texts := screen.Texts(items)
	slices.Sort(texts)
	return cmp.Or(strings.Join(texts, ","), "none")
}
