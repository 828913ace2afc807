package nftables

import (
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

const chainStray = "stray"

func tcpFlags(mask, bits uint32) rule {
	return join(speaks(services.TCP), payload("tcp flags", expr.PayloadBaseTransportHeader, 13, 1).masked(mask, bits))
}

var sourcePort = payload("th sport", expr.PayloadBaseTransportHeader, 0, 2)

// addStrays adds the chain that plan.Strays asks for, if it has any rule.
func (t *table) addStrays(p *plan.Plan) {
	for _, addr := range p.Host.Floating {
		t.add(chainStray, t.destination().is(addr, addr.AsSlice()), drop)
	}
	for _, at := range p.Strays() {
		if at.Last == at.First {
			t.objects[elementKey(setStrays, targetData(netip.AddrPortFrom(at.Address, at.First)))] = backend.Object{}
			t.add(chainStray)
			continue
		}
		ports := part(fmt.Sprintf("th sport %d-%d", at.First, at.Last),
			sourcePort.Load(1), compare(expr.CmpOpGte, be16(at.First)), compare(expr.CmpOpLte, be16(at.Last)))
		t.add(chainStray, t.source().is(at.Address, at.Address.AsSlice()), ports, drop)
	}
	if t.chains[chainStray] != nil {
		t.add(chainStray, key(t.source(), sourcePort).inSet(setStrays), drop)
		unknown := ct("ct state", expr.CtKeySTATE, 4).hasBit("invalid,new", expr.CtStateBitINVALID|expr.CtStateBitNEW)
		t.add("stray-guard", unknown, tcpFlags(ack, ack), goTo(chainStray)).hook = &hook{nftables.ChainTypeFilter, unix.NF_INET_FORWARD, -1}
	}
}
