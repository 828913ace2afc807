package floating

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/mdlayher/packet"
	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// suppress makes the switch answer for a host's addresses, as an EVPN leaf does for a remote one.
func (c *cluster) suppress(h *lab.Host, addrs ...netip.Addr) {
	labtest.Shell(c.t, c.Outside, "bridge link set dev veth-"+h.Name+" neigh_suppress on")
	for _, addr := range addrs {
		labtest.Shell(c.t, c.Outside, fmt.Sprintf("ip neighbour replace %s dev eth0 lladdr %s nud permanent", addr, macOf(c.t, h)))
	}
}

func (c *cluster) blockGossip() {
	labtest.Shell(c.t, c.NodeB, "for p in tcp udp; do for d in s d; do iptables -A INPUT -p $p --${d}port 7956 -j DROP; done; done")
}

func TestTheSwitchsAnswerIsNoSignOfLife(t *testing.T) {
	t.Parallel()
	hang := func(c *cluster) { labtest.Check(c.t, daemon(c.NodeA).Signal(syscall.SIGSTOP)) }
	die := func(c *cluster) {
		daemon(c.NodeA).Kill()
		labtest.Shell(c.t, c.NodeA, "ip address flush dev eth0")
	}
	for name, fail := range map[string]func(*cluster){
		"hung": hang,
		"dead": die,
		"dead before its peer starts": func(c *cluster) {
			daemon(c.NodeB).Kill()
			die(c)
			labtest.Start(c.t, c.NodeB)
		},
		"alive behind a firewall, then hung": func(c *cluster) {
			c.blockGossip()
			c.awaitProblem(c.NodeB, "a firewall probably blocks it")
			if moves(c.NodeB) != len(both) {
				c.t.Errorf("a live holder lost an address:\n%s", daemon(c.NodeB).Log())
			}
			hang(c)
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := running(t, 2)
			c.suppress(c.NodeA, both...)
			fail(c)
			failed := time.Now()
			c.awaitAnnounced(c.NodeB, both...)
			t.Log("taken over after", time.Since(failed))
			daemon(c.NodeA).Kill()

			// The switch learns, as a real one does from the announcement.
			labtest.Shell(t, c.Outside, "ip neighbour flush nud permanent")
			c.awaitHolder(c.NodeB, both...)
		})
	}
}

func TestADeadPeerBehindSuppressionIsNotBlamedOnAFirewall(t *testing.T) {
	c := running(t, 2)
	c.suppress(c.NodeB, c.NodeB.IP)
	labtest.Shell(t, c.NodeB, "ip address flush dev eth0")
	daemon(c.NodeB).Kill()
	c.awaitWarning(c.NodeA, "does not answer")
	c.countFrames(c.NodeA).await(t, 0, 10) // longer than a problem takes to show
	c.awaitStatus(c.NodeA, "ok", func(s status) bool { return s.State == "ok" })
}

func TestAStrangerBehindSuppressionKeepsItsAddress(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 1)
	stranger, err := c.AddHost("stranger", 100)
	labtest.Check(t, err)
	c.suppress(stranger, both...)
	labtest.Start(t, c.NodeA)
	for _, addr := range both {
		c.awaitProblem(c.NodeA, fmt.Sprint(addr, " is not announced, as another machine"))
	}
}

func TestANodeThatIsNoPeerDoesNotBelieveTheSwitch(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.NFT, 2)
	c.settings(c.NodeB, ranges+"\npeers = ['10.62.66.223']")
	c.suppress(c.NodeA, both...)
	labtest.Start(t, c.NodeB)
	c.awaitProblem(c.NodeB, "no machine on the LAN answers for 10.62.66.100")
}

// portCount is what a switch port has seen of ARP and neighbour discovery from its host.
type portCount struct {
	mu     sync.Mutex
	firsts map[netip.Addr]bool
	// others has the times of all but each address's first announcement.
	others []time.Time
}

func (c *cluster) countFrames(h *lab.Host) *portCount {
	var conn *packet.Conn
	labtest.Check(c.t, c.Outside.Do(func() error {
		port, err := net.InterfaceByName("veth-" + h.Name)
		if err == nil {
			conn, err = packet.Listen(port, packet.Raw, unix.ETH_P_ALL, nil)
		}
		return err
	}))
	c.t.Cleanup(func() { conn.Close() })
	raw, err := conn.SyscallConn()
	labtest.Check(c.t, err)
	labtest.Check(c.t, raw.Control(func(fd uintptr) {
		labtest.Check(c.t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
	}))
	count, mac := &portCount{firsts: map[netip.Addr]bool{}}, macOf(c.t, h)
	go func() {
		frame := make([]byte, 128)
		for {
			if _, _, err := conn.ReadFrom(frame); err != nil {
				return
			}
			// The kernel's time of arrival, as this goroutine may be late.
			var at unix.Timeval
			_ = raw.Control(func(fd uintptr) { at = arrival(fd) })
			if net.HardwareAddr(frame[6:12]).String() == mac {
				count.add(frame, time.Unix(at.Unix()))
			}
		}
	}()
	return count
}

func arrival(fd uintptr) (at unix.Timeval) {
	_, _, _ = unix.Syscall(unix.SYS_IOCTL, fd, unix.SIOCGSTAMP, uintptr(unsafe.Pointer(&at)))
	return at
}

func (p *portCount) add(frame []byte, at time.Time) {
	var announced netip.Addr
	switch kind, body := string(frame[12:14]), frame[14:]; {
	case kind == "\x08\x06":
		if slices.Equal(body[14:18], body[24:28]) {
			announced, _ = netip.AddrFromSlice(body[14:18])
		}
	case kind == "\x86\xdd" && body[6] == unix.IPPROTO_ICMPV6 && (body[40] == 135 || body[40] == 136):
		if body[40] == 136 && frame[0] == 0x33 {
			announced, _ = netip.AddrFromSlice(body[48:64])
		}
	default:
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if announced.IsValid() && !p.firsts[announced] {
		p.firsts[announced] = true
	} else {
		p.others = append(p.others, at)
	}
}

// await waits for the first announcements, and then for so many more frames.
func (p *portCount) await(t *testing.T, firsts, more int) {
	t.Helper()
	wanted := -1
	labtest.Eventually(t, func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if wanted < 0 && len(p.firsts) >= firsts {
			wanted = len(p.others) + more
		}
		if wanted < 0 || len(p.others) < wanted {
			return fmt.Errorf("%d first announcements and %d other frames", len(p.firsts), len(p.others))
		}
		return nil
	})
}

// peak returns the most frames within a second, but for first announcements.
func (p *portCount) peak() (most int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, at := range p.others {
		end, _ := slices.BinarySearchFunc(p.others, at.Add(time.Second), time.Time.Compare)
		most = max(most, end-i)
	}
	return most
}

func TestAPortStaysUnderTheLimitOfARPInspection(t *testing.T) {
	t.Parallel()
	for _, size := range []struct {
		first string
		count int
	}{{"10.63.0.0", 4}, {"10.63.0.0", 1000}, {"fd00:63::1", 4}, {"fd00:63::1", 200}} {
		t.Run(fmt.Sprint(size.count, " from ", size.first), func(t *testing.T) {
			t.Parallel()
			c := newCluster(t, lab.Native, 3)
			var addrs []netip.Addr
			for addr := netip.MustParseAddr(size.first); len(addrs) < size.count; addr = addr.Next() {
				addrs = append(addrs, addr)
			}
			var services string
			for i, some := range slices.Collect(slices.Chunk(addrs, 50)) {
				services += service(i+1, onLAN, some...)
			}
			c.write(services)
			const announce = "addresses = ['10.63.0.0/16', 'fd00:63::/64']\ninterface = 'eth0'"
			for _, h := range c.nodes {
				c.settings(h, announce)
			}
			a, b := c.countFrames(c.NodeA), c.countFrames(c.NodeB)

			// A start, with two peers down.
			labtest.Start(t, c.NodeA)
			a.await(t, size.count, 10)
			// A hand-over.
			labtest.Start(t, c.NodeB)
			c.settings(c.NodeA, announce, "maintenance = ['node-a']")
			b.await(t, size.count, 10)
			// A take-over.
			c.awaitAnnounced(c.NodeA)
			peaks := map[string]int{"start": a.peak()}
			a = c.countFrames(c.NodeA)
			daemon(c.NodeB).Kill()
			a.await(t, size.count, 10)

			peaks["hand-over"], peaks["take-over"] = b.peak(), a.peak()
			for name, peak := range peaks {
				t.Logf("%s: at most %d frames a second beside first announcements", name, peak)
				if peak > 10 {
					t.Errorf("too many at the %s", name)
				}
			}
		})
	}
}
