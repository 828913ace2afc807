package merge

import (
	"slices"

	"stillproxy/internal/source/files"
	"stillproxy/services"
	"stillproxy/services/kube"
)

// Saved is what must outlast a restart of one file.
type Saved struct {
	Path string
	Good *files.Content
	Kept []*services.Service // the earlier definitions that are active instead of Good's
	Standing

	// Restore needs neither of these.
	Objects  *kube.Objects // stored instead of Good's, as they may hold last good ones
	Identity string        // Good's, unless reading the file again would give other Objects
}

// Standing is the part of Saved that the index holds as it is.
type Standing struct {
	// Format is the source's format as it is shown to users.
	Format string `json:"format,omitempty"`
	// LeftOut names the services of the content that were not active.
	LeftOut []services.Name `json:"left_out,omitempty"`
	// Muted means that none was: the file is deleted, or a command was given other sources.
	Muted bool `json:"muted,omitempty"`
	// BlockedAs is the identity of a change whose removals are blocked, or "deleted".
	BlockedAs string `json:"held,omitempty"`
	// Revision is the etcd revision that an export had reached in the kernel.
	Revision int64 `json:"revision,omitempty"`
}

// Save returns the file's part of the state.
func (f *File) Save() Saved {
	s := Saved{Path: f.Path, Good: f.Good, Objects: f.objects}
	s.Standing = Standing{f.Format, slices.Clone(f.offer.invalid), f.gone() || f.muted, f.blockedAs, f.Revision}
	if f.gone() {
		s.Good, s.Objects = f.settled.Good, f.settled.objects
	}
	switch {
	case s.Good == nil || s.Good.Data == nil && s.Objects == nil:
		s.Good = nil // the defaults, which stand for a missing settings file, have no bytes
	case s.Objects == nil || len(f.offer.conditions) == 0:
		s.Identity = s.Good.Identity
	}
	for _, c := range f.waiting {
		s.LeftOut = append(s.LeftOut, c.Name)
	}
	for _, old := range f.kept {
		s.Kept = append(s.Kept, old.base)
	}
	return s
}

// Restore makes a new state stand as the last one did.
func (s *State) Restore(saved []Saved, blockedOf int) {
	d := s.begin(Input{}, s.settings, files.Layout{})
	for _, from := range saved {
		f := d.addFile(nil, files.Entry{Path: from.Path, Muted: from.Muted})
		f.Format, f.blockedAs, f.Revision = from.Format, from.BlockedAs, from.Revision
		if from.Good != nil {
			f.settled = Version{from.Good, from.Good.Objects}
		}
		if !from.Muted {
			f.Version = f.settled
		}
	}
	d.makeOffers()
	d.beginPlacement(0)
	// A kept service may be a part, to which an override gives back what it had lost.
	activate := func(next *definition, kind services.SourceKind) bool {
		one := []services.Contender{{Kind: kind, Wanted: next.Service}}
		d.claims.Resolve(one)
		if one[0].Served != nil {
			next.Service, d.changes[next.Name] = one[0].Served, next
		}
		return one[0].Served != nil
	}
	for i, f := range d.Files {
		leftOut, invalid := setOf(saved[i].LeftOut), setOf(f.offer.invalid)
		for _, next := range f.offer.definitions {
			if leftOut[next.Name] || !activate(next, services.FromServiceFile) {
				f.waiting = append(f.waiting, candidate{definition: next, holder: noRoom}) // until the next decision tells
			}
		}
		// What was active stays so, even if other flags make it invalid here.
		for j := 0; len(invalid) > 0 && j < len(f.document.Services); j++ {
			if base := f.document.Services[j]; invalid[base.Name] && !leftOut[base.Name] {
				saved[i].Kept = append(saved[i].Kept, base)
			}
		}
	}
	for i, f := range d.Files {
		for _, base := range saved[i].Kept {
			old, _, _ := d.define(base, f.Path, files.IsExportFormat(f.Format) || f.Good.IsExport(), d.rules)
			if problems, _ := old.Validate(); len(problems) == 0 && activate(old, services.FromExport) {
				f.kept = append(f.kept, old)
			}
		}
		f.Version, f.State, f.before = f.settled, Rejected, nil
	}
	d.buildCatalog()
	d.ServiceCIDRs, d.BlockedOf = s.ServiceCIDRs, blockedOf
	s.Commit(d)
}

func setOf[T comparable](list []T) map[T]bool {
	set := make(map[T]bool, len(list))
	for _, item := range list {
		set[item] = true
	}
	return set
}
