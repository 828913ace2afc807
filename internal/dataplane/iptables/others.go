package iptables

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"

	"stillproxy/services"
)

// smallTable is the size up to which a legacy table is read in well under a millisecond.
const smallTable = 256 << 10

// SketchOthers writes what other programs have in a legacy table that exists, in a form
// that our own writes leave as it is. It is cheap enough for every second, so of a large
// table it gives only the size of each built-in chain.
func SketchOthers(out io.Writer, family services.Family, table string) {
	info, _ := readLegacyTable(family, table)
	if info.size > smallTable {
		for hook, start := range info.hookEntry {
			_, _ = fmt.Fprintln(out, info.underflow[hook]-start)
		}
		return
	}
	// A target has its name at 2 and its data at 32. A chain begins with an ERROR target that holds its name.
	const nameAt, dataAt = 2, 32
	ours := false
	_ = eachLegacyRule(family, table, func(rule, counters, target []byte) {
		if bytes.HasPrefix(target[nameAt:], []byte("ERROR\x00")) {
			ours = isOurs(string(target[dataAt:]))
		}
		// A jump is an offset in the table, which moves when our chains grow.
		if target[nameAt] == 0 && int32(binary.NativeEndian.Uint32(target[dataAt:])) >= 0 {
			clear(target)
		}
		if clear(counters); !ours {
			_, _ = out.Write(rule)
		}
	})
}
