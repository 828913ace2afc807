package render

import (
	"fmt"
	"slices"

	"golang.org/x/net/bpf"

	"stillproxy/internal/plan"
)

// addSource leads the connections of a frontend with source_address to the chain that carries it out.
func (w *portWriter) addSource(f plan.Frontend) {
	// A service's frontends differ only in how much of the pool they use.
	name := prefixSource + suffix(fmt.Sprint(w.service.Name, " ", len(f.Source.Pool)))
	if !slices.ContainsFunc(w.chains, func(c namedChain) bool { return c.name == name }) {
		w.chain(name, w.host.sourceRules(f.Source))
	}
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

// hashesTo matches the connections that get the address at a place of the pool. Of
// the plainer matches, cluster sees no port, HMARK overwrites the packet mark, and
// CentOS 9 has no u32.
func (h *host) hashesTo(s *plan.Source, place int) string {
	if place == len(s.Pool)-1 {
		return ""
	}
	// X holds the hash. It starts as zero, or as the port that follows the IP header.
	program := []bpf.Instruction{bpf.LoadConstant{Dst: bpf.RegX}}
	if !s.ByClient {
		headerSize := [...]bpf.Instruction{bpf.LoadMemShift{}, bpf.LoadConstant{Dst: bpf.RegX, Val: 40}}[h.family]
		program = []bpf.Instruction{headerSize, bpf.LoadIndirect{Size: 2}, bpf.TAX{}}
	}
	// Each word of the source address is mixed in.
	for _, offset := range [...][]uint32{{12}, {8, 12, 16, 20}}[h.family] {
		program = append(program, bpf.LoadAbsolute{Off: offset, Size: 4}, bpf.ALUOpX{Op: bpf.ALUOpAdd},
			bpf.ALUOpConstant{Op: bpf.ALUOpMul, Val: 0x2c1b3c6d}, bpf.TAX{})
	}
	program = append(program,
		bpf.ALUOpConstant{Op: bpf.ALUOpShiftRight, Val: 16},
		bpf.ALUOpConstant{Op: bpf.ALUOpMod, Val: uint32(len(s.Pool))},
		bpf.JumpIf{Val: uint32(place), SkipFalse: 1}, bpf.RetConstant{Val: 1}, bpf.RetConstant{})
	text := fmt.Sprint(len(program))
	// All of these instructions are valid.
	code, _ := bpf.Assemble(program)
	for _, c := range code {
		text += fmt.Sprint(",", c.Op, c.Jt, c.Jf, c.K)
	}
	return `-m bpf --bytecode "` + text + `" `
}
