package nftables

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/nftables"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestReturningEndpointStartsWithNoClients(t *testing.T) {
	inside(t, func(t *testing.T) {
		// So many endpoints keep every set in use.
		planOf := func(first int) *plan.Plan {
			return plan.New(services.IPv4, manyServices(1, func(s *services.Service) {
				s.Affinity, s.Endpoints = services.AffinityClientIP, nil
				for i := first; i < 1000; i++ {
					s.Endpoints = append(s.Endpoints, services.Endpoint{Address: netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)})})
				}
			}), nil, hosts()[0])
		}
		without, _ := wholeTable(planOf(1))
		with, _ := wholeTable(planOf(0))
		var set, id string
		for k, o := range with {
			if k.Name == setServers && !without.Has(k) {
				set, id = server(k.Element).clients(), o.Text[:4]
			}
		}
		labtest.Check(t, exec.Command("ip", "link", "set", "lo", "up").Run())
		r, err := openReader(services.IPv4)
		labtest.Check(t, err)
		defer r.Close()
		d := New(services.IPv4, backend.Hooks{})
		defer d.Close()
		_, err = d.Sync(t.Context(), planOf(1).Since(nil), false)
		labtest.Check(t, err)

		const old = 20_000
		leaveClients := func() {
			w, list := r.writer(TableName), make([]nftables.SetElement, old)
			for i := range list {
				list[i] = nftables.SetElement{Key: append(be32(uint32(i)), id...), Timeout: time.Hour}
			}
			labtest.Check(t, w.SetAddElements(w.set(set, clientSet), list))
			labtest.Check(t, w.commit())
		}
		left := func() (n int) {
			labtest.Check(t, r.eachElement(set, func(k backend.Key, _ backend.Object, _ []byte) {
				if strings.HasSuffix(k.Element, id) {
					n++
				}
			}))
			return n
		}

		leaveClients()
		labtest.Check(t, writeAlone(r, backend.Update{After: with}))
		if n := left(); n > 0 {
			t.Errorf("a table that is made anew gives it %d old clients", n)
		}

		leaveClients()
		labtest.Check(t, writeAlone(r, backend.Update{After: with}))
		if n := left(); n != old {
			t.Errorf("once it is back, a table that is made anew keeps %d of its %d clients", n, old)
		}

		// The kernel lists some clients twice while those of other endpoints arrive.
		labtest.Check(t, writeAlone(r, backend.Update{After: without}))
		leaveClients()
		nft(t, fmt.Appendf(nil, "add chain ip %s arrivals { type filter hook output priority 0; }\n"+
			"add rule ip %[1]s arrivals update @%s { ip daddr . meta mark timeout 1h }\n", TableName, set), "-f", "-")
		conn, err := net.ListenPacket("udp4", "127.0.0.1:0")
		labtest.Check(t, err)
		defer conn.Close()
		busy, stop := context.WithCancel(t.Context())
		var sending sync.WaitGroup
		sending.Go(func() {
			for i := 0; i < old && busy.Err() == nil; i++ {
				_, _ = conn.WriteTo(nil, &net.UDPAddr{IP: net.IPv4(127, 1, byte(i>>8), byte(i)), Port: 9})
				time.Sleep(20 * time.Microsecond)
			}
		})
		u := backend.Update{Before: without, After: with}
		u.Trim()
		err = writeAlone(r, u)
		stop()
		sending.Wait()
		// It may also leave a few out.
		if n := left(); err != nil || n > old/2 {
			t.Errorf("beside new clients it has %d old ones, and the write gave %v", n, err)
		}
	})
}

// writeAlone writes an update once, with none of the driver's further attempts.
func writeAlone(r reader, u backend.Update) error {
	clients, err := r.changeClients(u)
	if err != nil {
		return err
	}
	return r.writer(TableName).write(u, clients)
}
