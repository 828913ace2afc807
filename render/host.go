package render

import (
	"strconv"

	"stillproxy/internal/plan"
)

// Host is all that the rules depend on beside the services. Its lists may mix
// both families.
type Host plan.Host

func (h *Host) mask() string { return "0x" + strconv.FormatUint(1<<h.MarkBit, 16) }

// bitSet and bitClear are the value and mask of our bit.
func (h *Host) bitSet() string   { return h.mask() + "/" + h.mask() }
func (h *Host) bitClear() string { return "0x0/" + h.mask() }

func (h *Host) dnsSockets() []socket { return (*plan.Host)(h).DNSSockets() }
