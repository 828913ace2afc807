package lab

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Options describe a lab or a bare host.
type Options struct {
	Backend Backend
	// Binary gives the path of stillproxy. It is called only when a host runs it.
	Binary func() (string, error)
	// OverlayMasquerade gives every node flannel's usual rule, which masquerades IPv4 traffic that
	// leaves the pod range. Without it, pods get no answer from another host's LAN address.
	OverlayMasquerade bool
}

// Prebuilt is the Options.Binary of a file that exists.
func Prebuilt(path string) func() (string, error) {
	return func() (string, error) { return filepath.Abs(path) }
}

// Host is one network namespace, with a host name and a directory of its own.
// Its methods may be called concurrently.
type Host struct {
	Name    string
	Backend Backend
	IP, IP6 netip.Addr // on eth0; a bare host has none
	Netlink *netlink.Handle
	Echo    *Echo

	ns        *namespace
	dir       string
	portsUsed atomic.Uint32
	closing   sync.Once
	pid       func() (int, error)

	mu       sync.Mutex
	binary   func() (string, error)
	env      []string
	children map[*Cmd]struct{}
	daemons  []*Daemon
}

// NewHost makes a bare host: loopback is up, and there is no other link, route or rule.
func NewHost(name string, opts Options) (*Host, error) {
	ns, err := newNamespace(name)
	if err != nil {
		return nil, err
	}
	h := &Host{Name: name, Backend: opts.Backend, ns: ns, binary: opts.Binary, children: map[*Cmd]struct{}{}}
	h.Echo = newEcho(h)
	h.pid = sync.OnceValues(h.startSleeper)
	if err := h.prepare(); err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return h, nil
}

func (h *Host) prepare() (err error) {
	if h.dir, err = os.MkdirTemp("", "lab-"+h.Name+"-"); err != nil {
		return err
	}
	if h.Netlink, err = netlink.NewHandleAt(h.Namespace(), unix.NETLINK_ROUTE, unix.NETLINK_NETFILTER); err != nil {
		return err
	}
	// A new namespace copies its IPv4 settings from the machine, so those that matter are stated.
	err = h.SetSysctls(
		"net.ipv4.ip_forward=0",
		"net.ipv4.conf.all.rp_filter=1", "net.ipv4.conf.default.rp_filter=1",
		"net.ipv4.conf.all.send_redirects=1", "net.ipv4.conf.default.send_redirects=1",
		"net.ipv4.conf.all.route_localnet=0", "net.ipv4.conf.default.route_localnet=0",
		"net.ipv6.conf.all.accept_dad=0", "net.ipv6.conf.default.accept_dad=0",
	)
	if err != nil {
		return err
	}
	err = h.SetSysctls("net.bridge.bridge-nf-call-iptables=0", "net.bridge.bridge-nf-call-ip6tables=0")
	if err != nil && !errors.Is(err, os.ErrNotExist) { // They are missing until br_netfilter is loaded.
		return err
	}
	return errors.Join(h.raise("lo"), h.linkTools(), os.Mkdir(h.SourceDir(), 0o755), h.WriteSettings(Ranges))
}

// Close ends the host's processes and servers, and removes its directory.
func (h *Host) Close() (err error) {
	h.closing.Do(func() {
		h.killChildren()
		for _, d := range h.Daemons() {
			<-d.Done()
		}
		h.Echo.Stop()
		if h.Netlink != nil {
			h.Netlink.Close()
		}
		h.ns.close()
		// What a killed wrapper script had started may still make a file or two.
		err = Await(func() error { return os.RemoveAll(h.dir) })
	})
	return err
}

// Path names a file in the host's own directory, which also holds its settings file.
func (h *Host) Path(elem ...string) string {
	return filepath.Join(h.dir, filepath.Join(elem...))
}

// Namespace returns the host's network namespace. It stays the host's: do not close it.
func (h *Host) Namespace() netns.NsHandle { return netns.NsHandle(h.ns.file.Fd()) }

// Do runs f inside the host's network namespace. Sockets that f opens stay there.
// Goroutines that f starts are outside it.
func (h *Host) Do(f func() error) error { return h.ns.enter(f) }

// Env returns what the host adds to the environment of its commands, as "KEY=value": a PATH that
// leads to its back end, and an xtables lock of its own.
func (h *Host) Env() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Concat([]string{
		"PATH=" + h.searchPath(),
		"XTABLES_LOCKFILE=" + h.LockFile(),
		"GORACE=atexit_sleep_ms=0 log_path=" + h.Path(raceLog),
	}, h.env)
}

// Setenv sets a variable for the commands and daemons that start from now on.
func (h *Host) Setenv(key, value string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.env = append(h.env, key+"="+value)
}

// LockFile returns the path of the host's xtables lock.
func (h *Host) LockFile() string { return h.Path("xtables.lock") }

func (h *Host) searchPath() string { return h.Path("bin") + ":" + searchPath() }

// Sysctl reads a setting. Where a link's name has a dot, write the key with slashes.
func (h *Host) Sysctl(key string) (value string, err error) {
	err = h.Do(func() error {
		text, err := os.ReadFile(sysctlPath(key))
		value = strings.TrimSpace(string(text))
		return err
	})
	return value, err
}

// SetSysctls writes settings given as "net.ipv4.ip_forward=1".
func (h *Host) SetSysctls(settings ...string) error {
	return h.Do(func() error {
		for _, setting := range settings {
			key, value, _ := strings.Cut(setting, "=")
			if err := os.WriteFile(sysctlPath(key), []byte(value), 0o644); err != nil {
				return err
			}
		}
		return nil
	})
}

// sysctlPath stays below /proc/sys/net, as every other setting is the whole machine's.
func sysctlPath(key string) string {
	if !strings.Contains(key, "/") {
		key = strings.ReplaceAll(key, ".", "/")
	}
	return filepath.Join("/proc/sys/net", filepath.Clean("/"+strings.TrimPrefix(key, "net/")))
}

// LiftICMPLimits lets the host send any number of ICMP errors, for a test that counts refusals.
func (h *Host) LiftICMPLimits() error {
	return h.SetSysctls("net.ipv4.icmp_ratemask=0", "net.ipv6.icmp.ratelimit=0")
}

// DialContext connects from the host to a numeric address. It suits http.Transport.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	// A name would be looked up on another goroutine, outside the host.
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, err
	}
	err = h.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Dial is DialContext with the default time limit of a flow.
func (h *Host) Dial(network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), defaultTimeout)
	defer cancel()
	return h.DialContext(ctx, network, address)
}

// Listen is net.Listen inside the host.
func (h *Host) Listen(network, address string) (l net.Listener, err error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // A multipath socket takes no packet filter, which Echo needs.
	err = h.bind(func() error {
		l, err = config.Listen(context.Background(), network, address)
		return err
	})
	return l, err
}

// ListenPacket is net.ListenPacket inside the host.
func (h *Host) ListenPacket(network, address string) (conn net.PacketConn, err error) {
	err = h.bind(func() error {
		conn, err = net.ListenPacket(network, address)
		return err
	})
	return conn, err
}

// bind is Do for a socket on a fixed port. A port that was just closed stays in use while a
// starting child, of any host, holds its copy of this process's sockets.
func (h *Host) bind(open func() error) (err error) {
	_ = Await(func() error { // The last try's error is in err.
		if err = h.Do(open); errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
		return nil
	})
	return err
}

// control calls f with the descriptor of a file or socket.
func control(conn syscall.Conn, f func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return closed
	}
	return err
}
