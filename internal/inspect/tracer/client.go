package tracer

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"runtime"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"stillproxy/route"
	"stillproxy/services"
)

// ThisHost is the name of the host as a client.
const ThisHost = "this host"

// Client is where a packet for one destination starts, and how it meets this host.
type Client struct {
	Name   string // in words
	Source netip.Addr
	// Group, if set, makes the source stand for any address in it.
	Group netip.Prefix
	// Interface and Via are its own first hop, where that can be seen.
	Interface string
	Via       netip.Addr
	// Link is the one it comes in by; empty for the host's own packets.
	Link      string
	port      string // of the bridge that Link is, where known
	offBridge bool

	// outcome is set for a packet that never meets this host's rules.
	outcome Outcome
	cause   string
}

// Forwarded reports whether the packet comes from elsewhere than this host.
func (c *Client) Forwarded() bool { return c.Link != "" }

// Unsent reports whether the packet ends before it meets any rule.
func (c *Client) Unsent() bool { return c.outcome != "" }

// Client returns this host, for an address of its own or none. Any other is
// taken to arrive by the link that leads back to it.
func (h *Host) Client(from, to netip.Addr) *Client {
	if !from.IsValid() || h.IsLocal(from) {
		first := h.lookUp(query{to: to, from: from})
		c := &Client{Name: ThisHost, Source: first.source, Interface: first.link, Via: first.via}
		if first.err != nil {
			c.outcome, c.cause = Unreachable, h.noRoute(to)+", and a route is needed before any rule is asked"
		}
		return c
	}
	c := h.Arrival(from, h.WayTo(from), to)
	if c.Link == "" {
		c.outcome, c.cause = Unanswered, "this host has no route back to "+from.String()
	} else if h.link(c.Link).Kind == "bridge" {
		c.port = h.portOf(c.Link, from)
	}
	return c
}

// Arrival returns a client that comes in by a link.
func (h *Host) Arrival(from netip.Addr, link string, to netip.Addr) *Client {
	return (&Client{Name: from.String(), Source: from, Link: link}).arrive(h, h.neighbours(link, from, to) && !h.IsLocal(to), to)
}

// arrive completes a client that comes in by a link. past says that its frame
// is addressed to another machine on that link.
func (c *Client) arrive(h *Host, past bool, to netip.Addr) *Client {
	if c.offBridge = h.filtersBridge(c.Link, services.FamilyOf(to)); past && !c.offBridge {
		c.outcome, c.cause = Bypassed, "it goes straight to another machine on "+c.Link+", and meets no rule of this host"
	}
	return c
}

// Container is another network namespace of this machine.
type Container struct {
	pid       int
	namespace netns.NsHandle
}

// OpenContainer returns nil for a process that shares this host's network.
func OpenContainer(pid int) (*Container, error) {
	namespace, err := netns.GetFromPid(pid)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("no process has the ID %d: a container's is shown by \"docker inspect -f '{{.State.Pid}}' NAME\"", pid)
	} else if err != nil {
		return nil, fmt.Errorf("opening the network namespace of process %d: %w", pid, err)
	}
	own, err := netns.Get()
	if err == nil {
		defer own.Close()
		if own.Equal(namespace) {
			return nil, namespace.Close()
		}
	}
	n := &Container{pid, namespace}
	if err := n.Do(func() {}); err != nil {
		return nil, errors.Join(fmt.Errorf("entering the network namespace of process %d: %w", pid, err), namespace.Close())
	}
	return n, nil
}

// Close lets go of the namespace.
func (n *Container) Close() { _ = n.namespace.Close() }

// Do runs f inside the namespace, or where it is when n is nil. Sockets that f
// opens stay there.
func (n *Container) Do(f func()) error {
	if n == nil {
		f()
		return nil
	}
	runtime.LockOSThread()
	home, err := netns.Get()
	if err == nil {
		defer home.Close()
		err = netns.Set(n.namespace)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	f()
	// A thread that cannot go home stays locked, and so serves nothing else.
	if err = netns.Set(home); err == nil {
		runtime.UnlockOSThread()
	}
	return err
}

// Client returns the container as a client. from may be zero.
func (n *Container) Client(h *Host, from, to netip.Addr) *Client {
	var (
		first      way
		inner      netlink.Link
		outerIndex int
		err        error
	)
	entered := n.Do(func() {
		first = routeGet(query{to: to, from: from}, 0)
		if inner, err = route.LinkByIndex(first.index); err == nil {
			outerIndex = peerIndex(inner)
		}
	})
	c := &Client{Name: fmt.Sprintf("process %d", n.pid), Source: first.source}
	if errors.Join(entered, first.err, err) != nil {
		c.outcome, c.cause = Unreachable, "its network namespace has no route to "+to.String()
		if from.IsValid() {
			c.cause += " from " + from.String()
		}
		return c
	}
	c.Interface, c.Via = inner.Attrs().Name, first.via
	if first.kind == unix.RTN_LOCAL {
		c.outcome, c.cause = Bypassed, "the address is the container's own, so the packet meets no rule of this host"
		return c
	}
	peer := n.peerOf(inner, outerIndex)
	if peer == nil {
		c.outcome = Bypassed
		c.cause = fmt.Sprintf("its %s (%s) is not one end of a veth pair with this host, so the packet may never meet this host's rules", inner.Attrs().Name, inner.Type())
		return c
	}
	c.Link = peer.Name
	if master := h.Net.Link(peer.MasterIndex); master != nil && master.Kind == "bridge" {
		c.Link, c.port = master.Name, peer.Name
	}
	nextHop := cmp.Or(first.via, to)
	return c.arrive(h, c.port != "" && !nextHop.IsLinkLocalUnicast() && !h.IsLocal(nextHop), to)
}

// peerOf returns this host's end of a veth pair. An index alone would not do:
// every namespace counts its links from one.
func (n *Container) peerOf(inner netlink.Link, index int) *netlink.LinkAttrs {
	outer, err := route.LinkByIndex(index)
	if err != nil || peerIndex(outer) != inner.Attrs().Index || inner.Type() != outer.Type() {
		return nil
	}
	if id, err := netlink.GetNetNsIdByFd(int(n.namespace)); err == nil && id != outer.Attrs().NetNsID {
		return nil
	}
	return outer.Attrs()
}

// peerIndex returns the index of the other end of a link in the calling thread's
// namespace. A veth's driver is asked, as CentOS 7.1's netlink does not name the peer.
func peerIndex(link netlink.Link) int {
	if veth, ok := link.(*netlink.Veth); ok {
		if index, err := netlink.VethPeerIndex(veth); err == nil {
			return index
		}
	}
	return link.Attrs().ParentIndex
}
