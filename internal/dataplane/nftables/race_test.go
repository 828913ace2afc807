package nftables

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os/exec"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

// The kernel may switch to a new transaction between two lookups of one packet.
func TestPacketThatMeetsACommitIsNotRefused(t *testing.T) {
	inside(t, func(t *testing.T) {
		labtest.Check(t, exec.Command("sh", "-ec", "ip link set lo up; ip address add 10.0.0.0/32 dev lo; ip route add 172.21.0.0/16 dev lo").Run())
		server, err := net.ListenPacket("udp", "10.0.0.0:80")
		labtest.Check(t, err)
		defer server.Close()
		var plans [2]*plan.Plan
		for i, allowed := range [][]netip.Prefix{nil, prefixes("10.0.0.0/8")} {
			plans[i] = plan.New(services.IPv4, manyServices(1, func(s *services.Service) {
				s.Ports[0].Protocol, s.Endpoints, s.AllowFrom = services.UDP, s.Endpoints[:1], allowed
			}), nil, hosts()[0])
		}
		b := New(services.IPv4, backend.Hooks{})
		defer b.Close()
		_, err = b.Sync(t.Context(), plans[0].Since(nil), false)
		labtest.Check(t, err)

		sending, stop := context.WithCancel(t.Context())
		var (
			sender        sync.WaitGroup
			sent, refused int
		)
		sender.Go(func() {
			for ; sending.Err() == nil && sent < 5_000_000; sent++ {
				if err := sendFromAnotherPort(); errors.Is(err, unix.EPERM) {
					refused++
				} else if err != nil {
					t.Error(err)
					return
				}
			}
		})
		for i := 0; i < 5000 && err == nil; i++ {
			_, err = b.Sync(t.Context(), plans[1-i%2].Since(plans[i%2]), false)
		}
		stop()
		sender.Wait()
		if err != nil || sent == 0 || refused > 0 {
			t.Errorf("%d of %d connections were refused while their port moved between the maps and chains of its own; %v", refused, sent, err)
		}
	})
}

func sendFromAnotherPort() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	return unix.Sendto(socket, nil, 0, &unix.SockaddrInet4{Addr: [4]byte{172, 21, 0, 0}, Port: 80})
}
