package announce

import (
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/plan"
	"stillproxy/route"
	"stillproxy/services"
)

// sampleSize is how many endpoints stand for a port.
const sampleSize = 4

// Use is what this node knows of its means to serve one address.
type Use struct {
	ports []port
	// doubts counts the signs that endpoints may be out of reach. Only probes can confirm them.
	doubts int
	// Blocked means that this node's rules stop what clients send to the address.
	// Dropping means that real connections show that, so only a holder can have it.
	Blocked, Dropping bool
	// Stale means that only the rules of an earlier run serve it.
	Stale bool
}

// port is a service's port at an address.
type port struct {
	service   services.Name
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
	ranges  []netip.Prefix
	catalog *services.Catalog
	users   map[services.Name]*services.Service

	host   *dataplane.Host
	routes map[netip.Addr]way // to the sampled endpoints, on that host
}

// way is how the host reaches an endpoint. direct means that it has had a route other than the default one.
type way struct{ lost, direct bool }

// Uses returns the external and load balancer IPs in the ranges that the catalog serves.
// The host is nil if it could not be read.
func (u *Users) Uses(
	ranges []netip.Prefix, catalog *services.Catalog, failing services.Failing, host *dataplane.Host,
) map[netip.Addr]Use {
	uses := map[netip.Addr]Use{}
	if len(ranges) == 0 || catalog == nil {
		*u = Users{}
		return uses
	}
	u.follow(ranges, catalog)
	here, routes := &services.Locality{}, map[netip.Addr]way{}
	if host != nil {
		here = &host.Locality
	}
	for name, s := range u.users {
		for _, p := range s.Ports {
			for _, addr := range u.floating(s, p) {
				targets := func(policy services.Policy, failing services.ProbeSet) []services.Target {
					return plan.Targets(s, p, services.FamilyOf(addr), policy, failing, here)
				}
				use, usable := uses[addr], targets(s.ExternalPolicy, failing[name])
				out := port{service: name, tcp: p.Protocol == services.TCP}
				out.elsewhere = len(usable) == 0 && len(targets(services.PolicyCluster, failing[name])) > 0
				if len(usable) == 0 && !out.elsewhere {
					usable = targets(s.ExternalPolicy, nil) // They may fail their checks only from here.
				}
				for i, size := 0, min(len(usable), sampleSize); i < size; i++ {
					at := usable[i*len(usable)/size].Address
					routes[at.Addr()] = u.wayTo(at.Addr(), host)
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
	return uses
}

func (u *Users) follow(ranges []netip.Prefix, catalog *services.Catalog) {
	if !slices.Equal(ranges, u.ranges) {
		u.ranges, u.catalog, u.users = ranges, nil, map[services.Name]*services.Service{}
	}
	for _, change := range catalog.ChangesSince(u.catalog) {
		delete(u.users, change.Name)
		if s := change.After; s != nil && len(u.floating(s, services.Port{})) > 0 {
			u.users[change.Name] = s
		}
	}
	u.catalog = catalog
}

// floating returns the addresses in the ranges at which a port is served.
func (u *Users) floating(s *services.Service, p services.Port) []netip.Addr {
	return slices.DeleteFunc(p.NotAt.Without(slices.Concat(s.ExternalIPs, s.LoadBalancerIPs)), func(addr netip.Addr) bool {
		return !s.ProxiedIn(services.FamilyOf(addr)) || !services.InRanges(u.ranges, addr)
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
