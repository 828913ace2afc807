// Package render spells a plan and its changes as iptables rules, and those as
// iptables-restore text. It decides no policy, and does no input or output.
//
// Every decision is made in the nat table, so one atomic write changes a
// service. The filter table only carries out what the marks say.
//
//	nat PREROUTING, OUTPUT
//	└─ STILL-SERVICES
//	   ├─ STILL-DNS                      built-in DNS
//	   ├─ STILL-CLUSTER                  marks a connection to a cluster IP
//	   ├─ STILL-ADDRESSES ─ STILL-AT-*   a tree of addresses and ports
//	   ├─ STILL-FLOATING                 the rest of a floating address: ping, or a refusal
//	   └─ STILL-NODEPORTS ─ STILL-NP-*   a tree of node ports
//	      both trees lead to the chains of one service port:
//	      STILL-FW-*    load balancer source ranges
//	      STILL-EXT-*   traffic policy for external addresses and node ports
//	      STILL-SVC-*   picks an endpoint; STILL-SVL-* picks a local one. Among many, further STILL-SVC-* or STILL-SVL-* follow
//	      STILL-ALW-*   allow_from; a long list is in STILL-FROM-*, once for all services that have it
//	      STILL-SEP-*   an endpoint whose address is the service's own
//	nat POSTROUTING
//	└─ STILL-POSTROUTING
//	   ├─ STILL-MATCH                    masquerades
//	   │  └─ STILL-SOURCES, STILL-SOURCE-NODEPORTS ─ STILL-SA-*, STILL-SP-*
//	   │     └─ STILL-SRC-*              source_address
//	   └─ STILL-HAIRPIN ─ STILL-HP-*
//	filter INPUT, FORWARD, OUTPUT
//	├─ STILL-GUARD-* ─ STILL-MATCH       first: refuses or drops, in STILL-DENY
//	│  ├─ STILL-STRAY ─ STILL-ST-*       drops replies that come before their connection is picked up
//	│  └─ STILL-LAN ─ STILL-LAN-TO       drops what is only passing from one LAN to another
//	├─ STILL-DOCKER ─ STILL-DOCKER-TO    ahead of Docker's isolation: on to STILL-FORWARD
//	└─ STILL-INPUT, STILL-FORWARD        last: accepts
//	   ├─ STILL-MATCH
//	   ├─ STILL-OPEN-PORTS ─ STILL-OP-*  health check node ports
//	   └─ STILL-OPEN-OWN ─ STILL-OO-*    what STILL-SEP-* left untranslated
//
// The mangle table only logs samples of connections; see Watch.
//
// One bit is used twice. In the connection mark it says that the connection is ours.
// In the packet mark it asks for masquerading or, on a connection of ours that got no
// endpoint, for a drop in place of a refusal. Other programs may use the same
// bit, so nothing is done on a mark alone: STILL-MATCH, with its trees STILL-MA-*
// and STILL-MP-*, goes on to STILL-MATCHED only if the client dialled a service.
//
// The names never change: people's scripts look for them, and a new release
// takes over the chains of the old one under running traffic. Rules are spelt
// as iptables-save prints them, so comparing with the kernel is comparing text.
package render

import (
	"crypto/sha256"
	"encoding/base32"

	"stillproxy/services"
)

// ChainPrefix starts the name of every chain of ours.
const ChainPrefix = "STILL-"

const (
	chainServices    = "STILL-SERVICES"
	chainAddresses   = "STILL-ADDRESSES"
	chainNodePorts   = "STILL-NODEPORTS"
	chainPostrouting = "STILL-POSTROUTING"
	chainHairpin     = "STILL-HAIRPIN"
	chainDNS         = "STILL-DNS"
	chainFloating    = "STILL-FLOATING"

	chainMatch          = "STILL-MATCH"
	chainMatchAddresses = "STILL-MATCH-ADDRESSES"
	chainMatchPorts     = "STILL-MATCH-NODEPORTS"
	chainSources        = "STILL-SOURCES"
	chainSourcePorts    = "STILL-SOURCE-NODEPORTS"
	chainMatched        = "STILL-MATCHED"

	chainCluster = "STILL-CLUSTER"
	chainMasq    = "STILL-MASQ"
	chainKeep    = "STILL-KEEP"
	chainRelease = "STILL-RELEASE"
	chainRefuse  = "STILL-REFUSE"
	chainDrop    = "STILL-DROP"

	chainGuardInput   = "STILL-GUARD-INPUT"
	chainGuardForward = "STILL-GUARD-FORWARD"
	chainGuardOutput  = "STILL-GUARD-OUTPUT"
	chainStray        = "STILL-STRAY"
	chainDeny         = "STILL-DENY"
	chainInput        = "STILL-INPUT"
	chainForward      = "STILL-FORWARD"
	chainOpenPorts    = "STILL-OPEN-PORTS"
	chainOpenOwn      = "STILL-OPEN-OWN"
	chainLAN          = "STILL-LAN"
	chainLANTo        = "STILL-LAN-TO"
	chainDocker       = "STILL-DOCKER"
	chainDockerTo     = "STILL-DOCKER-TO"

	prefixService  = "STILL-SVC-"
	prefixLocal    = "STILL-SVL-"
	prefixExternal = "STILL-EXT-"
	prefixFirewall = "STILL-FW-"
	prefixAllow    = "STILL-ALW-"
	prefixRanges   = "STILL-FROM-"
	prefixSource   = "STILL-SRC-"
	prefixEndpoint = "STILL-SEP-"

	prefixAddressTree  = "STILL-AT-"
	prefixNodePortTree = "STILL-NP-"
	prefixHairpinTree  = "STILL-HP-"
	prefixStrayTree    = "STILL-ST-"
	prefixOpenPortTree = "STILL-OP-"
	prefixOpenOwnTree  = "STILL-OO-"

	prefixSourceAddressTree = "STILL-SA-"
	prefixSourcePortTree    = "STILL-SP-"
	prefixMatchAddressTree  = "STILL-MA-"
	prefixMatchPortTree     = "STILL-MP-"
)

// suffix is the hash that kube-proxy puts in its chain names.
func suffix(text string) string {
	sum := sha256.Sum256([]byte(text))
	return base32.StdEncoding.EncodeToString(sum[:10])
}

// portName is "namespace/name:port", which comments show and chain names hash.
func portName(service services.Name, label string) string {
	return service.Namespace + "/" + service.Name + ":" + label
}

// Placement says where in a built-in chain a jump belongs.
type Placement uint8

const (
	// AtTop puts the jump first. Others may put their rules ahead of it later.
	AtTop Placement = iota
	// AheadOfAccepts also moves it back up past a rule that lets packets by.
	AheadOfAccepts
	// AfterDrops puts it behind all that may drop a packet for a reason, and
	// ahead of a final rule that rejects everything.
	AfterDrops
)

// Jump is a rule of ours in a built-in chain. It has no match.
type Jump struct {
	Table     Table
	From, To  string
	Placement Placement
	// AheadOf, if set, starts the name of a chain of Docker's. The jump then stands
	// just ahead of the one to that chain, and is left out where there is none.
	AheadOf string
}

// Jumps returns every jump, in an order in which no packet is translated before
// the chains that finish the job are reachable. Remove them in reverse.
func Jumps() []Jump {
	return []Jump{
		{Filter, "INPUT", chainGuardInput, AheadOfAccepts, ""},
		{Filter, "FORWARD", chainGuardForward, AheadOfAccepts, ""},
		{Filter, "OUTPUT", chainGuardOutput, AheadOfAccepts, ""},
		{Filter, "INPUT", chainInput, AfterDrops, ""},
		{Filter, "FORWARD", chainForward, AfterDrops, ""},
		{Filter, "FORWARD", chainDocker, AfterDrops, "DOCKER-ISOLATION"},
		{Filter, "FORWARD", chainDockerTo, AfterDrops, "DOCKER-FORWARD"},
		{NAT, "POSTROUTING", chainPostrouting, AheadOfAccepts, ""},
		{NAT, "PREROUTING", chainServices, AtTop, ""},
		{NAT, "OUTPUT", chainServices, AtTop, ""},
	}
}
