package control

import (
	"stillproxy/internal/resolve"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// Memory returns what the facts say of host names.
func (f Facts) Memory() resolve.Memory {
	m := resolve.Memory{Answers: resolve.Answers{}, Earlier: f.Earlier}
	for host, addresses := range f.Names {
		m.Answers[host] = resolve.Answer{Addresses: addresses}
	}
	return m
}

// RecallNames returns what host names that do not resolve fall back on: the memory in
// state_dir, or else the receipt's, and the receipt's services if there are any.
func RecallNames(now *source.Result) (resolve.Memory, *services.Catalog) {
	memory := resolve.Recall(now.Settings.StateDir)
	if !resolve.HasNames(now.Catalog) {
		return memory, nil // Reading a large receipt takes a while.
	}
	var facts Facts
	receipt, err := source.ReadReceipt(now.Settings.RunDir, &facts)
	if err != nil {
		return memory, nil
	}
	if len(memory.Earlier) == 0 {
		memory = facts.Memory()
	}
	return memory, receipt.Catalog
}
