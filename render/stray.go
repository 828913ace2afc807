package render

import "strings"

const chainStray = "STILL-STRAY"

// midStream matches a TCP packet that opens no connection.
const midStream = "-p tcp -m tcp --tcp-flags ACK ACK "

// dropStrays adds the chain that plan.Strays asks for, if it has any rule. It
// returns the jump to it, which only packets of unknown connections take.
func (h *host) dropStrays(chains Chains) (jump string) {
	var r rules
	for _, addr := range h.Floating {
		r.add(to(only(addr)), "-j DROP")
	}
	for _, at := range h.strays {
		r.add(from(only(at.Address)), strings.Replace(portMatch(at.Protocol, at.First, at.Last), "--dport", "--sport", 1), "-j DROP")
	}
	if r.Len() == 0 {
		return ""
	}
	chains[chainStray] = r.text()
	return lines(midStream + "-m conntrack --ctstate INVALID,NEW -j " + chainStray)
}
