package render

import (
	"strings"

	"stillproxy/internal/plan"
)

// midStream matches a TCP packet that opens no connection.
const midStream = "-p tcp -m tcp --tcp-flags ACK ACK "

// toStrays is a rule that only packets of unknown connections take.
const toStrays = midStream + "-m conntrack --ctstate INVALID,NEW -j " + chainStray + "\n"

func origin(s socket) string {
	return from(only(s.Address)) + strings.Replace(portMatch(s.Protocol, s.First, s.Last), "--dport", "--sport", 1)
}

// strayChains returns the tree that plan.Strays asks for, or nil if it has no rule.
func strayChains(p *plan.Plan) Chains {
	var floating string
	for _, addr := range p.Host.Floating {
		floating += lines(to(only(addr)) + "-j DROP")
	}
	var leaves []leaf
	for _, at := range p.Strays() {
		leaves = append(leaves, leaf{at, lines(origin(at) + "-j DROP")})
	}
	if floating == "" && leaves == nil {
		return nil
	}
	chains := tree(chainStray, prefixStrayTree, matcher{from, origin}, leaves)
	chains[chainStray] = floating + chains[chainStray]
	return chains
}
