package nftables

import (
	"fmt"

	"github.com/google/nftables/expr"

	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
)

// sourceSeed is fixed, so that all nodes give a connection the same address of a pool.
const sourceSeed = 0x736e6174

// sourceChain returns the chain that carries out source_address.
func (w portWriter) sourceChain(s *plan.Source) string {
	// A service's frontends differ only in how much of the pool they use.
	return w.once(fmt.Sprint("snat/", w.service.Name, "/pool-", len(s.Pool)), func(name string) {
		// An overlay's outer packet inherits the mark.
		w.add(name, packetMark.clearBit(s.Mark))
		if s.Host {
			w.add(name, fromHost, masquerade)
		}
		for _, path := range s.Except {
			target := w.destination().in(path.To)
			if path.Leaves {
				target = w.destination().notIn(path.To)
			}
			w.add(name, w.source().in(path.From), target, masquerade)
		}
		for place, addr := range s.Pool {
			w.add(name, w.hashesTo(s, place), w.snat(addr, &expr.Immediate{Register: 1, Data: addr.AsSlice()}))
		}
		if len(s.Pool) == 0 {
			// Unlike an accept, this keeps other tables, such as an overlay's, from masquerading it.
			w.add(name, w.snat(w.source().text, w.source().Load(1)))
		}
	})
}

// hashesTo matches the connections that get the address at a place of the pool.
func (s syntax) hashesTo(source *plan.Source, place int) rule {
	size := len(source.Pool)
	if place == size-1 {
		return rule{}
	}
	// nft loads what it hashes from the second register on.
	from, length := s.source(), s.addressSize()
	hashed := part(from.text, from.Load(2))
	if !source.ByClient {
		hashed = join(hashed, part(". "+sourcePort.text, sourcePort.Load(netfilter.Register(4+length/4))))
		length += 4
	}
	return join(part("jhash"), hashed, part(fmt.Sprintf("mod %d seed %#x %d", size, sourceSeed, place),
		&expr.Hash{SourceRegister: 2, DestRegister: 1, Length: length, Modulus: uint32(size), Seed: sourceSeed},
		compare(expr.CmpOpEq, native(uint32(place)))))
}

func (s syntax) snat(to any, load expr.Any) rule {
	nat := s.dnat()
	nat.Type = expr.NATTypeSourceNAT
	return part(fmt.Sprint("snat to ", to), load, nat)
}
