package announce

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/plan"
	"stillproxy/route"
	"stillproxy/services"
)

// sampleSize is how many endpoints stand for a port. With routes it takes more, as
// all nodes may find the same ones dead, and none would keep the address.
const sampleSize, routedSampleSize = 4, 32

// Use is what this node knows of its means to serve one address.
type Use struct {
	ports []port // none at an address that is only a source, or a gateway
	// with is the lowest of the addresses that must have the same holder. It is not valid if none must.
	with   netip.Addr
	source bool // it is in a service's source_address
	// doubts counts the signs that endpoints may be out of reach. Only probes can confirm them.
	doubts int
	// Blocked means that this node's rules stop what clients send to the address.
	// Dropping means that real connections show that, so only a holder can have it.
	// Shut means that those rules let nothing through.
	Blocked, Dropping, Shut bool
	// Stale means that only the rules of an earlier run serve it.
	Stale bool
}

// port is a service's port at an address.
type port struct {
	service   services.Name
	unserved  bool // this node sends its connections to no endpoint
	elsewhere bool // under a Local policy, only other nodes have endpoints for it
	tcp       bool
	sample    []endpoint
}

type endpoint struct {
	netip.AddrPort
	routeLost bool
}

// Users follows the services that have floating addresses. The zero value is ready.
type Users struct {
	settings config.Announce
	catalog  *services.Catalog
	users    map[services.Name]*services.Service

	host   *dataplane.Host
	routes map[netip.Addr]way // to the sampled endpoints, on that host
}

// way is how the host reaches an endpoint. direct means that it has had a route other than the default one.
type way struct{ lost, direct bool }

// Uses returns the external and load balancer IPs in the ranges that the catalog serves,
// its source addresses there, and all that are together with one of those. The host is nil if it could not be read.
func (u *Users) Uses(
	settings config.Announce, catalog *services.Catalog, failing services.Failing, host *dataplane.Host,
) map[netip.Addr]Use {
	uses := map[netip.Addr]Use{}
	if len(settings.Addresses) == 0 || catalog == nil {
		*u = Users{}
		return uses
	}
	u.follow(settings, catalog)
	here, routes := &services.Locality{}, map[netip.Addr]way{}
	if host != nil {
		here = &host.Locality
	}
	limit := sampleSize
	if settings.RouteTable != 0 {
		limit = routedSampleSize
	}
	for name, s := range u.users {
		for _, p := range s.Ports {
			for _, addr := range u.floating(s, p) {
				targets := func(policy services.Policy, failing services.ProbeSet) []services.Target {
					return plan.Targets(s, p, services.FamilyOf(addr), policy, failing, here)
				}
				use, usable := uses[addr], targets(s.ExternalPolicy, failing[name])
				out := port{service: name, unserved: len(usable) == 0, tcp: p.Protocol == services.TCP}
				out.elsewhere = len(usable) == 0 && len(targets(services.PolicyCluster, failing[name])) > 0
				if len(usable) == 0 && !out.elsewhere {
					usable = targets(s.ExternalPolicy, nil) // They may fail their checks only from here.
				}
				for i, size := 0, min(len(usable), limit); i < size; i++ {
					at := usable[i*len(usable)/size].Address
					if _, known := routes[at.Addr()]; !known {
						routes[at.Addr()] = u.wayTo(at.Addr(), host)
					}
					out.sample = append(out.sample, endpoint{at, routes[at.Addr()].lost})
					if routes[at.Addr()].lost {
						use.doubts++
					}
				}
				use.ports = append(use.ports, out)
				use.doubts += len(failing[name])
				uses[addr] = use
			}
		}
	}
	u.host, u.routes = host, routes
	u.bundle(uses, settings.Together)
	return uses
}

// bundle adds the addresses that move with those in use, and says which move together.
func (u *Users) bundle(uses map[netip.Addr]Use, together [][]netip.Addr) {
	sets, used := unions{}, slices.Collect(maps.Keys(uses))
	for _, addrs := range together {
		sets.join(addrs...)
	}
	for _, s := range u.users {
		if sources := u.sources(s); len(sources) > 0 {
			sets.join(append(sources, u.floating(s, services.Port{})...)...)
			used = append(used, sources[0])
			for _, addr := range sources {
				use := uses[addr]
				use.source = true
				uses[addr] = use
			}
		}
	}
	inUse := map[netip.Addr]bool{}
	for _, addr := range used {
		inUse[sets.lowest(addr)] = true
	}
	for addr := range sets {
		if lowest := sets.lowest(addr); inUse[lowest] {
			use := uses[addr]
			use.with = lowest
			uses[addr] = use
		}
	}
}

func (u *Users) follow(settings config.Announce, catalog *services.Catalog) {
	if !slices.Equal(settings.Addresses, u.settings.Addresses) {
		u.settings, u.catalog, u.users = settings, nil, map[services.Name]*services.Service{}
	}
	for _, change := range catalog.ChangesSince(u.catalog) {
		delete(u.users, change.Name)
		if s := change.After; s != nil && len(u.floating(s, services.Port{}))+len(u.sources(s)) > 0 {
			u.users[change.Name] = s
		}
	}
	u.catalog = catalog
}

// floating returns the addresses in the ranges at which a port is served.
func (u *Users) floating(s *services.Service, p services.Port) []netip.Addr {
	return u.inRanges(s, p.NotAt.Without(slices.Concat(s.ExternalIPs, s.LoadBalancerIPs)))
}

// sources returns the service's source addresses in the ranges.
func (u *Users) sources(s *services.Service) []netip.Addr {
	return u.inRanges(s, slices.Clone(s.SourceAddress.Pool))
}

func (u *Users) inRanges(s *services.Service, addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
		return !s.ProxiedIn(services.FamilyOf(addr)) || !u.settings.Covers(addr)
	})
}

// wayTo asks the kernel once for each reading of the host.
func (u *Users) wayTo(addr netip.Addr, host *dataplane.Host) way {
	was, known := u.routes[addr]
	if known && host == u.host || host == nil {
		return was
	}
	hop := host.LookUp(route.Query{To: addr})
	switch errno, _ := errors.AsType[unix.Errno](hop.Err); {
	case errno.Temporary(): // A look-up that could not be made is no evidence.
		return was
	case host.ByDefault(hop): // That is where packets go once an overlay or a second link has gone.
		return way{was.direct || !leads(hop), was.direct}
	}
	return way{!leads(hop), was.direct || hop.Link != nil}
}

func leads(hop route.Hop) bool {
	return hop.IsLocal() || hop.Link != nil && hop.Link.Has(unix.IFF_RUNNING)
}

// Gateway is the host's way to clients beyond the LAN, in one family.
type Gateway struct {
	works bool
	link  int
	via   netip.Addr
}

// Gateways looks up the default routes.
func Gateways(host *route.Host) (found [2]Gateway) {
	for family, addr := range route.FarAway {
		if hop := host.LookUp(route.Query{To: addr}); leads(hop) && hop.Link != nil {
			found[family] = Gateway{true, hop.Link.Index, hop.Via}
		}
	}
	return found
}

// elsewhere names the Local services that only other nodes can serve.
func (u Use) elsewhere() (names []services.Name) {
	for _, p := range u.ports {
		if p.elsewhere {
			names = append(names, p.service)
		}
	}
	slices.SortFunc(names, services.Name.Compare)
	return names
}
