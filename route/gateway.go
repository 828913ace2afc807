package route

import (
	"cmp"
	"net/netip"

	"stillproxy/services"
)

// Gateways returns the gateway and the source address of each default route,
// with words for what each is. Reading them needs no privilege.
func Gateways() (map[netip.Addr]string, error) {
	h, err := Inspect(Wanted{})
	if err != nil {
		return nil, err
	}
	found := map[netip.Addr]string{}
	for _, r := range h.routes {
		if !r.IsDefault() || r.Link == nil {
			continue
		}
		to := r.Via
		if !to.IsGlobalUnicast() {
			to = FarAway[services.FamilyOf(r.Range.Addr())]
		}
		source := cmp.Or(r.Source, h.LookUp(Query{To: to, Out: r.Device}).Source)
		found[source] = "the default route's source address on " + r.Device
		found[r.Via] = "the default route's gateway on " + r.Device
	}
	delete(found, netip.Addr{})
	return found, nil
}
