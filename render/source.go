package render

import (
	"golang.org/x/net/bpf"

	"stillproxy/internal/plan"
)

// poolSeed is fixed, so that all nodes give a connection the same address of a pool.
const poolSeed = 0x2c1b3c6d

// addSource leads the connections of a frontend with source_address to the chain that carries it out.
func (w *portWriter) addSource(f plan.Frontend) {
	name := w.share(prefixSource, w.host.sourceRules(f.Source))
	kind := sourceAddressTree
	if f.Kind == plan.NodePort {
		kind = sourcePortTree
	}
	w.addLeaf(kind, f.Socket, lines(dialled(f.Socket)+"-g "+name))
}

func (h *host) sourceRules(s *plan.Source) *rules {
	var r rules
	// An overlay's outer packet inherits the mark.
	r.add("-j MARK --set-xmark ", h.bitClear())
	if s.Host {
		r.add(fromHost, masquerade)
	}
	for _, path := range s.Except {
		target := to(path.To)
		if path.Leaves {
			target = "! " + target
		}
		r.add(from(path.From), target, masquerade)
	}
	for place, addr := range s.Pool {
		r.add(h.hashesTo(s, place), "-j SNAT --to-source ", addr.String())
	}
	if len(s.Pool) == 0 {
		// Later rules, such as an overlay's, might masquerade it.
		r.add("-j ACCEPT")
	}
	return &r
}

// hashesTo matches the connections that get the address at a place of the pool, or an earlier one.
func (h *host) hashesTo(s *plan.Source, place int) string {
	if place == len(s.Pool)-1 {
		return ""
	}
	hash := clientHash(h.family)
	if !s.ByClient {
		// The client's port follows the IP header.
		headerSize := [...]bpf.Instruction{bpf.LoadMemShift{}, bpf.LoadConstant{Dst: bpf.RegX, Val: 40}}[h.family]
		hash = append(hash, headerSize, bpf.LoadIndirect{Size: 2}, bpf.TAX{}, bpf.LoadScratch{}, bpf.ALUOpX{Op: bpf.ALUOpAdd}, bpf.StoreScratch{})
	}
	return program(hash, among(poolSeed, place+1, len(s.Pool)))
}
