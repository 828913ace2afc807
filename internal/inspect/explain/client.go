package explain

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

	"stillproxy/services"
)

// Origin says who sends the packet. The zero value is this host.
type Origin struct {
	// Address is the source address; the kernel picks one where it is zero.
	Address netip.Addr
	// PID is a process in whose network namespace the packet starts.
	PID int
}

const thisHost = "this host"

// client is where a packet for one destination starts, and how it meets this host.
type client struct {
	name   string // in words
	source netip.Addr
	// link is the one it comes in by; empty for the host's own packets.
	link           string
	port           string // of the bridge that link is, where known
	bridgeFiltered bool
	route          Route

	// outcome is set for a packet that never meets this host's rules.
	outcome Outcome
	cause   string
}

func (c *client) forwarded() bool { return c.link != "" }

func (e *Explainer) clientFor(to netip.Addr) *client {
	h, from := e.host, e.origin.Address
	switch {
	case e.container != nil:
		return e.container.clientFor(h, from, to)
	case !from.IsValid() || h.isLocal(from):
		first := h.lookUp(query{to: to, from: from})
		c := &client{name: thisHost, source: first.source, route: Route{Interface: first.link, Via: first.via}}
		if first.err != nil {
			c.outcome, c.cause = Unreachable, "this host has no route to "+to.String()+", and a route is needed before any rule is asked"
		}
		return c
	}
	c := &client{name: from.String(), source: from, link: h.wayBack(from)}
	if c.link == "" {
		c.outcome, c.cause = Unanswered, "this host has no route back to "+from.String()
		return c
	}
	if h.link(c.link).Kind == "bridge" {
		c.port = h.portOf(c.link, from)
	}
	c.arrive(h, h.neighbours(c.link, from, to) && !h.isLocal(to), to)
	return c
}

// arrive completes a client that comes in by a link. past says that its frame
// is addressed to another machine on that link.
func (c *client) arrive(h *host, past bool, to netip.Addr) {
	c.route.Arrives = c.link
	c.bridgeFiltered = h.filtersBridge(c.link, services.FamilyOf(to))
	if past && !c.bridgeFiltered {
		c.outcome, c.cause = Bypassed, "it goes straight to another machine on "+c.link+", and meets no rule of this host"
	}
}

// container is another network namespace of this machine.
type container struct {
	pid       int
	namespace netns.NsHandle
	netlink   *netlink.Handle
}

// openContainer returns nil for a process that shares this host's network.
func openContainer(pid int) (*container, error) {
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
	handle, err := netlink.NewHandleAt(namespace, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("entering the network namespace of process %d: %w", pid, err), namespace.Close())
	}
	return &container{pid, namespace, handle}, nil
}

func (n *container) close() {
	n.netlink.Close()
	_ = n.namespace.Close()
}

// do runs f inside the namespace, or where it is when n is nil. Sockets that f
// opens stay there.
func (n *container) do(f func()) error {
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

func (n *container) clientFor(h *host, from, to netip.Addr) *client {
	first := routeGet(n.netlink, query{to: to, from: from})
	c := &client{name: fmt.Sprintf("process %d", n.pid), source: first.source}
	inner, err := n.netlink.LinkByIndex(first.index)
	if first.err != nil || err != nil {
		c.outcome, c.cause = Unreachable, "its network namespace has no route to "+to.String()
		if from.IsValid() {
			c.cause += " from " + from.String()
		}
		return c
	}
	c.route = Route{Interface: inner.Attrs().Name, Via: first.via}
	if first.kind == unix.RTN_LOCAL {
		c.outcome, c.cause = Bypassed, "the address is the container's own, so the packet meets no rule of this host"
		return c
	}
	peer := n.peerOf(inner)
	if peer == nil {
		c.outcome = Bypassed
		c.cause = fmt.Sprintf("its %s (%s) is not one end of a veth pair with this host, so the packet may never meet this host's rules", inner.Attrs().Name, inner.Type())
		return c
	}
	c.link = peer.Name
	if master := h.Net.Link(peer.MasterIndex); master != nil && master.Kind == "bridge" {
		c.link, c.port = master.Name, peer.Name
	}
	nextHop := cmp.Or(first.via, to)
	c.arrive(h, c.port != "" && !nextHop.IsLinkLocalUnicast() && !h.isLocal(nextHop), to)
	return c
}

// peerOf returns this host's end of a veth pair. An index alone would not do:
// every namespace counts its links from one.
func (n *container) peerOf(inner netlink.Link) *netlink.LinkAttrs {
	outer, err := netlink.LinkByIndex(inner.Attrs().ParentIndex)
	if err != nil || outer.Attrs().ParentIndex != inner.Attrs().Index || inner.Type() != outer.Type() {
		return nil
	}
	if id, err := netlink.GetNetNsIdByFd(int(n.namespace)); err == nil && id != outer.Attrs().NetNsID {
		return nil
	}
	return outer.Attrs()
}
