package nftables

import (
	"strings"

	"stillproxy/render"
)

var roles = map[string]render.Role{
	chainServices: render.RoleDispatch, chainDNS: render.RoleDNS, chainRefuse: render.RoleRefuse, chainSource: render.RoleHairpin,
	chainSNATCluster: render.RoleCluster, chainSNATAll: render.RoleExternal, chainSNATHost: render.RoleExternal,
	addressSpace.pick(): render.RolePick, nodePortSpace.pick(): render.RolePick, "pick": render.RolePick, "local": render.RolePickLocal,
	"balancer": render.RoleFirewall, "external": render.RoleExternal, "allow": render.RoleAllow, "snat": render.RoleSource,
}

// RoleOf tells a chain's job by its name. local means that it serves a Local external traffic policy.
func RoleOf(chain string) (role render.Role, local bool) {
	job, _, _ := strings.Cut(chain, "/")
	return max(roles[job], render.RoleFrame), job == "external" || job == chainSNATHost
}
