package render

import (
	"fmt"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// host is all that the shared chains depend on.
type host struct {
	*plan.Host
	Options
	family services.Family
	// protocols says which ones any service address uses.
	protocols [services.SCTP + 1]bool
}

// markBit spells a bit as a value and a mask.
func markBit(bit uint32) string { return fmt.Sprintf("%#x/%#[1]x", bit) }

func (h *host) bitSet() string   { return markBit(h.Mark()) }
func (h *host) bitClear() string { return fmt.Sprintf("0x0/%#x", h.Mark()) }
