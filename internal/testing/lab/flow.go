package lab

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"
)

const defaultTimeout = 10 * time.Second

// Flow says where a client connects.
type Flow struct {
	Network string // "tcp" or "udp"
	To      netip.AddrPort
	Source  netip.AddrPort // the kernel picks what is left zero
	Timeout time.Duration  // zero is long enough for a busy machine
}

// TCP is a flow to an address such as "172.21.1.1:80" or "[fd00:21::1]:80", which must be valid.
func TCP(address string) Flow { return Flow{Network: "tcp", To: netip.MustParseAddrPort(address)} }

// UDP is like TCP.
func UDP(address string) Flow { return Flow{Network: "udp", To: netip.MustParseAddrPort(address)} }

// From returns the flow with a source address.
func (f Flow) From(address netip.Addr) Flow {
	f.Source = netip.AddrPortFrom(address, f.Source.Port())
	return f
}

// FromPort returns the flow with a source port.
func (f Flow) FromPort(port uint16) Flow {
	f.Source = netip.AddrPortFrom(f.Source.Addr(), port)
	return f
}

// Within returns the flow with a time limit: a short one where no answer is expected.
func (f Flow) Within(limit time.Duration) Flow {
	f.Timeout = limit
	return f
}

func (f Flow) String() string { return f.To.String() + "/" + f.Network }

func (f Flow) limit() time.Duration { return cmp.Or(f.Timeout, defaultTimeout) }

// Outcome is how a request ended.
type Outcome string

// The outcomes.
const (
	Answered    Outcome = "answered"
	Refused     Outcome = "refused"     // by a TCP reset in the handshake, or ICMP port unreachable
	Timeout     Outcome = "timeout"     // nothing came back
	Unreachable Outcome = "unreachable" // no route, or ICMP host unreachable or prohibited
	Broken      Outcome = "broken"      // anything else, such as a reset of an open connection
)

// Answer is what one request met.
type Answer struct {
	Outcome Outcome
	Err     error      // nil if answered
	Backend string     // the name of the host that answered
	Port    uint16     // the port that it answered on
	Sent    netip.Addr // the source address that the client used
	Seen    netip.Addr // the source address that the backend saw
}

// String gives "b1:9000/kept", "b1:9000/rewritten", or an outcome such as "refused".
func (a Answer) String() string {
	switch {
	case a.Outcome == Broken:
		return fmt.Sprintf("%s(%v)", a.Outcome, a.Err)
	case a.Outcome != Answered:
		return string(a.Outcome)
	case a.Sent == a.Seen:
		return fmt.Sprintf("%s:%d/kept", a.Backend, a.Port)
	default:
		return fmt.Sprintf("%s:%d/rewritten", a.Backend, a.Port)
	}
}

func failure(err error) Answer {
	outcome := Broken
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		outcome = Refused
	case os.IsTimeout(err):
		outcome = Timeout
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.EACCES):
		outcome = Unreachable
	}
	return Answer{Outcome: outcome, Err: err}
}

// Ask makes one new flow from the host, sends a request, and closes it.
func (h *Host) Ask(f Flow) Answer {
	conn, err := h.Hold(f)
	if err != nil {
		return failure(err)
	}
	defer conn.Close()
	return conn.Ask()
}

// Conn is a TCP connection, or a UDP socket, that stays open between requests.
type Conn struct {
	// Timeout bounds each request. It starts as the flow's.
	Timeout time.Duration

	host     *Host
	conn     net.Conn
	lines    *bufio.Reader
	requests int
}

// Hold opens a flow and keeps it.
func (h *Host) Hold(f Flow) (*Conn, error) {
	conn, err := h.dial(f)
	if err != nil {
		return nil, err
	}
	return &Conn{Timeout: f.limit(), host: h, conn: conn, lines: bufio.NewReader(conn)}, nil
}

// The kernel picks source ports at random, so a new socket may meet an earlier one's conntrack entry
// and not be a new flow at all. UDP leaves such entries, and so does a handshake that gets no answer,
// which is what a time limit is set for. Both take ports in turn from a range that the kernel does not use.
const firstPort, portCount = 12000, 18000

func (h *Host) dial(f Flow) (conn net.Conn, err error) {
	open := func() error {
		conn, err = f.dialer().Dial(f.Network, f.To.String())
		return err
	}
	switch {
	case f.Source.Port() != 0:
		err = h.bind(open)
	case f.Network == "udp" || f.Timeout != 0:
		for range portCount {
			f = f.FromPort(uint16(firstPort + h.portsUsed.Add(1)%portCount))
			if err = h.Do(open); !errors.Is(err, syscall.EADDRINUSE) {
				break
			}
		}
	default:
		err = h.Do(open)
	}
	return conn, err
}

func (f Flow) dialer() *net.Dialer {
	dialer := &net.Dialer{Timeout: f.limit(), KeepAlive: -1}
	switch {
	case f.Network == "udp":
		dialer.LocalAddr = net.UDPAddrFromAddrPort(f.Source)
	case f.Source != netip.AddrPort{}:
		dialer.LocalAddr = net.TCPAddrFromAddrPort(f.Source)
	}
	return dialer
}

// Ask sends one request and waits for its answer. A UDP request is not repeated.
func (c *Conn) Ask() Answer {
	c.requests++
	// The host's own firewall gives EPERM whether it drops or rejects; what comes back tells which.
	if err := c.send(); err != nil && !errors.Is(err, syscall.EPERM) {
		return failure(err)
	}
	for {
		line, err := c.lines.ReadString('\n')
		if err != nil {
			return failure(err)
		}
		answer := Answer{Outcome: Answered, Sent: c.Source().Addr()}
		var seen string
		var request int
		if _, err = fmt.Sscan(line, &answer.Backend, &answer.Port, &seen, &request); err == nil {
			answer.Seen, err = netip.ParseAddr(seen)
		}
		if err != nil {
			return failure(fmt.Errorf("answer %q: %w", line, err))
		}
		if request == c.requests { // Otherwise it is a late answer to one that timed out.
			return answer
		}
	}
}

// When two cores translate new flows at the same moment, both may pick the same source port, and
// the kernel drops the second packet. TCP sends its SYN again; UDP flows start one at a time.
var firstDatagram sync.Mutex

func (c *Conn) send() error {
	if _, udp := c.conn.(*net.UDPConn); udp && c.requests == 1 {
		firstDatagram.Lock()
		defer firstDatagram.Unlock()
	}
	if err := c.conn.SetDeadline(time.Now().Add(c.Timeout)); err != nil {
		return err
	}
	_, err := fmt.Fprintln(c.conn, c.requests)
	return err
}

// Source returns the client's own address and port.
func (c *Conn) Source() netip.AddrPort { return netip.MustParseAddrPort(c.conn.LocalAddr().String()) }

// Close ends a TCP connection with a reset, so that thousands of them leave no ports in TIME_WAIT.
func (c *Conn) Close() {
	if tcp, ok := c.conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // It fails only where the connection is closed already.
	}
	c.conn.Close()
}
