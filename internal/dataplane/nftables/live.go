package nftables

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/render"
	"stillproxy/services"
)

// Live is the kernel's table, for following a packet through it. It reads only the
// chains that are asked for, and has the kernel look up each key, so its cost does
// not grow with the services. It is for one goroutine.
type Live struct {
	// Bases is empty for a dormant table.
	Bases []BaseChain

	reader
	found map[backend.Key]lookup
}

// BaseChain is a chain that hangs on a hook.
type BaseChain struct {
	Name           string
	Hook, Priority int
	NAT, Drops     bool
}

// lookup holds the attributes of an element, or nil.
type lookup struct {
	element []byte
	comment string
	err     error
}

// OpenLive returns nil where the kernel has no table of ours.
func OpenLive(family services.Family) (*Live, error) {
	socket, err := netfilter.Open()
	if err != nil {
		return nil, fmt.Errorf("cannot read nftables: %w", err)
	}
	l := &Live{reader: reader{socket, family}, found: map[backend.Key]lookup{}}
	head, err := l.get(unix.NFT_MSG_GETTABLE, TableName)
	var chains [][]byte
	if head != nil && netfilter.Uint32(head, unix.NFTA_TABLE_FLAGS)&unix.NFT_TABLE_F_DORMANT == 0 {
		chains, err = l.list(unix.NFT_MSG_GETCHAIN, TableName)
	}
	if head == nil || err != nil {
		socket.Close()
		return nil, err
	}
	for _, c := range chains {
		if h := netfilter.Get(c, unix.NFTA_CHAIN_HOOK); h != nil {
			l.Bases = append(l.Bases, BaseChain{
				netfilter.Text(c, unix.NFTA_CHAIN_NAME), int(netfilter.Uint32(h, unix.NFTA_HOOK_HOOKNUM)), int(int32(netfilter.Uint32(h, unix.NFTA_HOOK_PRIORITY))),
				netfilter.Text(c, unix.NFTA_CHAIN_TYPE) == "nat", netfilter.Uint32(c, unix.NFTA_CHAIN_POLICY) != policyAccept,
			})
		}
	}
	return l, nil
}

// Rules reads one chain. If that fails, its one rule cannot be judged.
func (l *Live) Rules(chain string) (rules []*LiveRule) {
	messages, err := l.list(unix.NFT_MSG_GETRULE, TableName, netfilter.Name(unix.NFTA_RULE_CHAIN, chain))
	if err != nil {
		return []*LiveRule{{Text: "that cannot be read (" + err.Error() + ")", Effect: Effect{Verb: "error", Chance: 1}}}
	}
	for _, raw := range messages {
		rules = append(rules, l.compile(raw))
	}
	return rules
}

// find asks for the element that a packet with the key would meet.
func (l *Live) find(set string, key []byte) lookup {
	at := elementKey(set, string(key))
	found, asked := l.found[at]
	if asked {
		return found
	}
	take := func(_ backend.Key, e backend.Object, attributes []byte) {
		found.element, found.comment = attributes, e.Comment
	}
	found.err = l.lookUp(set, key, take)
	if found.element == nil {
		// A kernel that refuses the question has no wildcards.
		_ = l.lookUp(set, nil, take)
	}
	l.found[at] = found
	return found
}

var roles = map[string]render.Role{
	chainServices: render.RoleDispatch, chainDNS: render.RoleDNS, chainRefuse: render.RoleRefuse, chainSource: render.RoleHairpin,
	chainSNATCluster: render.RoleCluster, chainSNATAll: render.RoleExternal, chainSNATHost: render.RoleExternal,
	addressSpace.pick(): render.RolePick, nodePortSpace.pick(): render.RolePick, "pick": render.RolePick, "local": render.RolePickLocal,
	"balancer": render.RoleFirewall, "external": render.RoleExternal, "allow": render.RoleAllow,
}

// RoleOf tells a chain's job by its name. local means that it serves a Local external traffic policy.
func RoleOf(chain string) (role render.Role, local bool) {
	job, _, _ := strings.Cut(chain, "/")
	return max(roles[job], render.RoleFrame), job == "external" || job == chainSNATHost
}
