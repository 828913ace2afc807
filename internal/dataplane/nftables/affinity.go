package nftables

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
)

// The kernel finds a set by walking them all, so a set for each endpoint would load in
// quadratic time. All servers share a few sets, whose keys are a client and a server's id.
const (
	// clientSets is that few. The more there are, the less is read when a server arrives.
	clientSets = 128
	// maxClients is how many new clients a service admits for each endpoint: at once, and again
	// in the course of each timeout. So a flood of one service leaves room for the others.
	maxClients = 1 << 16
	// fullMemory is how long a client that was not admitted is reported.
	fullMemory = time.Minute
)

// The kernel takes the low 16 bits of a size as the room to start with, so these sets start small.
var clientSet = &set{key: []field{addressField, markField}, dynamic: true, size: 1 << 22}

// server is the key of an element of setServers: a hash of the names of a service and a plan.Server.
type server string

func (s server) clients() string { return fmt.Sprint("clients/", s[4]%clientSets) }

func hashOf(parts ...any) string {
	sum := sha256.Sum256(fmt.Appendln(nil, parts...))
	return string(sum[:8])
}

func wordIn(data string) uint32 { return binary.NativeEndian.Uint32([]byte(data)) }

// constant loads a number. nft takes none as a part of a key, so this makes it out of the packet's mark.
func constant(register, n uint32) rule {
	return part(fmt.Sprintf("meta mark & %#x | %#[1]x", n), packetMark.Load(register),
		&expr.Bitwise{SourceRegister: register, DestRegister: register, Len: 4, Mask: native(0), Xor: native(n)})
}

// addAffinity adds the rules that send a client back to its server, and that remember
// a new one. A client that is not admitted goes on to the rules after them.
func (w portWriter) addAffinity(name string, targets []plan.Target) {
	timeout, seconds := w.service.Sticky, uint32(w.service.Sticky/time.Second)
	sends := map[plan.Target]rule{}
	for _, t := range w.service.Remembering(targets) {
		s := server(hashOf(w.service.Name, t.Server))
		// A client keeps the timeout that it was added with, and once it has longer left than that,
		// the kernel refuses to load the saved ruleset. So another timeout makes another id.
		id := wordIn(string(s)) + seconds
		// The first release kept a set for each port of an endpoint.
		at := elementKey(setServers, string(s))
		former, _ := w.objects[at].Detail.([]string)
		former = append(former, w.name("clients")+"/"+nameOfTarget(t))
		w.objects[at] = backend.Object{Text: string(native(id)) + string(native(seconds)), Comment: w.service.Name.String(), Detail: former}
		w.share(setKey(s.clients()))

		client := join(key(w.source()), part("."), constant(netfilter.Register(w.addressSize()/4), id))
		sends[t] = join(remember(client, s.clients(), timeout), w.sendTo(t))
		w.add(name, client.inSet(s.clients()), sends[t])
	}
	// The limit is kept in a set, as a rule's own would start again with each change.
	room := maxClients * min(len(targets), 1<<14)
	rate := room * 3600 / int(seconds)
	admit := remember(constant(1, wordIn(hashOf(w.service.Name, room, seconds))), setAdmitted, timeout,
		&expr.Limit{Rate: uint64(rate), Unit: expr.LimitTimeHour, Burst: uint32(room)})
	w.add(name, admit, jump(w.once(name+".new", func(name string) {
		w.balance(name, targets, func(t plan.Target) rule { return sends[t] })
	})))
	w.add(name, remember(addressSpace.key(w.destination(), port), setFull, fullMemory))
}

// clientChanges are elements of the sets of clients, by set.
type clientChanges struct {
	forget, add map[string][]nftables.SetElement
}

// changeClients works out the clients of each server that an update adds, or gives another
// timeout. One that comes back starts with none, as those that it had may have moved on.
func (r reader) changeClients(u backend.Update) (c clientChanges, err error) {
	c = clientChanges{map[string][]nftables.SetElement{}, map[string][]nftables.SetElement{}}
	// Each key is listed under its set and its server's id, which the first release did not have.
	known, read, size := map[[2]string][]string{}, map[string]bool{}, syntax{r.family}.addressSize()
	clientsOf := func(set, id string) []string {
		if !read[set] && err == nil {
			read[set] = true
			err = r.eachElement(set, func(k backend.Key, _ backend.Object, _ []byte) {
				client := k.Element[:min(size, uint32(len(k.Element)))]
				of := [2]string{set, k.Element[len(client):]}
				known[of] = append(known[of], client)
			})
		}
		// The kernel lists some twice while others arrive, and refuses to delete one twice.
		return slices.Compact(slices.Sorted(slices.Values(known[[2]string{set, id}])))
	}
	servers, anew := u.Before, u.After.Has(tableKey)
	if anew {
		// A table that is made anew keeps the clients of the old one's servers.
		servers = backend.Objects{}
		err = r.eachElement(setServers, func(k backend.Key, o backend.Object, _ []byte) { servers[k] = o })
	}
	for k, after := range u.After {
		if k.Name != setServers || k.Kind != elementKind {
			continue
		}
		set, id, timeout := server(k.Element).clients(), after.Text[:4], time.Duration(wordIn(after.Text[4:]))*time.Second
		put := func(into map[string][]nftables.SetElement, clients []string) {
			for _, client := range clients {
				into[set] = append(into[set], nftables.SetElement{Key: []byte(client + id), Timeout: timeout})
			}
		}
		if !anew {
			put(c.forget, clientsOf(set, id))
		}
		if before, stays := servers[k]; stays {
			put(c.add, clientsOf(set, before.Text[:min(4, len(before.Text))]))
		}
		for _, former := range after.Detail.([]string) {
			if u.Before.Has(setKey(former)) {
				put(c.add, clientsOf(former, ""))
			}
		}
	}
	return c, err
}
