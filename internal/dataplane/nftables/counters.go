package nftables

import (
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// Beyond this many services, listing every slot is quicker than asking for each.
const maxAsked = 16

// tally sums up the counters of some objects, as the kernel reports them.
type tally struct {
	objects backend.Objects
	counts  backend.Counts
}

// addEvent takes the last count of a rule or an element that is deleted.
func (t tally) addEvent(e netfilter.Event) {
	switch e.Kind {
	case unix.NFT_MSG_DELSETELEM:
		visitor(t.addElement).each(e.Attributes)
	case unix.NFT_MSG_DELRULE:
		t.addRule(e.Attributes)
	}
}

// packets returns the count of an expression that is a counter. A nat chain sees
// only the first packet of a connection.
func packets(expression []byte) uint64 {
	n := netfilter.Get(expression, unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS)
	if len(n) == 8 && netfilter.Text(expression, unix.NFTA_EXPR_NAME) == "counter" {
		return binary.BigEndian.Uint64(n)
	}
	return 0
}

func (t tally) addElement(k backend.Key, e backend.Object, attributes []byte) {
	planned, known := t.objects[k]
	if n := packets(netfilter.Get(attributes, unix.NFTA_SET_ELEM_EXPR)); known && n > 0 {
		t.counts.Add(planned.Owner, parseTarget([]byte(e.Text)), n)
	}
}

func (t tally) addRule(raw []byte) {
	var (
		n      uint64
		target []byte // the address and then the port, as they are loaded
	)
	for _, expression := range netfilter.All(netfilter.Get(raw, unix.NFTA_RULE_EXPRESSIONS)) {
		n += packets(expression)
		if netfilter.Text(expression, unix.NFTA_EXPR_NAME) == "immediate" {
			target = append(target, netfilter.Get(expression, unix.NFTA_EXPR_DATA, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE)...)
		}
	}
	switch c := chainIn(t.objects, netfilter.Text(raw, unix.NFTA_RULE_CHAIN)); {
	case c.owner.Name == "" || n == 0 || target == nil:
	case c.rangePort != 0:
		t.counts.Add(c.owner, parseTarget(appendPort(target, c.rangePort)), n)
	default:
		t.counts.Add(c.owner, parseTarget(append(target, 0, 0)), n)
	}
}

// Count reads over a socket of its own, beside the writes.
func (d *driver) Count(_ context.Context, list []*plan.Service) (backend.Counts, error) {
	r, err := openReader(d.family)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	part := newTable(d.family)
	for _, s := range list {
		part.addService(s)
	}
	t := tally{part.done(), backend.Counts{}}
	for name := range part.chains {
		rules, err := r.rules(name)
		if err != nil {
			return nil, err
		}
		for _, raw := range rules {
			t.addRule(raw)
		}
	}
	if len(list) > maxAsked {
		for name, s := range frameSets {
			if s.counted {
				err = errors.Join(err, r.eachElement(name, t.addElement))
			}
		}
		return t.counts, err
	}
	for k := range t.objects {
		if k.Kind == elementKind && frameSets[k.Name].counted {
			err = errors.Join(err, r.lookUp(k.Name, []byte(k.Element), t.addElement))
		}
	}
	return t.counts, err
}

// FullAffinity warns of each service that had no room for a client in the last minute.
func FullAffinity(p *plan.Plan) (warnings []conditions.Condition) {
	r, err := openReader(p.Family)
	if err != nil {
		return nil
	}
	defer r.Close()
	index, full := p.Index(), map[services.Name]bool{}
	_ = r.eachElement(setFull, func(k backend.Key, _ backend.Object, _ []byte) {
		// The key is an address, a protocol and a port, in whole words.
		size := len(k.Element) - 8
		dialled := parseTarget([]byte(k.Element[:size] + k.Element[size+4:]))
		if name, _, found := index.Owner(services.Flow{Protocol: parseProtocol(k.Element[size]), Dialled: dialled}); found {
			full[name] = true
		}
	})
	for _, name := range slices.SortedFunc(maps.Keys(full), services.Name.Compare) {
		warnings = append(warnings, p.Catalog.Find(name).Condition(backend.AffinityFull, services.KeyAffinity,
			"a session affinity set is full: the kernel remembers %d new clients for each endpoint within the timeout, and further ones "+
				"connect without affinity; add endpoints, or shorten session_affinity_timeout", maxClients))
	}
	return warnings
}
