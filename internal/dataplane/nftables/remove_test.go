package nftables

import (
	"errors"
	"net"
	"net/netip"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestRemovingTheTableRefusesNoConnectionThatAnotherWouldTake(t *testing.T) {
	inside(t, func(t *testing.T) {
		labtest.Check(t, exec.Command("sh", "-ec", "ip address add 10.0.0.1/32 dev lo; ip route add 172.21.0.0/16 dev lo src 10.0.0.1").Run())
		nft(t, []byte("table ip other { chain output { type nat hook output priority -100; ip daddr 172.21.0.0 dnat to 10.0.0.1; }; }"), "-f", "-")
		server, err := net.Listen("tcp", "10.0.0.1:80")
		labtest.Check(t, err)
		defer server.Close()
		var (
			done          atomic.Bool
			made, refused atomic.Int64
			clients       sync.WaitGroup
		)
		go func() {
			for conn, err := server.Accept(); err == nil; conn, err = server.Accept() {
				_ = conn.Close()
			}
		}()
		for range 2 {
			clients.Go(func() {
				for i := 0; i < 100_000 && !done.Load(); i++ {
					if conn, err := net.DialTimeout("tcp", "172.21.0.0:80", time.Second); err == nil {
						made.Add(1)
						_, _ = conn.(*net.TCPConn).SetLinger(0), conn.Close()
					} else if errors.Is(err, unix.ECONNREFUSED) {
						refused.Add(1)
					}
				}
			})
		}
		catalog := manyServices(1, func(s *services.Service) {
			s.Endpoints = []services.Endpoint{{Address: netip.MustParseAddr("10.0.0.1")}}
		})
		for range 40 {
			b := New(services.IPv4, backend.Hooks{})
			_, err := b.Sync(t.Context(), plan.New(services.IPv4, catalog, nil, hosts()[0]).Since(nil), false)
			b.Close()
			_, removeErr := Remove(services.IPv4, TableName)
			labtest.Check(t, err, removeErr)
		}
		done.Store(true)
		if clients.Wait(); refused.Load() > 0 || made.Load() == 0 {
			t.Errorf("%d connections were made, and %d refused", made.Load(), refused.Load())
		}
	})
}
