package source

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"stillproxy/internal/config"
	"stillproxy/services"
)

// rules is the part of the settings that changes a service or decides whether
// it is valid. A pointer stands for it.
type rules struct {
	ranges    []netip.Prefix
	protected []uint16
	patterns  []services.Override
	exact     map[string]services.Override
}

func newRules(s *config.Settings, ranges []netip.Prefix, noOverrides bool) *rules {
	r := &rules{ranges: ranges, protected: s.ProtectedPorts, exact: map[string]services.Override{}}
	for _, o := range s.Overrides {
		switch {
		case noOverrides:
		case strings.Contains(o.Pattern, "*"):
			r.patterns = append(r.patterns, o)
		default:
			r.exact[o.Pattern] = o
		}
	}
	return r
}

// widened returns the rules with the ranges that the cluster has added, which
// service_cidr does not replace.
func (l *ledger) widened(r *rules, added []netip.Prefix) *rules {
	wide := *r
	for _, cidr := range added {
		if !slices.ContainsFunc(wide.ranges, func(p netip.Prefix) bool { return p.Bits() <= cidr.Bits() && p.Contains(cidr.Addr()) }) {
			wide.ranges = append(slices.Clip(wide.ranges), cidr)
		}
	}
	switch {
	case len(wide.ranges) == len(r.ranges):
		return r
	case reflect.DeepEqual(&wide, l.rules):
		return l.rules
	}
	return &wide
}

// trim takes from an exported service the node ports and the one cluster IP of
// two that this host cannot serve, so that they cost only themselves.
func (r *rules) trim(s *services.Service) (*services.Service, []services.Problem) {
	warnings, _ := s.ValidateIn(r.ranges, r.protected)
	if len(warnings) == 0 {
		return s, nil
	}
	rest := *s
	rest.ClusterIPs = slices.DeleteFunc(slices.Clone(s.ClusterIPs), func(ip netip.Addr) bool {
		return len(services.FamilyOf(ip).Ranges(r.ranges)) > 0 && !services.InRanges(r.ranges, ip)
	})
	if len(rest.ClusterIPs) == 0 {
		return s, nil
	}
	rest.Ports = slices.Clone(s.Ports)
	for i, p := range rest.Ports {
		if slices.Contains(r.protected, p.NodePort) {
			rest.Ports[i].NodePort = 0
		}
	}
	if slices.Contains(r.protected, s.HealthCheckNodePort) {
		rest.HealthCheckNodePort = 0
	}
	for i := range warnings {
		warnings[i].Message += "; until then only that is skipped"
	}
	return &rest, warnings
}

// apply lays the overrides over a service that is valid by itself, and checks the outcome.
func (r *rules) apply(base *services.Service) (s *services.Service, problems, warnings []services.Problem) {
	overrides := r.patterns
	if len(r.exact) > 0 {
		if o, ok := r.exact[base.Name.String()]; ok {
			overrides = append(slices.Clip(overrides), o)
		}
	}
	if s = base.WithOverrides(overrides); s != base {
		if problems, warnings = s.Validate(); len(warnings) > 0 {
			_, known := base.Validate()
			warnings = slices.DeleteFunc(warnings, func(w services.Problem) bool { return slices.Contains(known, w) })
		}
	}
	moreProblems, moreWarnings := s.ValidateIn(r.ranges, r.protected)
	return s, append(problems, moreProblems...), append(warnings, moreWarnings...)
}

// offer is what a document comes to under some rules. It never changes.
type offer struct {
	definitions []*definition
	endpoints   int
	// invalid names the other services that the document has.
	invalid            []services.Name
	problems, warnings []services.Problem
}

// judge gives every slot its offer, and works out only those not known yet.
func (p *plan) judge() {
	p.rules = p.ledger.widened(p.rules, p.cluster.AddedCIDRs)
	var unknown []*slot
	for _, s := range p.slots {
		if s.document == nil {
			s.offer = noFile.offer
		} else if s.offer = p.ledger.memos.offers.get(offerKey{s.document, p.rules}); s.offer == nil {
			unknown = append(unknown, s)
		}
	}
	inParallel(len(unknown), func(i int) {
		s := unknown[i]
		s.offer = p.ledger.newOffer(s.path, s.document, s.isExport(), p.rules)
	})
	for _, s := range unknown {
		p.ledger.memos.offers.put(offerKey{s.document, p.rules}, s.offer)
	}
}

func (l *ledger) newOffer(path string, document *services.Document, isExport bool, r *rules) *offer {
	o := &offer{definitions: make([]*definition, 0, len(document.Services)), warnings: slices.Clip(document.Warnings)}
	// Conflicts within an export are settled like those between files, so that
	// the definition in force wins. In TOML they make the file invalid.
	var own services.Claims
	for i, base := range document.Services {
		d, problems, warnings := l.define(base, path, r)
		if d.base != base {
			document.Services[i] = d.base // one copy is enough
		}
		if len(problems) > 0 && isExport {
			if rest, skipped := r.trim(base); rest != base {
				d, problems, warnings = l.define(rest, path, r)
				warnings = append(warnings, skipped...)
			}
		}
		if len(problems) == 0 && !isExport {
			if holder, problem := own.Add(d.service); holder != nil {
				problems = append(problems, problem)
			}
		}
		o.warnings = append(o.warnings, warnings...)
		if len(problems) == 0 {
			o.definitions = append(o.definitions, d)
			o.endpoints += len(d.service.Endpoints)
			continue
		}
		o.invalid = append(o.invalid, base.Name)
		if isExport && !faultOfOverride(d, r) {
			o.warnings = append(o.warnings, problems...)
		} else {
			o.problems = append(o.problems, problems...)
		}
	}
	if isExport {
		o.invalid = append(o.invalid, droppedWithWarning(document)...)
		o.problems = append(o.problems, r.misfit(path, document)...)
	}
	return o
}

// misfit blames the range when most of an export lies outside it. A warning for
// each service would let a mistyped service_cidr pass every check.
func (r *rules) misfit(path string, document *services.Document) []services.Problem {
	proxied, outside := 0, 0
	for _, s := range document.Services {
		if len(s.ClusterIPs) > 0 {
			proxied++
		}
		if problems, _ := s.ValidateIn(r.ranges, nil); len(problems) > 0 {
			outside++
		}
	}
	if outside < 2 || 2*outside <= proxied {
		return nil
	}
	return []services.Problem{{File: path, Message: fmt.Sprintf(
		"%d of its %d services lie outside the service range %v: correct service_cidr, or check that this is the right cluster's export", outside, proxied, r.ranges)}}
}

// define returns the definition in force if it is the same, so that later
// stages, which cache by pointer, see no change.
func (l *ledger) define(base *services.Service, path string, r *rules) (d *definition, problems, warnings []services.Problem) {
	old := l.inForce[base.Name]
	same := old != nil && old.file == path && reflect.DeepEqual(old.base, base)
	if same {
		base = old.base
	}
	service, problems, warnings := r.apply(base)
	if same && reflect.DeepEqual(old.service, service) {
		return old, problems, warnings
	}
	return &definition{base, service, path}, problems, warnings
}

func faultOfOverride(d *definition, r *rules) bool {
	if d.service == d.base {
		return false
	}
	problems, _ := d.base.ValidateIn(r.ranges, r.protected)
	return len(problems) == 0
}

// droppedWithWarning returns the services that an export has, but that were
// found invalid when they were joined with their endpoints.
func droppedWithWarning(document *services.Document) []services.Name {
	named := map[services.Name]bool{}
	for _, w := range document.Warnings {
		if name, err := services.ParseName(w.Service); err == nil {
			named[name] = true
		}
	}
	if len(named) == 0 {
		return nil
	}
	for _, s := range document.Services {
		delete(named, s.Name)
	}
	return slices.SortedFunc(maps.Keys(named), services.Name.Compare)
}
