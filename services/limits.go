package services

import (
	"stillproxy/internal/conditions"
	"stillproxy/internal/tomlvalue"
)

// Limits on all sources together.
const (
	MaxServices  = 100_000
	MaxEndpoints = 1_000_000
	// MaxRules bounds the sum of Service.Rules. Ports multiply endpoints and
	// addresses, so a short file could otherwise take all of a host's memory.
	MaxRules = 1_500_000
)

// maxRulesPerService leaves room for others beside the largest service.
const maxRulesPerService = 1_000_000

// MaxNesting bounds the depth of lists, tables and dotted keys in any format.
const MaxNesting = tomlvalue.MaxNesting

// stickyRules is what an endpoint counts under session affinity, which needs
// rules to remember its clients and to know them again.
const stickyRules = 4

// BalanceSource takes further rules for each endpoint, and fewer of them the more endpoints there are.
const hashRules, maxHashRules = 7, 600

// Each port past the usual few counts several times. MaxRules has room for a
// large cluster, and many ports are how a short file would fill it: in nftables
// mode, a rule takes up to 6 kB while it is written.
const usualPorts, furtherPortWeight = 10, 5

// Rules is what the service counts against MaxRules: about its rules and probes, in any
// proxy mode. It takes constant time, so it can be asked before any work is done. Nil counts nothing.
func (s *Service) Rules() int {
	if s == nil {
		return 0
	}
	endpoints := len(s.Endpoints)
	if s.Affinity != AffinityNone {
		endpoints *= stickyRules
	}
	if s.Balance == BalanceSource {
		endpoints += min(hashRules*len(s.Endpoints), maxHashRules)
	}
	perPort := 1 + endpoints + len(s.ExternalIPs) + len(s.LoadBalancerIPs) + len(s.LoadBalancerSourceRanges)
	ports := min(len(s.Ports), usualPorts) + furtherPortWeight*max(0, len(s.Ports)-usualPorts)
	// All ports share the rules of allow_from, and an endpoint's one probe.
	rules := ports*perPort + len(s.AllowFrom)
	if s.HealthCheck != nil {
		rules += len(s.Endpoints)
	}
	return rules
}

// PastMaxRules returns the problem of a service that would take the sum of all rules to total.
func (s *Service) PastMaxRules(total int) conditions.Condition {
	return s.Problem(KeyPorts, "with it the services count as %d rules (ports times endpoints and addresses), past the limit of %d: "+
		"use port ranges, or remove some", total, MaxRules)
}
