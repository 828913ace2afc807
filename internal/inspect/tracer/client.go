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

	"stillproxy/route"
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
		first := h.lookUp(route.Query{To: to, From: from})
		c := &Client{Name: ThisHost, Source: first.Source, Interface: first.Device, Via: first.Via}
		if first.Err != nil {
			c.outcome, c.cause = Unreachable, h.noRoute(to)+", and a route is needed before any rule is asked"
		}
		return c
	}
	c := h.Arrival(from, h.Hop(from).Device, to)
	if c.Link == "" {
		c.outcome, c.cause = Unanswered, "this host has no route back to "+from.String()
	}
	return c
}

// Arrival returns a client that comes in by a link.
func (h *Host) Arrival(from netip.Addr, link string, to netip.Addr) *Client {
	c := &Client{Name: from.String(), Source: from, Link: link, port: h.portTo(link, from)}
	return c.arrive(h, h.neighbours(link, from, to) && !h.IsLocal(to), to)
}

// arrive completes a client that comes in by a link. past says that its frame
// is addressed to another machine on that link.
func (c *Client) arrive(h *Host, past bool, to netip.Addr) *Client {
	c.offBridge = h.filtersBridge(c.Link, to)
	if past && !c.offBridge {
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
		first      route.Hop
		outerIndex int
	)
	err := n.Do(func() {
		var inside route.Host
		inside.Links, _ = route.ReadLinks()
		first = inside.LookUp(route.Query{To: to, From: from})
		if first.Link != nil {
			outerIndex = peerIndex(first.Link)
		}
	})
	c := &Client{Name: fmt.Sprintf("process %d", n.pid), Source: first.Source, Interface: first.Device, Via: first.Via}
	if err != nil || first.Link == nil {
		c.outcome, c.cause = Unreachable, "its network namespace has no route to "+to.String()
		if from.IsValid() {
			c.cause += " from " + from.String()
		}
		return c
	}
	if first.IsLocal() {
		c.outcome, c.cause = Bypassed, "the address is the container's own, so the packet meets no rule of this host"
		return c
	}
	peer := h.Link(outerIndex)
	if peer == nil || !n.isPeer(first.Link, peer) {
		c.outcome = Bypassed
		c.cause = fmt.Sprintf("its %s (%s) is not one end of a veth pair with this host, so the packet may never meet this host's rules", first.Device, first.Link.Kind)
		return c
	}
	c.Link = peer.Name
	if peer.Master.IsBridge() {
		c.Link, c.port = peer.Master.Name, peer.Name
	}
	nextHop := cmp.Or(first.Via, to)
	return c.arrive(h, c.port != "" && !nextHop.IsLinkLocalUnicast() && !h.IsLocal(nextHop), to)
}

// isPeer reports whether a link of this host is the other end of one in the container.
// An index alone would not tell: every namespace counts its links from one.
func (n *Container) isPeer(inner, outer *route.Link) bool {
	id, err := netlink.GetNetNsIdByFd(int(n.namespace))
	return peerIndex(outer) == inner.Index && inner.Kind == outer.Kind && (err != nil || id == outer.NetNsID)
}

// peerIndex returns the index of the other end of a link in the calling thread's
// namespace. A veth's driver is asked, as CentOS 7.1's netlink does not name the peer.
func peerIndex(link *route.Link) int {
	if veth, ok := link.Details.(*netlink.Veth); ok {
		if index, err := netlink.VethPeerIndex(veth); err == nil {
			return index
		}
	}
	return link.ParentIndex
}
