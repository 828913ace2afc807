package front

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const (
	// survivorService has a port and a range, at which the test itself is the server.
	survivorService = `[services.web]
external_ips = ["10.62.66.100", "fd00:62::100"]
ports = [{ port = 80, target_port = 7000 }, "7001-7002"]
endpoints = ["10.70.0.50", "10.70.0.51", "fd00:70::50", "fd00:70::51"]
`
	survivorPool = `["10.70.0.113", "10.70.0.114", "10.70.0.120", "fd00:70::111", "fd00:70::112", "fd00:70::118"]`
)

// survivorSources are the values of source_address that move, each with the addresses that replies go to.
var survivorSources = map[string]struct {
	value, settings string
	addrs           []netip.Addr
}{
	"client": {`"client"`, announceAll, gateways},
	"list": {survivorPool, announceVIPs, []netip.Addr{
		netip.MustParseAddr("10.70.0.113"), netip.MustParseAddr("10.70.0.114"), netip.MustParseAddr("10.70.0.120"),
		netip.MustParseAddr("fd00:70::111"), netip.MustParseAddr("fd00:70::112"), netip.MustParseAddr("fd00:70::118"),
	}},
}

// survivor is both ends of an open connection.
type survivor struct{ client, server net.Conn }

// openSurvivors opens 20 connections in each family, from as many clients.
func (s *site) openSurvivors() (all []survivor) {
	accepted := make(chan net.Conn, 64)
	for _, h := range []*lab.Host{s.S1, s.S2} {
		for _, port := range []string{":7000", ":7002"} {
			var listener net.Listener
			quiet := net.ListenConfig{KeepAlive: -1}
			labtest.Check(s.t, h.Do(func() (err error) { listener, err = quiet.Listen(s.t.Context(), "tcp", port); return err }))
			s.t.Cleanup(func() { _ = listener.Close() })
			go func() {
				for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
					accepted <- conn
				}
			}()
		}
	}
	for n := range 40 {
		flow := lab.TCP(netip.AddrPortFrom(vips[n%2], []uint16{80, 7002}[n/2%2]).String()).FromClient(n * 37)
		// Two clients with one port could not both keep it behind one source address.
		from := net.TCPAddrFromAddrPort(netip.AddrPortFrom(flow.Source.Addr(), uint16(20000+n)))
		dialer := net.Dialer{LocalAddr: from, Timeout: lab.Patience, KeepAlive: -1}
		var c survivor
		labtest.Check(s.t, s.Outside.Do(func() (err error) { c.client, err = dialer.Dial("tcp", flow.To.String()); return err }))
		select {
		case c.server = <-accepted:
		case <-time.After(lab.Patience):
			s.t.Fatal("no server accepted", flow)
		}
		s.t.Cleanup(func() { _, _ = c.client.Close(), c.server.Close() })
		all = append(all, c)
	}
	return all
}

// eachSurvivor runs a step on all connections at once, and ends the test unless all of them pass.
func (s *site) eachSurvivor(when string, all []survivor, step func(survivor) error) {
	s.t.Helper()
	failures := make(chan error, len(all))
	var wg sync.WaitGroup
	for _, c := range all {
		wg.Go(func() {
			deadline := time.Now().Add(lab.Patience)
			_, _ = c.client.SetDeadline(deadline), c.server.SetDeadline(deadline)
			if err := step(c); err != nil {
				failures <- err
			}
		})
	}
	if wg.Wait(); len(failures) > 0 {
		s.t.Fatalf("%s, %d of %d connections failed, such as: %v", when, len(failures), len(all), <-failures)
	}
}

// survivorBulk is more than the window that a node remembers of an idle connection.
var survivorBulk = bytes.Repeat([]byte("0123456789abcdef"), 1<<15)

func passOn(from, to net.Conn, data []byte) error {
	go func() { _, _ = from.Write(data) }() // The reader sees any failure.
	return expectBytes(to, data)
}

func expectBytes(conn net.Conn, want []byte) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(conn, got); err != nil || bytes.Equal(got, want) {
		return err
	}
	return fmt.Errorf("%s got other data than was sent", conn.LocalAddr())
}

// exchange sends much data each way, the client first.
func (c survivor) exchange() error {
	if err := passOn(c.client, c.server, survivorBulk); err != nil {
		return err
	}
	return passOn(c.server, c.client, survivorBulk)
}

// replyFirst lets every server speak, and the clients only once the servers have had to repeat themselves.
func (s *site) replyFirst(when string, all []survivor) {
	s.t.Helper()
	s.eachSurvivor(when, all, func(c survivor) error {
		if _, err := c.server.Write([]byte("early")); err != nil {
			return err
		}
		if err := lab.Await(func() error { return stillWaiting(c.server) }); err != nil {
			return err
		}
		if err := passOn(c.client, c.server, []byte("late")); err != nil {
			return err
		}
		return expectBytes(c.client, []byte("early"))
	})
}

// stillWaiting returns nil once a connection's data has been sent again, answered, or reset.
func stillWaiting(conn net.Conn) error {
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return err
	}
	var info *unix.TCPInfo
	_ = raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) })
	if err == nil && info.State == unix.BPF_TCP_ESTABLISHED && info.Unacked > 0 && info.Retransmits == 0 {
		return errors.New("the server's first packet is still under way")
	}
	return err
}

// dropForwarded gives the nodes the policy that Docker leaves.
func (s *site) dropForwarded() {
	for _, h := range s.nodes {
		labtest.Shell(s.t, h, "iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
	}
}

// handOver puts only the holder into maintenance, and waits until the other node has the addresses.
func (s *site) handOver(from, to *lab.Host, settings string, addrs []netip.Addr) {
	s.t.Helper()
	for _, h := range s.nodes {
		labtest.Check(s.t, h.WriteSettings(fmt.Sprintf("maintenance = [%q]\n%s", from.Name, settings)))
	}
	s.awaitHolder(to, addrs...)
}

func TestOpenConnectionsOutliveTheirNode(t *testing.T) {
	t.Parallel()
	for name, source := range survivorSources {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
				const keys = "balance = 'source'\nhealth_check = { type = 'tcp', port = 8080 }\nsource_address = "
				s := newSite(t, backend, source.settings, survivorService+keys+source.value)
				addrs := slices.Concat(vips, source.addrs)
				s.start(addrs...)
				all := s.openSurvivors()
				// Only half of them will have been picked up when node-a dies.
				busy, idle := all[:20], all[20:]

				s.handOver(s.NodeA, s.NodeB, source.settings, addrs)
				s.replyFirst("after a hand-over", busy)
				s.eachSurvivor("after a hand-over", busy, survivor.exchange)

				// What node-a remembers of the busy ones is far behind.
				labtest.Check(t, s.NodeA.WriteSettings(source.settings), s.NodeB.WriteSettings(source.settings))
				labtest.Check(t, s.NodeB.SystemIs("stopping"), s.NodeB.Daemon().Stop())
				s.awaitHolder(s.NodeA, addrs...)
				s.eachSurvivor("after the move back", all, survivor.exchange)

				// Not from the start, as it would drop the early replies too.
				s.dropForwarded()
				labtest.Check(t, s.NodeB.SystemIs("running"))
				_, err := labtest.Start(t, s.NodeB).WaitState("ok")
				labtest.Check(t, err)
				labtest.Eventually(t, func() error { return s.NodeA.Stillproxy("diff").Err })
				s.kill(s.NodeA)
				s.awaitHolder(s.NodeB, addrs...)
				s.replyFirst("after a fail-over", idle)
				s.eachSurvivor("after a fail-over", all, survivor.exchange)

				for _, h := range s.nodes {
					if log := h.Daemon().Log(); strings.Contains(log, "endpoint is down") {
						t.Errorf("%s took a pick-up for a failure:\n%s", h.Name, log)
					}
				}
				for _, addr := range vips {
					labtest.Expect(t, s.Outside, lab.TCP(netip.AddrPortFrom(addr, 81).String()), "refused")
				}
				for _, addr := range source.addrs {
					labtest.Expect(t, s.S1, lab.TCP(netip.AddrPortFrom(addr, 81).String()), "refused")
				}
			})
		})
	}
}

func TestStatusSaysWhenTheKernelPicksUpNoConnection(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.NFT, "", webService)
	labtest.Check(t, s.NodeA.SetSysctls("net.netfilter.nf_conntrack_tcp_loose=0"))
	labtest.Start(t, s.NodeA)
	liberal := func() string {
		value, err := s.NodeA.Sysctl("net.netfilter.nf_conntrack_tcp_be_liberal")
		labtest.Check(t, err)
		return value
	}
	warns := func() bool { return strings.Contains(s.NodeA.Stillproxy("status").Stdout, "nf_conntrack_tcp_loose") }
	if warns() || liberal() != "0" {
		t.Fatal("a service whose connections cannot move made a difference")
	}
	s.write(webService + "balance = \"source\"\nsource_address = \"client\"")
	labtest.Eventually(t, func() error {
		if !warns() || liberal() != "1" {
			return errors.New("no warning, or window tracking is still strict")
		}
		return nil
	})
}
