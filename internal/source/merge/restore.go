package merge

import (
	"slices"

	"stillproxy/internal/control"
	"stillproxy/internal/source/files"
	"stillproxy/services"
	"stillproxy/services/kube"
)

// Saved is what must outlast a restart of one file.
type Saved struct {
	Path, Format string
	Good         *files.Content
	Objects      *kube.Objects // used instead of Good's
	// Patched means that Objects may hold last good ones, which reading the file again would not give.
	Patched bool
	LeftOut []services.Name     // the services of Good that are not active
	Kept    []*services.Service // the earlier definitions that are
	// BlockedAs tells the change that is blocked from any other.
	BlockedAs string
	Unknown   bool
	Revision  int64
}

// Save returns the file's part of the state.
func (f *File) Save() Saved {
	s := Saved{Path: f.Path, Format: f.Format, BlockedAs: f.blockedAs, Unknown: f.Unknown, Revision: f.Revision, LeftOut: slices.Clone(f.offer.invalid)}
	// The defaults, which stand for a missing settings file, have no bytes.
	if c := f.Good; c != nil && !f.gone() && (c.Data != nil || f.objects != nil) {
		s.Good, s.Objects, s.Patched = c, f.objects, f.objects != nil && len(f.offer.warnings) > 0
	}
	for _, c := range f.waiting {
		s.LeftOut = append(s.LeftOut, c.base.Name)
	}
	for _, old := range f.kept {
		s.Kept = append(s.Kept, old.base)
	}
	return s
}

// Restore makes a new state stand as the last one did. Unless the saved files are
// complete, an invalid file that is not among them has unknown content.
func (s *State) Restore(saved []Saved, blockedOf int, complete bool) {
	d := s.begin(Input{}, s.settings, files.Layout{})
	for _, from := range saved {
		f := draft(noFile, files.Entry{Path: from.Path})
		f.Good, f.objects, f.Format, f.blockedAs, f.Unknown = from.Good, from.Objects, from.Format, from.BlockedAs, from.Unknown
		f.settled, f.settledObjects = f.Good, f.objects
		f.Revision, d.Files = from.Revision, append(d.Files, f)
	}
	d.makeOffers()
	d.placement = s.newPlacement(0)
	add := func(next *definition) bool {
		holder, _ := d.claims.Add(next.service)
		if holder == nil {
			d.changes[next.base.Name] = next
		}
		return holder == nil
	}
	for i, f := range d.Files {
		leftOut, invalid := setOf(saved[i].LeftOut), setOf(f.offer.invalid)
		for _, next := range f.offer.definitions {
			if leftOut[next.base.Name] || !add(next) {
				f.waiting = append(f.waiting, candidate{definition: next})
			}
		}
		// What was active stays so, even if other flags make it invalid here.
		kept := slices.Clip(saved[i].Kept)
		for j := 0; len(invalid) > 0 && j < len(f.document.Services); j++ {
			if base := f.document.Services[j]; invalid[base.Name] && !leftOut[base.Name] {
				kept = append(kept, base)
			}
		}
		for _, base := range kept {
			old, _, _ := d.define(base, f.Path, (&control.Source{Format: f.Format}).IsExport() || f.Good.IsExport(), d.rules)
			if problems, _ := old.service.Validate(); len(problems) == 0 && add(old) {
				f.kept = append(f.kept, old)
			}
		}
		f.State, f.before = Rejected, nil // so that the next decision looks at it
	}
	if len(d.changes) > 0 {
		d.buildCatalog()
	}
	d.ServiceCIDRs, d.BlockedOf = s.ServiceCIDRs, blockedOf
	s.Commit(d)
	s.guessing = !complete
}

func setOf[T comparable](list []T) map[T]bool {
	set := make(map[T]bool, len(list))
	for _, item := range list {
		set[item] = true
	}
	return set
}
