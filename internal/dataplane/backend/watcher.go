package backend

import (
	"golang.org/x/sys/unix"

	"stillproxy/internal/netfilter"
	"stillproxy/services"
)

// Scope says how much of a family's rules another program may have changed.
type Scope uint8

// The scopes, from the smallest.
const (
	Unchanged Scope = iota
	// Jumps means only the built-in iptables chains that hold our jumps.
	Jumps
	// Unseen means that someone wrote to nftables while its events were lost.
	Unseen
	Anything
)

// Watcher tells in microseconds what others may have changed, where reading the
// rules takes up to seconds.
type Watcher interface {
	// Write runs a write of ours, which is then not taken for another program's.
	Write(own OwnWrite, write func() error) error
	// Changed is that of Driver.
	Changed(thorough bool) Scope
	Close()
}

// OwnWrite is what one write of ours does to the kernel.
type OwnWrite struct {
	Scope   Scope
	Commits int
	// Large means that its events would slow it.
	Large bool
	// Visit, which may be nil, is given its events.
	Visit func(netfilter.Event)
	// Entries is what the legacy filter, nat and mangle tables gain.
	Entries [3]int
}

// eventWatcher reads the events of nftables, and misses nothing. Commits to others'
// chains and tables cost no read.
type eventWatcher struct {
	events  *netfilter.Events
	socket  netfilter.Socket
	family  uint8
	scopeOf func(table, chain string) Scope

	current Scope // what the commit being read has touched
	// commits counts those that are neither ours nor reported yet, by scope.
	commits [Anything + 1]int
}

// WatchEvents returns a Watcher for rules in nftables. scopeOf judges a change to a
// table, or to one of its chains. The Watcher takes over the socket, and closes it.
func WatchEvents(socket netfilter.Socket, family services.Family, scopeOf func(table, chain string) Scope) (Watcher, error) {
	events, err := netfilter.Subscribe()
	if err != nil {
		socket.Close()
		return nil, err
	}
	return &eventWatcher{events: events, socket: socket, family: netfilter.Family(family), scopeOf: scopeOf}, nil
}

func (w *eventWatcher) Close() {
	w.events.Close()
	w.socket.Close()
}

func (w *eventWatcher) Write(own OwnWrite, write func() error) error {
	if own.Large {
		defer w.socket.LookAway(own.Commits)()
		return write()
	}
	err := write()
	if err == nil {
		w.commits[own.Scope] -= own.Commits
		w.drain(own.Visit)
	}
	return err
}

func (w *eventWatcher) Changed(bool) Scope {
	w.drain(nil)
	defer clear(w.commits[:])
	scope := Anything
	for scope > Unchanged && w.commits[scope] == 0 {
		scope--
	}
	return scope
}

func (w *eventWatcher) drain(visit func(netfilter.Event)) {
	lost, _ := w.events.Drain(func(e netfilter.Event) {
		if e.Kind == unix.NFT_MSG_NEWGEN {
			w.commits[w.current]++
			w.current = Unchanged
			return
		}
		if e.Family != w.family {
			return
		}
		scope := w.scopeOf(e.Table(), e.Chain())
		w.current = max(w.current, scope)
		if scope != Unchanged && visit != nil {
			visit(e)
		}
	})
	if lost {
		w.commits[Unseen] = 1
	}
}
