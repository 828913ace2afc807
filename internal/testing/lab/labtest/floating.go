package labtest

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"stillproxy/internal/testing/lab"
)

// AwaitAnswers waits until exactly these hosts answer when the asker looks for an address on its LAN.
func AwaitAnswers(t testing.TB, asker *lab.Host, addr netip.Addr, hosts ...*lab.Host) {
	t.Helper()
	var want []string
	owners := map[string]string{}
	for _, h := range hosts {
		want = append(want, h.Name)
		links, err := h.Netlink.LinkList()
		Check(t, err)
		for _, link := range links {
			owners[link.Attrs().HardwareAddr.String()] = h.Name
		}
	}
	slices.Sort(want)
	Eventually(t, func() error {
		got, err := asker.WhoHas(addr)
		for i, mac := range got {
			if name, known := owners[mac]; known {
				got[i] = name
			}
		}
		slices.Sort(got)
		if !slices.Equal(got, want) {
			return errors.Join(fmt.Errorf("%v answer for %s, not %v", got, addr, want), err)
		}
		return err
	})
}
