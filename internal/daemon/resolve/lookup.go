package resolve

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"stillproxy/internal/source/store"
	"stillproxy/services"
)

const (
	// lookupLimit is above the 10 s after which the resolver gives a silent server up.
	lookupLimit = 20 * time.Second
	maxLookups  = 256
)

// LookupFunc is net.Resolver's LookupNetIP.
type LookupFunc func(ctx context.Context, network, host string) ([]netip.Addr, error)

// System asks /etc/hosts and the servers of /etc/resolv.conf.
var System LookupFunc = (&net.Resolver{PreferGo: true}).LookupNetIP

// again looks a name up, and keeps of the last answer what it learns nothing about.
func (lookup LookupFunc) again(ctx context.Context, host string, last Answer) Answer {
	ctx, cancel := context.WithTimeout(ctx, lookupLimit)
	defer cancel()
	found, err := lookup(ctx, "ip", host)
	if err != nil {
		return Answer{last.Addresses, causeOf(err)}
	}
	var next Answer
	add := func(found []netip.Addr) {
		for _, addr := range found {
			if addr = addr.Unmap(); addr.IsGlobalUnicast() && addr.Zone() == "" {
				next.Addresses = append(next.Addresses, addr)
			} else {
				next.Error = max(next.Error, "other hosts cannot reach "+addr.String())
			}
		}
	}
	if add(found); len(next.Addresses) == 0 {
		return Answer{last.Addresses, next.Error}
	}
	// The resolver hides a failure in one family behind an answer in the other.
	for family, network := range map[services.Family]string{services.IPv4: "ip4", services.IPv6: "ip6"} {
		if !slices.ContainsFunc(last.Addresses, family.Has) || slices.ContainsFunc(next.Addresses, family.Has) {
			continue
		}
		found, err := lookup(ctx, network, host)
		if failure, ok := errors.AsType[*net.DNSError](err); ok && !failure.IsNotFound {
			found, next.Error = slices.DeleteFunc(slices.Clone(last.Addresses), func(a netip.Addr) bool { return !family.Has(a) }), causeOf(err)
		}
		add(found)
	}
	slices.SortFunc(next.Addresses, netip.Addr.Compare)
	next.Addresses = slices.Compact(next.Addresses)
	return next
}

// causeOf leaves out the source port, which would make every failure news.
func causeOf(err error) string {
	text := err.Error()
	return strings.TrimSpace(text[strings.LastIndex(text, ": ")+1:])
}

// Once serves a catalog for a command. It looks up the names that in.Answers
// lacks, and falls back on what the state directory remembers.
func (st *Stage) Once(ctx context.Context, in Input, stateDir string) *services.Catalog {
	if served := st.Update(in); !st.Pending() {
		return served
	}
	var (
		group errgroup.Group
		mu    sync.Mutex
	)
	group.SetLimit(maxLookups)
	answers, remembered := Answers{}, recall(stateDir)
	for _, host := range st.Hosts() {
		group.Go(func() error {
			answer, known := in.Answers[host]
			if !known {
				answer = System.again(ctx, host, remembered[host])
			}
			mu.Lock()
			defer mu.Unlock()
			answers[host] = answer
			return nil
		})
	}
	_ = group.Wait()
	in.Answers = answers
	return st.Update(in)
}

// Remember stores the answers that the catalog was last served with.
func (st *Stage) Remember(stateDir string) error {
	if len(st.in.Answers) == 0 {
		return nil
	}
	return store.SaveNames(stateDir, st.in.Answers.encode())
}

func (a Answers) encode() []byte {
	saved := a.Addresses()
	maps.DeleteFunc(saved, func(_ string, addresses []netip.Addr) bool { return len(addresses) == 0 })
	data, _ := json.Marshal(saved) // nothing in it can fail to encode
	return data
}

// recall returns nothing for a file that is missing or damaged: the names are looked up anyway.
func recall(stateDir string) Answers {
	var saved map[string][]netip.Addr
	if json.Unmarshal(store.LoadNames(stateDir), &saved) != nil {
		saved = nil
	}
	return AnswersOf(saved)
}
