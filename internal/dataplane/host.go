// Package dataplane is the one way from services to the kernel. The daemon and
// apply write through a Syncer; render, diff, explain and doctor look at the
// same Host and the same plans.
package dataplane

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/config"
	"stillproxy/internal/plan"
	"stillproxy/internal/source"
	"stillproxy/route"
	"stillproxy/services"
)

// Input is the active configuration.
type Input struct {
	Settings      *config.Settings
	Catalog       *services.Catalog
	ServiceRanges []netip.Prefix

	// Only a daemon has the rest.
	Failing  services.Failing
	DNSPort  uint16
	Floating []netip.Addr
	// LastFlannel is used instead of flannel's file, which goes while flannel
	// restarts. The pods stay where they are.
	LastFlannel route.Flannel
}

// InputOf returns what the sources say, with no health results and no DNS.
func InputOf(r *source.Result) Input {
	return Input{Settings: r.Settings, Catalog: r.Catalog, ServiceRanges: r.ServiceCIDRs}
}

// node returns what the sources record of this host.
func (in Input) node() services.Node { return in.Catalog.Cluster().Node(in.Settings.NodeName) }

// Host is the host as one set of settings sees it, at one moment.
type Host struct {
	Net       *route.Host
	Flannel   route.Flannel
	Locality  services.Locality
	PodRanges []netip.Prefix
	// Guessed lists the pod ranges that are only the bridge's subnets.
	Guessed []netip.Prefix
	// Private holds the pod ranges that only this host knows, each with its bridge.
	Private map[netip.Prefix]string
	// NodePortRanges is nodeport_addresses, with "primary" worked out.
	NodePortRanges []netip.Prefix
	Warnings       []string

	node          services.Node
	openBridge    [2]string // by family
	formerBridges [2][]string
	separateLANs  [2][]string
	dockerBridges []string
	deadLinks     []route.DeadLink
}

// Survey looks at the host. It needs no privilege and changes nothing.
func Survey(in Input) (*Host, error) {
	net, err := route.Inspect(route.Wanted{Bridge: in.Settings.Bridge, ServiceRanges: in.ServiceRanges})
	if err != nil {
		return nil, err
	}
	s := &Host{Net: net, Locality: net.Locality(in.Settings.NodeName), Private: map[netip.Prefix]string{}}
	s.node = in.node()
	s.Locality.Zone = cmp.Or(in.Settings.Zone, s.node.Zone)
	if s.NodePortRanges = in.Settings.NodePortAddresses; in.Settings.NodePortPrimary {
		if err := s.findPrimary(); err != nil {
			return nil, err
		}
	}
	if s.Flannel, err = route.ReadFlannel(in.Settings.FlannelEnv); err != nil {
		s.Warnings = append(s.Warnings, err.Error())
	}
	if len(s.Flannel.Networks) == 0 {
		s.Flannel = in.LastFlannel
	}
	for _, family := range services.Families() {
		pods := family.Ranges(in.Settings.ClusterCIDRs)
		if len(pods) == 0 {
			pods = family.Ranges(s.Flannel.Networks)
		}
		private := net.PrivateNetworks(family, pods)
		maps.Copy(s.Private, private)
		if len(pods) == 0 {
			pods = family.Ranges(s.Locality.BridgeSubnets)
			s.Guessed = append(s.Guessed, pods...)
		} else {
			pods = slices.Concat(pods, slices.SortedFunc(maps.Keys(private), netip.Prefix.Compare))
		}
		s.PodRanges = append(s.PodRanges, pods...)
		s.separateLANs[family] = net.SeparateLANs(family)
		if route.AllBridgesFiltered(family) {
			continue
		}
		if net.HasBridge() {
			s.openBridge[family] = net.Bridge.Name
		}
		s.formerBridges[family] = net.FormerBridges(family)
	}
	s.deadLinks, s.dockerBridges = net.DeadLinks(s.PodRanges), net.DockerBridges()
	return s, nil
}

// Plan returns what one family should do on this host.
func (s *Host) Plan(family services.Family, in Input) *plan.Plan {
	return plan.New(family, in.Catalog, in.Failing, plan.Host{
		Locality:        s.Locality,
		ServiceRanges:   s.Net.FreeRanges(),
		PodRanges:       s.PodRanges,
		NodePortRanges:  s.NodePortRanges,
		Attached:        s.Net.Attached(s.PodRanges),
		ProtectedPorts:  in.Settings.ProtectedPorts,
		MasqueradeAll:   in.Settings.MasqueradeAll,
		MarkBit:         in.Settings.MasqueradeBit,
		OpenBridge:      s.openBridge[family],
		FormerBridges:   s.formerBridges[family],
		DockerBridges:   s.dockerBridges,
		PrivateNetworks: s.Private,
		SeparateLANs:    s.separateLANs[family],
		DNSAddresses:    in.Settings.DNS.Addresses,
		DNSPort:         in.DNSPort,
		Floating:        in.Floating,
	})
}

// Needs reports whether there is anything to serve in the family. Where there is
// not, a kernel without our rules gets none.
func (in Input) Needs(family services.Family) bool {
	return len(family.Ranges(in.ServiceRanges)) > 0 ||
		in.DNSPort != 0 && slices.ContainsFunc(in.Settings.DNS.Addresses, family.Has) ||
		in.Catalog.Size().Proxied[family] > 0
}

func (in Input) missingRanges() (warnings []string) {
	for _, family := range services.Families() {
		if in.Settings.Bridge != route.NoBridge && len(family.Ranges(in.ServiceRanges)) == 0 && in.Catalog.Size().ClusterIPs[family] > 0 {
			warnings = append(warnings, fmt.Sprintf("no %s service range is known, so no route is set and unused addresses are not refused: set service_cidr", family))
		}
	}
	return warnings
}
