package render

import "strings"

// Role is the job of a chain, for those who read rules back from a kernel.
type Role uint8

// The roles. The package comment draws where each stands.
const (
	RoleForeign   Role = iota // someone else's chain, or no chain at all
	RoleFrame                 // ours, with none of the jobs below
	RoleDispatch              // finds a service by address or node port
	RoleHairpin               // masquerades an endpoint that reaches itself
	RoleCluster               // marks a connection to a cluster IP
	RoleDNS                   // leads to built-in DNS
	RoleRefuse                // has the filter table refuse the connection
	RoleDrop                  // has the filter table drop the connection
	RoleDeny                  // refuses or drops, as the marks say
	RoleFirewall              // load balancer source ranges
	RoleExternal              // the external traffic policy
	RolePick                  // picks one of all endpoints
	RolePickLocal             // picks one of this node's endpoints
	RoleAllow                 // allow_from
	RoleSource                // source_address
)

var rolesByName = map[string]Role{
	chainAddresses: RoleDispatch, chainNodePorts: RoleDispatch, chainHairpin: RoleHairpin,
	chainCluster: RoleCluster, chainDNS: RoleDNS, chainRefuse: RoleRefuse, chainDrop: RoleDrop, chainDeny: RoleDeny,
}

var rolesByPrefix = map[string]Role{
	prefixAddressTree: RoleDispatch, prefixNodePortTree: RoleDispatch, prefixHairpinTree: RoleHairpin,
	prefixFirewall: RoleFirewall, prefixExternal: RoleExternal, prefixService: RolePick, prefixLocal: RolePickLocal,
	prefixAllow: RoleAllow, prefixSource: RoleSource, prefixEndpoint: RoleFrame,
}

// RoleOf tells a chain's job by its name. The hash is what the name ends in, if
// anything: the chains of one service port share it.
func RoleOf(chain string) (role Role, hash string) {
	if !strings.HasPrefix(chain, ChainPrefix) {
		return RoleForeign, ""
	}
	if role, known := rolesByName[chain]; known {
		return role, ""
	}
	if strings.HasPrefix(chain, prefixRanges) {
		return RoleAllow, "" // It belongs to no one service.
	}
	cut := strings.LastIndexByte(chain, '-') + 1
	if role, known := rolesByPrefix[chain[:cut]]; known {
		return role, chain[cut:]
	}
	return RoleFrame, ""
}
