package nftables

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strings"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"
	"stillproxy/internal/plan"
	"stillproxy/services"
)

// ReadBack returns what the kernel's table says, if there is one.
func ReadBack(family services.Family) (*backend.Rules, error) {
	frame := newTable(family)
	frame.sets = frameSets
	have, err := look(frame)
	if err != nil {
		return nil, err
	}
	return have.rules(), nil
}

// look returns an empty table where the kernel has none.
func look(want *table) (*table, error) {
	if !Exists(want.family, TableName) {
		return newTable(want.family), nil
	}
	socket, err := netfilter.Open()
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	have, err := reader{socket, want.family}.readAll(want)
	if err != nil {
		return nil, fmt.Errorf("cannot read nftables: %w", err)
	} else if have == nil {
		have = newTable(want.family)
	}
	return have, nil
}

var jobs = map[string]backend.Job{
	"balancer": backend.Balancer, "external": backend.External, "pick": backend.Pick, "local": backend.PickLocal, "to": backend.PickAmong, "allow": backend.Allow,
}

// slotsOf joins a set and a key to the name under which an ordinary port's slots are
// read as a chain. No real name holds a zero byte.
const slotsOf = "\x00"

func (t *table) rules() *backend.Rules {
	r := backend.NewRules(t.steps)
	if c := t.chains["prerouting-unused"]; c != nil {
		for i := range c.rules {
			if d := t.decode(c, i); d.to.IsValid() && d.step.Next == chainRefuse {
				r.ServiceRanges = append(r.ServiceRanges, d.to)
			}
		}
	}
	for k, e := range t.elements {
		if addr, valid := netip.AddrFromSlice([]byte(k.key[:len(k.key)/2])); k.set == setHairpins && valid {
			r.Hairpins[addr] = true
		}
		name, label, named := backend.Labelled(e.comment)
		if !named {
			continue
		}
		sp := spaceOfSet(k.set)
		at, valid := t.parseSocket(sp, k.key)
		entry := backend.Entry{Socket: at, Label: label, Chain: e.data}
		if port, limited := strings.CutPrefix(e.data, "balancer/"); limited {
			entry.Behind = []string{"external/" + port, "pick/" + port}
		}
		switch {
		case !valid:
		case k.set == setHealthPorts:
			r.HealthPorts[name] = at.First
		case k.set == sp.ordinary():
			entry.Chain = k.set + slotsOf + k.key
			fallthrough
		case k.set == sp.chains():
			source := t.elements[elementKey{sp.sources(), k.key}].data
			entry.External = source == chainSNATAll || source == chainSNATHost
			r.Entries[name] = append(r.Entries[name], entry)
		}
	}
	return r
}

// spaceOfSet tells the kind of key that one of frameSets has. It is empty for hairpins.
func spaceOfSet(name string) space {
	if name == setHealthPorts {
		return nodePortSpace
	}
	for _, sp := range spaces {
		if strings.HasPrefix(name, string(sp)) {
			return sp
		}
	}
	return ""
}

// parseSocket undoes socketKey.
func (s syntax) parseSocket(sp space, key string) (at plan.Socket, valid bool) {
	b, size := []byte(key), int(s.addressSize())
	if sp == nodePortSpace {
		size = 0
	}
	if len(b) < size+8 {
		return at, false
	}
	at.Address, _ = netip.AddrFromSlice(b[:size])
	at.Last = binary.BigEndian.Uint16(b[len(b)-4:])
	at.Protocol, at.First = parseProtocol(b[size]), at.Last
	if name, isRange := strings.CutSuffix(string(sp), "-range"); isRange {
		at.Protocol, _ = services.ParseProtocol(name)
		at.First = binary.BigEndian.Uint16(b[size:])
	}
	return at, socketKey(at) == key
}

func (t *table) steps(name string) (job backend.Job, steps []backend.Step) {
	if set, key, ordinary := strings.Cut(name, slotsOf); ordinary {
		for i := slots - 1; i >= 0; i-- {
			if e, filled := t.elements[elementKey{spaceOfSet(set).slot(i), key}]; filled {
				steps = append(steps, backend.Step{Chance: 1 / float64(i+1), Target: parseTarget([]byte(e.data))})
			}
		}
		return backend.Pick, steps
	}
	kind, _, _ := strings.Cut(name, "/")
	c := t.chains[name]
	if job = jobs[kind]; c == nil || job == backend.NoJob {
		return backend.NoJob, nil
	} else if strings.Contains(name, ".") {
		job = backend.PickAmong
	}
	for i := range c.rules {
		steps = append(steps, t.decode(c, i).step)
	}
	return job, steps
}
