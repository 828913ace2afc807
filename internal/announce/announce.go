// Package announce brings a LAN's traffic for floating addresses to one node each.
//
// Nodes tell each other what they hold and can serve (group.go), and all apply
// one rule to that (assign.go). The holder answers ARP and NDP from a packet
// socket (lan.go). The address is never bound to an interface, so the host's own
// programs cannot be reached at it, and nothing stays in the kernel.
//
// There is no consensus. ARP is the second opinion (address.go): an address is
// taken only if no live machine answers for it (occupant.go), and two holders that
// cannot talk still see each other there. Switches shut a port that sends much
// ARP, so questions and repeated announcements share a few frames a second (pace.go).
//
// What a node can serve is a sum of faults (faults.go), from its services and routes
// (uses.go), from probes, and from whether it hears the LAN (ear.go). Addresses that
// must have one holder share their faults, and follow one node (together.go).
//
// In a routed network, kernel routes take the place of peers and ARP (routed.go).
package announce

import (
	"context"
	"maps"
	"net/netip"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/nudge"
	"stillproxy/route"
)

// Input is what the daemon knows.
type Input struct {
	Settings config.Announce
	Node     string
	// Uses and Gateways come from the functions of those names.
	Uses                 map[netip.Addr]Use
	Gateways             [2]Gateway
	Failing, Maintenance bool
	// Host and Rules are those of the last sync. Host is nil until one has read it.
	Host  *dataplane.Host
	Rules dataplane.Serving
}

// Hooks are called from the announcer's goroutine, and must not wait.
type Hooks struct {
	Changed func() // View has news
	Moved   func(Move)
	Save    func([]byte) // the new content of File; nil removes it
	// LastAnswer returns when an endpoint last accepted a real client.
	LastAnswer func(netip.AddrPort) time.Time
}

// Move is an address changing hands, as this node saw it.
type Move struct {
	Time     time.Time
	Address  netip.Addr
	From, To string // node names; empty for nobody
	Reason   string
}

// Announcer works beside the daemon's loop. Only HandOver and Stop ever wait.
type Announcer struct {
	input atomic.Pointer[Input]
	view  atomic.Pointer[View]
	// calm is the last input that has left no address to hand over.
	calm     atomic.Pointer[Input]
	wake     nudge.Chan
	suspects sync.Map
	stop     chan bool
	done     chan struct{}
}

const (
	// tick is the time between steps while something is under way, and idleTick otherwise.
	tick     = 100 * time.Millisecond
	idleTick = 400 * time.Millisecond
	// handOverWait bounds the wait for peers to take over.
	handOverWait = 2 * time.Second
	// followWait is for clients and switches to follow an announcement.
	followWait = 500 * time.Millisecond
)

// Start returns an announcer that does nothing until the first Update. It takes up the File in runDir.
func Start(runDir string, hooks Hooks) *Announcer {
	a := &Announcer{wake: nudge.New(), stop: make(chan bool), done: make(chan struct{})}
	remembered := recall(runDir)
	a.view.Store(&View{Floating: remembered.Floating})
	go a.run(remembered, hooks)
	return a
}

// Update replaces the input, which must not change afterwards.
func (a *Announcer) Update(in Input) {
	a.input.Store(&in)
	a.wake.Send()
}

// Suspect says that a client's connection to an address has failed.
func (a *Announcer) Suspect(addr netip.Addr) {
	if _, held := slices.BinarySearchFunc(a.View().Held, addr, netip.Addr.Compare); held {
		a.suspects.Store(addr, true)
	}
}

// HandOver comes before a change of rules, with the Uses that will follow. If the change takes
// a Local service's last endpoint from a held address, a peer that can serve it takes over first.
func (a *Announcer) HandOver(uses map[netip.Addr]Use, maintenance bool) {
	last, held := a.input.Load(), a.View().Held
	if last == nil {
		return
	}
	in, losing := *last, false
	in.Uses, in.Maintenance = maps.Clone(last.Uses), in.Maintenance || maintenance
	for _, addr := range held {
		if len(uses[addr].elsewhere()) > len(last.Uses[addr].elsewhere()) {
			use := uses[addr]
			use.with = last.Uses[addr].with
			in.Uses[addr], losing = use, true
		}
	}
	if !losing {
		return
	}
	a.input.Store(&in)
	a.wake.Send()
	for end := time.Now().Add(handOverWait); a.calm.Load() != &in && time.Now().Before(end); {
		time.Sleep(tick / 10)
	}
	if len(a.View().Held) < len(held) {
		time.Sleep(followWait)
	}
}

// View returns the present state.
func (a *Announcer) View() *View { return a.view.Load() }

// Stop ends announcing. At a shutdown of the host it hands the addresses over
// first. Otherwise it asks the peers to wait for the daemon's return.
func (a *Announcer) Stop() {
	a.stop <- len(a.View().Addresses) > 0 && shuttingDown()
	<-a.done
}

func shuttingDown() bool {
	ctx, cancel := context.WithTimeout(context.Background(), handOverWait)
	defer cancel()
	// It exits with 1 in that state. Without systemd, every stop is taken for a restart.
	state, _ := exec.CommandContext(ctx, "systemctl", "is-system-running").Output()
	return strings.TrimSpace(string(state)) == "stopping"
}

func (a *Announcer) run(remembered memory, hooks Hooks) {
	defer close(a.done)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	n := newNode(newLAN(), hooks, a.wake.Send)
	n.suspects = &a.suspects
	defer n.lan.attach(nil, nil, nil)

	var (
		linksChanged atomic.Bool
		watching     bool
		timer        <-chan time.Time
		leaveBy      time.Time
	)
	for {
		select {
		case <-a.wake:
		case <-timer:
		case shutdown := <-a.stop:
			if n.in == nil {
				return
			} else if !shutdown {
				n.pause(time.Now())
				return
			}
			n.leaving, leaveBy = true, time.Now().Add(handOverWait)
		}
		in, now := a.input.Load(), time.Now()
		if in == nil {
			continue
		}
		if n.in == nil {
			go n.group.run(ctx)
			n.resume(remembered, now)
		}
		on := len(in.Settings.Addresses) > 0
		if on && !watching {
			// While this fails, the links are read at every step.
			watching = route.Watch(ctx, nil, func() { linksChanged.Store(true) }) == nil
			n.linksStale = true
		}
		n.linksStale = linksChanged.Swap(false) || n.linksStale
		view := n.step(in, now)
		if !reflect.DeepEqual(view, a.view.Load()) {
			a.view.Store(view)
			hooks.Changed()
		}
		if !n.handingOver {
			a.calm.Store(in)
		}
		switch {
		case n.leaving && (!n.handingOver || now.After(leaveBy)):
			return
		case !on:
			timer = nil
		default:
			timer = time.After(n.pauseAfterStep())
		}
	}
}

func (n *node) pauseAfterStep() time.Duration {
	if n.busy {
		return tick
	}
	return idleTick
}
