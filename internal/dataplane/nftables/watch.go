package nftables

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
)

// watchPrefix starts the names of the chains and sets that log samples of connections.
const watchPrefix = "watch"

// IsWatch reports whether a chain of our table only logs samples, and so changes no packet's way.
func IsWatch(chain string) bool { return strings.HasPrefix(chain, watchPrefix) }

func hasWatch(objects backend.Objects) bool {
	return slices.ContainsFunc(namesOf(objects, chainKind), IsWatch)
}

func dropWatch(objects backend.Objects) {
	maps.DeleteFunc(objects, func(k backend.Key, _ backend.Object) bool { return IsWatch(k.Name) })
}

// commitWatching is commit, but leaves out the rules that log samples if the kernel lacks what they need.
func (d *driver) commitWatching(u backend.Update) (backend.Written, backend.Counts, error) {
	w, reset, first := d.commit(u)
	if !hasWatch(u.After) || first != nil && !errors.Is(first, unix.ENOENT) && !errors.Is(first, unix.EOPNOTSUPP) {
		return w, reset, first
	}
	var err error
	if first != nil {
		u = backend.Update{Before: maps.Clone(u.Before), After: maps.Clone(u.After)}
		dropWatch(u.Before)
		dropWatch(u.After)
		w, reset, err = d.commit(u)
	}
	if err == nil {
		d.unwatched = first
	}
	return w, reset, err
}

func (d *driver) Unwatched() error { return d.unwatched }

// The bits of a connection's status, and of a TCP header's flags.
const (
	seenReply, assured, confirmed, dnat = 1 << 1, 1 << 2, 1 << 3, 1 << 5
	syn, rst, ack                       = 0x02, 0x04, 0x10
)

// masked matches where the bits of the mask are just those in bits.
func (v value) masked(mask, bits uint32) rule {
	data := func(n uint32) []byte {
		if v.Size == 1 {
			return []byte{byte(n)}
		}
		return native(n)
	}
	text := fmt.Sprintf("%s & %#x == %#x", v.text, mask, bits)
	return part(text, v.Load(1), bitwise(data(mask), data(0)), compare(expr.CmpOpEq, data(bits)))
}

func (t *table) addWatch() {
	var (
		status      = ct("ct status", expr.CtKeySTATUS, 4).masked
		direction   = ct("ct direction", expr.CtKeyDIRECTION, 1)
		reply       = direction.is("reply", []byte{1})
		opening     = tcpFlags(syn|rst|ack, syn)
		waiting     = status(dnat|seenReply, dnat)
		untracked   = ct("ct state", expr.CtKeySTATE, 4).hasBit("untracked", expr.CtStateBitUNTRACKED)
		overTCP     = ct("ct protocol", expr.CtKeyPROTOCOL, 1).is("tcp", []byte{unix.IPPROTO_TCP})
		unreachable = [...]rule{
			icmp("icmp type destination-unreachable", unix.IPPROTO_ICMP, 3),
			icmp("icmpv6 type destination-unreachable", unix.IPPROTO_ICMPV6, 1),
		}[t.family]
	)
	// A reject on this host gives its reset the connection's entry, which is then not confirmed.
	matches := [plan.Samples]rule{
		plan.SampleFirst:       join(opening, status(confirmed, 0)),
		plan.SampleUntracked:   join(opening, untracked),
		plan.SampleResent:      join(opening, waiting),
		plan.SampleAccepted:    join(tcpFlags(syn|rst|ack, syn|ack), translated, reply),
		plan.SampleReset:       join(tcpFlags(rst|ack, rst|ack), status(dnat|confirmed|assured, dnat|confirmed), reply),
		plan.SampleAborted:     join(tcpFlags(rst, rst), waiting, direction.is("original", []byte{0})),
		plan.SampleUnreachable: join(unreachable, overTCP, waiting, reply),
	}
	base := func(name string, number nftables.ChainHook, parts ...rule) {
		t.add(watchPrefix+"-"+name, parts...).hook = &hook{nftables.ChainTypeFilter, number, -150}
	}
	// Most packets leave at the first rule. What comes in by lo has met the chain on its way out.
	base("prerouting", unix.NF_INET_PRE_ROUTING, tcpFlags(syn|rst, 0), back)
	base("prerouting", unix.NF_INET_PRE_ROUTING, meta("iif", expr.MetaKeyIIF).is(`"lo"`, native(1)), back)
	base("prerouting", unix.NF_INET_PRE_ROUTING, goTo(watchPrefix))
	base("output", unix.NF_INET_LOCAL_OUT, tcpFlags(syn|rst, 0), back)
	base("output", unix.NF_INET_LOCAL_OUT, goTo(watchPrefix))
	for sample := range plan.Samples {
		log := &expr.Log{Key: 1 << unix.NFTA_LOG_GROUP, Group: sample.Group()}
		rest := join(t.limits(sample), part(fmt.Sprint("log group ", log.Group), log))
		if sample.Routine() {
			own := watchPrefix + "-" + sample.String()
			t.add(own, rest)
			rest = goTo(own)
		}
		t.add(watchPrefix, matches[sample], rest)
	}
}

// limits also adds the sets that they need.
func (t *table) limits(sample plan.Sample) (all rule) {
	for i, l := range sample.Limits() {
		limit := &expr.Limit{Rate: uint64(l.PerSecond), Unit: expr.LimitTimeSecond, Burst: uint32(l.PerSecond)}
		if !l.Keyed() {
			all = join(all, part(limitText(limit), limit))
			continue
		}
		// The kernel walks all of a set's room every second, so that is small. A full set logs no new key.
		definition := &set{dynamic: true, size: 4096}
		var values []value
		for at, used := range []bool{l.Source, l.SourcePort, l.Destination, l.DestinationPort} {
			if used {
				values = append(values, [...]value{t.source(), sourcePort, t.destination(), port}[at])
				definition.key = append(definition.key, [...]field{addressField, portField}[at%2])
			}
		}
		name := fmt.Sprint(watchPrefix, "-", sample, "-", i)
		t.objects[setKey(name)] = backend.Object{Detail: definition}
		all = join(all, remember(key(values...), name, time.Second, limit))
	}
	return all
}
