package main

import (
	"bytes"
	"fmt"
	"slices"
)

// chart draws the headline medians as bars, each group to its own scale.
func (r *results) chart(size int) []byte {
	const (
		left, longest, width = 190, 400, 680
		barStep, groupGap    = 20, 34
	)
	colours := [...]string{kubeProxy: "#8a8f98", onLegacy: "#1f6fb2", onNFT: "#5aa0d8", native: "#2a9d6f"}
	var body bytes.Buffer
	y := 26
	fmt.Fprintf(&body, `<text x="12" y="%d" font-size="15" font-weight="bold">%d services of 5 endpoints: medians, shorter is better</text>`+"\n", y, size)
	for _, m := range []measure{start, startFromSnapshot, change, memory, connect} {
		var medians [oneRule]float64
		for col := range oneRule {
			_, medians[col], _, _ = r.spread(cell{m, size, col})
		}
		if medians[onLegacy] == 0 {
			continue
		}
		y += groupGap
		fmt.Fprintf(&body, `<text x="12" y="%d" font-weight="bold">%s</text>`+"\n", y, m.name)
		for col, median := range medians {
			if median == 0 {
				continue
			}
			y += barStep
			length := longest * median / slices.Max(medians[:])
			fmt.Fprintf(&body, `<text x="12" y="%d">%s</text><rect x="%d" y="%d" width="%.1f" height="14" fill="%s"/><text x="%.1f" y="%[1]d">%[8]s</text>`+"\n",
				y, columnNames[col], left, y-12, length, colours[col], left+length+6, m.unit.format(median))
		}
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#222">`+
		"\n"+`<rect width="100%%" height="100%%" fill="#fff"/>`+"\n%s</svg>\n", width, y+18, &body)
}
