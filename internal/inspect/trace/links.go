package trace

import (
	"maps"
	"slices"
	"strconv"
	"strings"
)

// linkColumns are those of /proc/net/dev that count lost packets.
var linkColumns = []struct {
	column        int
	name, meaning string
}{
	{3, "rx_errors", "frames arrived damaged or too long"},
	{4, "rx_dropped", "frames arrived and were dropped: above the MTU, of an unknown protocol or VLAN, or with no room for them"},
	{11, "tx_errors", "frames could not be sent: by a tunnel, for want of a route or as too large"},
	{12, "tx_dropped", "frames were not sent: above the other end's MTU, with no carrier or forwarding entry, or with a full queue"},
	{15, "tx_carrier_errors", "the link has no carrier, or a tunnel no route"},
}

// readLinks adds each link's counts, under names such as "eth0 rx_errors".
func (c counters) readLinks() {
	for _, row := range procRows("dev") {
		for _, known := range linkColumns {
			if len(row) > known.column && strings.HasSuffix(row[0], ":") {
				c[strings.TrimSuffix(row[0], ":")+" "+known.name], _ = strconv.ParseUint(row[known.column], 10, 64)
			}
		}
	}
}

// ofLinks covers every link, as a packet also crosses those that no rule sees: a bridge's ports, and a tunnel's uplink.
func (c counters) ofLinks() []Counter {
	risen := []Counter{}
	for _, name := range slices.Sorted(maps.Keys(c)) {
		for _, known := range linkColumns {
			if c[name] > 0 && strings.HasSuffix(name, " "+known.name) {
				risen = append(risen, Counter{name, c[name], known.meaning})
			}
		}
	}
	return risen
}
