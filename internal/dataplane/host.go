// Package dataplane is the one way from services to the kernel. The daemon and
// apply write through a Syncer; render, diff, explain and doctor look at the
// same Host and the same plans.
package dataplane

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/conditions"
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
	// Elsewhere are the floating source addresses that this node does not hold.
	Elsewhere []netip.Addr
	// LastFlannel is used instead of flannel's file, which goes while flannel
	// restarts. The pods stay where they are.
	LastFlannel route.Flannel
	// LastOverlays is Host.Overlays of the survey before.
	LastOverlays map[netip.Prefix]string
}

// InputOf returns what the sources say, with no health results and no DNS.
func InputOf(r *source.Result) Input {
	return Input{Settings: r.Settings, Catalog: r.Catalog, ServiceRanges: r.ServiceCIDRs}
}

// node returns what the sources record of this host.
func (in Input) node() services.Node { return in.Catalog.Cluster().Node(in.Settings.NodeName) }

func (in Input) picksUp() bool { return in.Catalog.Size().Portable > 0 }

// Net is the host's links and routes.
type Net = route.Host

// Host is the host as one set of settings sees it, at one moment.
type Host struct {
	*Net
	Flannel   route.Flannel
	Locality  services.Locality
	PodRanges []netip.Prefix
	// Guessed lists the pod ranges that are only the bridge's subnets.
	Guessed []netip.Prefix
	// Private holds the pod ranges that only this host knows, each with its bridge.
	Private map[netip.Prefix]string
	// Overlays names the overlay of each pod range that has one, or has had one while the daemon ran.
	Overlays map[netip.Prefix]string
	// NodePortRanges is nodeport_addresses, with "primary" worked out.
	NodePortRanges []netip.Prefix

	node          services.Node
	openBridge    [2]string // by family
	formerBridges [2][]string
	separateLANs  [2][]string
	dockerBridges []string
	warnings      []conditions.Condition
}

// Survey looks at the host. It needs no privilege and changes nothing.
func Survey(in Input) (*Host, error) {
	net, err := route.Inspect(route.Wanted{Bridge: in.Settings.Bridge, ServiceRanges: in.ServiceRanges, PickUp: in.picksUp()})
	if err != nil {
		return nil, err
	}
	s := &Host{Net: net, Locality: net.Locality(in.Settings.NodeName), Private: map[netip.Prefix]string{}}
	s.node = in.node()
	s.Locality.Zone = cmp.Or(in.Settings.Zone, s.node.Zone)
	s.NodePortRanges = in.Settings.NodePortAddresses
	if in.Settings.NodePortPrimary {
		s.findPrimary()
	}
	if s.Flannel, err = route.ReadFlannel(in.Settings.FlannelEnv); err != nil {
		s.warn(flannelFile, "%v", err)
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
		if net.Bridge.IsBridge() {
			s.openBridge[family] = net.Bridge.Name
		}
		s.formerBridges[family] = net.FormerBridges(family)
	}
	net.SetPodRanges(s.PodRanges)
	s.Overlays = map[netip.Prefix]string{}
	for _, pods := range s.PodRanges {
		if link := net.Find(func(l *route.Link) bool { return l.Overlay && slices.ContainsFunc(l.Addresses, pods.Overlaps) }); link != nil {
			s.Overlays[pods] = link.Name
		} else if name := in.LastOverlays[pods]; name != "" {
			s.Overlays[pods] = name
		}
	}
	s.dockerBridges = net.DockerBridges()
	for _, overlap := range net.Overlaps() {
		s.warnings = append(s.warnings, overlap.Condition())
	}
	return s, nil
}

var (
	flannelFile    = conditions.Define("flannel-env", conditions.Note)
	noServiceRange = conditions.Define("no-service-range", conditions.Note)
)

func (s *Host) warn(code conditions.Code, format string, args ...any) {
	s.warnings = append(s.warnings, code.New(format, args...))
}

// Conditions returns what is wrong with the host for serving the input.
func (s *Host) Conditions(in Input) []conditions.Condition {
	all := slices.Clone(s.warnings)
	for _, family := range services.Families() {
		if in.Settings.Bridge != route.NoBridge && len(family.Ranges(in.ServiceRanges)) == 0 && in.Catalog.Size().ClusterIPs[family] > 0 {
			all = append(all, noServiceRange.New("no %s service range is known, so no route is set and unused addresses are not refused: set service_cidr", family))
		}
		all = append(all, sourceWarnings(s.Plan(family, in), in.Settings.Announce.Addresses)...)
	}
	return all
}

// Plan returns what one family should do on this host.
func (s *Host) Plan(family services.Family, in Input) *plan.Plan {
	return plan.New(family, in.Catalog, in.Failing, plan.Host{
		Locality:        s.Locality,
		ServiceRanges:   s.FreeRanges(),
		PodRanges:       s.PodRanges,
		NodePortRanges:  s.NodePortRanges,
		Attached:        s.Attached(s.PodRanges),
		ProtectedPorts:  in.Settings.ProtectedPorts,
		MasqueradeAll:   in.Settings.MasqueradeAll,
		MarkBit:         in.Settings.MasqueradeBit,
		OpenBridge:      s.openBridge[family],
		FormerBridges:   s.formerBridges[family],
		DockerBridges:   s.dockerBridges,
		PrivateNetworks: s.Private,
		SeparateLANs:    s.separateLANs[family],
		GatewayLinks:    gatewayLinks(s.Net, s.separateLANs[family], family, in),
		DNSAddresses:    in.Settings.DNS.Addresses,
		DNSPort:         in.DNSPort,
		Floating:        in.Floating,
		Elsewhere:       in.Elsewhere,
		Subnets:         s.subnets(in.Catalog),
	})
}

// Needs reports whether there is anything to serve in the family. Where there is
// not, a kernel without our rules gets none.
func (in Input) Needs(family services.Family) bool {
	return len(family.Ranges(in.ServiceRanges)) > 0 ||
		in.DNSPort != 0 && slices.ContainsFunc(in.Settings.DNS.Addresses, family.Has) ||
		in.Catalog.Size().Proxied[family] > 0
}
