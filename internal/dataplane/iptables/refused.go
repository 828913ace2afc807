package iptables

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/render"
)

// chainDeny holds the only REJECT rules of ours.
const chainDeny = "STILL-DENY"

// Refused asks the kernel itself, as a program would take the xtables lock and so
// could hold up a change.
func (d *driver) Refused() (total uint64, err error) {
	table := render.Filter.String()
	if d.tools.nft {
		return netfilter.Refused(d.family, table, chainDeny)
	}
	// A target starts with its size and name. That of a chain's head is ERROR, and its data the chain's name.
	const nameAt, dataAt = 2, 32
	chain := ""
	err = eachLegacyRule(d.family, table, func(_, counters, target []byte) {
		switch name := unix.ByteSliceToString(target[nameAt:]); {
		case name == "ERROR":
			chain = unix.ByteSliceToString(target[dataAt:])
		case name == "REJECT" && chain == chainDeny:
			total += binary.NativeEndian.Uint64(counters)
		}
	})
	return total, err
}
