package dataplane

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/plan"
	"stillproxy/internal/source/merge"
	"stillproxy/route"
	"stillproxy/services"
)

// keeper holds what the kernel served at the start and no valid file has taken since.
type keeper struct {
	read   [2]bool
	failed [2]error // such a family is not written to
	parts  map[services.Name][2]*plan.Service
	kept   []*services.Service
	ranges []netip.Prefix
	// both is valid with the kept services.
	valid, both *services.Catalog
}

// Keep returns the input with the services and ranges that the kernel held at the
// first call, as far as it asks for them: they may be those of an invalid file. What a
// valid file has once defined is that file's from then on. It also names the services.
func (s *Syncer) Keep(ctx context.Context, in Input) (Input, []string, error) {
	if !in.KeepUnknown && len(in.KeepNamed) == 0 && in.Emptied == "" {
		s.keeper = keeper{}
		return in, nil, nil
	}
	k := &s.keeper
	for _, family := range services.Families() {
		if k.read[family] {
			continue
		}
		host, err := s.Host(k.withRanges(in))
		if err != nil {
			return in, nil, err
		}
		modes, err := s.system.ReadBack(ctx, in.Settings.ProxyMode, family)
		if k.failed[family] = err; err == nil {
			k.take(family, modes, host)
		}
	}
	if k.valid != in.Catalog {
		k.yield(in.Catalog.ChangesSince(k.valid))
		k.valid, k.both = in.Catalog, nil
	}
	if !in.KeepUnknown && (in.Emptied == "" || len(k.kept) < merge.FewestEmptied) {
		k.narrow(in.KeepNamed)
	}
	if k.both == nil {
		k.both = in.Catalog.With(slices.Clone(k.kept), nil)
	}
	names := make([]string, len(k.kept))
	for i, kept := range k.kept {
		names[i] = kept.Name.String()
	}
	in.Catalog = k.both
	return k.withRanges(in), names, nil
}

func (k *keeper) withRanges(in Input) Input {
	in.ServiceRanges = slices.Clone(in.ServiceRanges)
	for _, r := range k.ranges {
		if !slices.ContainsFunc(in.ServiceRanges, func(other netip.Prefix) bool { return other.Bits() <= r.Bits() && other.Overlaps(r) }) {
			in.ServiceRanges = append(in.ServiceRanges, r)
		}
	}
	return in
}

// take adds one family's rules. A run that ended during a change of mode left both
// modes', of which the first get the packets.
func (k *keeper) take(family services.Family, modes []*backend.Rules, host *Host) {
	if k.read[family] = true; k.parts == nil {
		k.parts = map[services.Name][2]*plan.Service{}
	}
	// A route has the whole range, where the rules may leave out a part.
	for _, r := range host.Net.Present() {
		k.ranges = append(k.ranges, family.Ranges([]netip.Prefix{r.Range})...)
	}
	found := len(k.kept) == 0
	for _, rules := range modes {
		k.ranges = append(k.ranges, rules.ServiceRanges...)
		for name := range rules.Entries {
			parts := k.parts[name]
			parts[family], found = cmp.Or(parts[family], rules.Service(name)), true
			k.parts[name] = parts
		}
	}
	if !found {
		return
	}
	k.kept, k.valid, k.both = nil, nil, nil
	var claims services.Claims
	for _, name := range slices.SortedFunc(maps.Keys(k.parts), services.Name.Compare) {
		// Edited rules may give one address to two services.
		if s := claims.Unclaimed(plan.Definition(k.parts[name], &host.Locality)); s != nil {
			_, _ = claims.Add(s)
			k.kept = append(k.kept, s)
		}
	}
	if k.read == [2]bool{true, true} {
		k.parts = nil
	}
}

// narrow gives up all but the named services and their ranges.
func (k *keeper) narrow(names []services.Name) {
	was := len(k.kept)
	if k.kept = slices.DeleteFunc(k.kept, func(s *services.Service) bool { return !slices.Contains(names, s.Name) }); len(k.kept) < was {
		k.both = nil
	}
	k.ranges = slices.DeleteFunc(k.ranges, func(r netip.Prefix) bool {
		return !slices.ContainsFunc(k.kept, func(s *services.Service) bool { return slices.ContainsFunc(s.ClusterIPs, r.Contains) })
	})
}

// problems says why services stay. An invalid file has a problem of its own.
func (k *keeper) problems(in Input) (problems []string) {
	if in.Emptied != "" && !in.KeepUnknown && len(k.kept) > 0 {
		return []string{fmt.Sprintf("the mass-removal guard keeps %d services that the kernel had, as their source is empty or gone (see %s) and its earlier content is not known: "+
			"put the files back or, if it is meant, run `stillproxy reload --force`", len(k.kept), in.Emptied)}
	}
	for i := 0; !in.KeepUnknown && i < len(k.kept); i++ {
		problems = append(problems, fmt.Sprintf("service %s is invalid and its earlier definition is not known, so its rules stay until it is valid, or until `stillproxy reload --force`", k.kept[i].Name))
	}
	return problems
}

// yield gives up the names, addresses and ports that valid services have taken.
func (k *keeper) yield(changes []services.Change) {
	var claims services.Claims
	defined := map[services.Name]bool{}
	for _, change := range changes {
		if defined[change.Name] = true; change.After != nil {
			_, _ = claims.Add(change.After)
		}
	}
	var kept []*services.Service
	for _, was := range k.kept {
		if s := claims.Unclaimed(was); s != nil && !defined[s.Name] {
			kept = append(kept, s)
		} else {
			delete(k.parts, was.Name)
		}
	}
	k.kept = kept
}

// unread returns the error for a family that is left alone, as its rules could not
// be read. There is none for one that nothing needs: the host may lack it.
func (k *keeper) unread(family services.Family, host *Host, in Input) (routed bool, err error) {
	routed = slices.ContainsFunc(host.Net.Present(), func(r route.Route) bool { return family.Has(r.Range.Addr()) })
	if routed || in.Needs(family) {
		err = fmt.Errorf("cannot read the %s rules that must stay: %w", family, k.failed[family])
	}
	return routed, err
}
