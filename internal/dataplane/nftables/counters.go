package nftables

import (
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

const (
	// Beyond this many services, listing everything is quicker than asking for each.
	maxAsked = 16
	// maxLeft bounds the targets that are remembered after leaving a service.
	maxLeft = 32
)

// carried holds the counters of a service's elements and rules that have been
// replaced. The kernel's event for a deleted one gives its last count. It never changes.
type carried struct {
	counts map[netip.AddrPort]uint64
	left   []netip.AddrPort // targets that the service no longer has, oldest first
}

func (b *Backend) carry(change plan.Delta, lost backend.Counts) {
	for _, c := range change.Services {
		if c.After == nil {
			delete(b.carried, c.Name)
			continue
		}
		sum := &carried{counts: map[netip.AddrPort]uint64{}}
		if old := b.carried[c.Name]; old != nil {
			sum.counts, sum.left = maps.Clone(old.counts), slices.Clone(old.left)
		} else if lost[c.Name] == nil {
			continue
		}
		for target, n := range lost[c.Name] {
			sum.counts[target] += n
		}
		present := map[netip.AddrPort]bool{{}: true}
		for i := range c.After.Ports {
			for _, t := range c.After.Ports[i].Targets() {
				present[t.Address] = true
			}
		}
		sum.left = slices.DeleteFunc(sum.left, func(t netip.AddrPort) bool { return present[t] })
		for target := range sum.counts {
			if !present[target] && !slices.Contains(sum.left[:min(len(sum.left), maxLeft)], target) {
				sum.left = append(sum.left, target)
			}
		}
		for ; len(sum.left) > maxLeft; sum.left = sum.left[1:] {
			sum.counts[netip.AddrPort{}] += sum.counts[sum.left[0]]
			delete(sum.counts, sum.left[0])
		}
		b.carried[c.Name] = sum
	}
}

func (t *table) addRemoved(counts backend.Counts, e netfilter.Event) {
	switch e.Kind {
	case unix.NFT_MSG_DELSETELEM:
		t.countElements(counts, e.Attributes)
	case unix.NFT_MSG_DELRULE:
		t.countRule(counts, e.Attributes)
	}
}

// packets returns the count of an expression that is a counter. A nat chain sees
// only the first packet of a connection.
func packets(expression []byte) uint64 {
	if n := netfilter.Get(expression, unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS); len(n) == 8 && netfilter.Text(expression, unix.NFTA_EXPR_NAME) == "counter" {
		return binary.BigEndian.Uint64(n)
	}
	return 0
}

func (t *table) countElements(counts backend.Counts, message []byte) {
	eachElement(message, func(k elementKey, e element, attributes []byte) {
		planned, known := t.elements[k]
		if n := packets(netfilter.Get(attributes, unix.NFTA_SET_ELEM_EXPR)); known && n > 0 {
			counts.Add(planned.owner, parseTarget([]byte(e.data)), n)
		}
	})
}

func (t *table) countRule(counts backend.Counts, raw []byte) {
	c := t.chains[netfilter.Text(raw, unix.NFTA_RULE_CHAIN)]
	var (
		n      uint64
		target []byte // the address and then the port, as they are loaded
	)
	for _, expression := range netfilter.All(netfilter.Get(raw, unix.NFTA_RULE_EXPRESSIONS)) {
		if n += packets(expression); netfilter.Text(expression, unix.NFTA_EXPR_NAME) == "immediate" {
			target = append(target, netfilter.Get(expression, unix.NFTA_EXPR_DATA, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE)...)
		}
	}
	switch {
	case c == nil || n == 0 || target == nil:
	case c.rangePort != 0:
		counts.Add(c.owner, parseTarget(appendPort(target, c.rangePort)), n)
	default:
		counts.Add(c.owner, parseTarget(append(target, 0, 0)), n)
	}
}

// Counters implements backend.Reporter.
func (b *Backend) Counters(_ context.Context, p *plan.Plan, list []*services.Service) (backend.Counts, error) {
	counts, again := backend.Counts{}, list
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(list) > maxAsked {
		// Writes go on meanwhile, and the services that they touch are read again.
		before := maps.Clone(b.carried)
		b.mu.Unlock()
		err := countAll(counts, partOf(p, list))
		if b.mu.Lock(); err != nil {
			return nil, err
		}
		again = slices.DeleteFunc(slices.Clone(list), func(s *services.Service) bool { return before[s.Name] == b.carried[s.Name] })
	}
	if b.inKernel == nil {
		return nil, errors.New("the nftables table is not written")
	}
	for _, s := range again {
		delete(counts, s.Name)
		if err := b.reader.count(counts, partOf(b.inKernel, []*services.Service{b.inKernel.Catalog.Find(s.Name)})); err != nil {
			return nil, err
		}
	}
	for _, s := range list {
		if old := b.carried[s.Name]; old != nil {
			for target, n := range old.counts {
				counts.Add(s.Name, target, n)
			}
		}
	}
	return counts, nil
}

func partOf(p *plan.Plan, list []*services.Service) *table {
	t := newTable(p.Family)
	for _, s := range list {
		t.addService(p.Service(s))
	}
	return t
}

// count asks for each counter of a small part of the table.
func (r reader) count(counts backend.Counts, part *table) error {
	for k := range part.elements {
		if !frameSets[k.set].counted {
			continue
		}
		list := nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_ELEMENTS|unix.NLA_F_NESTED, nil)
		list.AddRtAttr(unix.NFTA_LIST_ELEM|unix.NLA_F_NESTED, nil).AddRtAttr(unix.NFTA_SET_ELEM_KEY|unix.NLA_F_NESTED, nil).AddRtAttr(unix.NFTA_DATA_VALUE, []byte(k.key))
		message, err := r.get(unix.NFT_MSG_GETSETELEM, TableName, netfilter.Name(unix.NFTA_SET_ELEM_LIST_SET, k.set), list)
		if err != nil {
			return err
		}
		part.countElements(counts, message)
	}
	for name := range part.chains {
		if err := r.countRules(counts, part, netfilter.Name(unix.NFTA_RULE_CHAIN, name)); err != nil {
			return err
		}
	}
	return nil
}

func (r reader) countRules(counts backend.Counts, part *table, chain ...*nl.RtAttr) error {
	rules, err := r.list(unix.NFT_MSG_GETRULE, TableName, chain...)
	for _, raw := range rules {
		part.countRule(counts, raw)
	}
	return err
}

// countAll lists every counter, over a socket of its own.
func countAll(counts backend.Counts, part *table) error {
	socket, err := netfilter.Open()
	if err != nil {
		return err
	}
	defer socket.Close()
	r := reader{socket, part.family}
	for name, s := range frameSets {
		if !s.counted {
			continue
		}
		messages, err := r.elements(name)
		if err != nil {
			return err
		}
		for _, message := range messages {
			part.countElements(counts, message)
		}
	}
	return r.countRules(counts, part)
}

// FullAffinity implements backend.Reporter.
func (b *Backend) FullAffinity(p *plan.Plan) (problems []conditions.Condition) {
	var messages [][]byte
	if b.mu.Lock(); b.inKernel != nil {
		messages, _ = b.reader.elements(setFull)
	}
	b.mu.Unlock()
	index, full := p.Index(), map[services.Name]bool{}
	for _, message := range messages {
		eachElement(message, func(k elementKey, _ element, _ []byte) {
			size := len(k.key) - 8
			dialled := parseTarget([]byte(k.key[:size] + k.key[size+4:]))
			if name, _, found := index.Owner(services.Flow{Protocol: parseProtocol(k.key[size]), Dialled: dialled}); found {
				full[name] = true
			}
		})
	}
	for _, name := range slices.SortedFunc(maps.Keys(full), services.Name.Compare) {
		problems = append(problems, p.Catalog.Find(name).Problem(services.KeyAffinity,
			"a session affinity set is full: the kernel remembers %d clients for each endpoint, and further ones connect without affinity; "+
				"add endpoints, or shorten session_affinity_timeout", maxClients))
	}
	return problems
}
