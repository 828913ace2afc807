package doctor

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"net/netip"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/route"
	"stillproxy/services"
)

// exam is one run of the checks, and the facts that several of them need.
type exam struct {
	Subject
	ctx context.Context
	// machine is the root directory, for what belongs to the whole machine.
	machine fs.FS

	site   *dataplane.Site
	served []services.Family // those with something to serve
	tables [2]familyRules
	hops   map[netip.Addr]route.Hop // to every service address and endpoint
	// overlap is why a sync would be refused, if it would.
	overlap error
	// drifted means that the rules check has asked for a sync.
	drifted bool
	samples [2][]packet // made when first needed
	// untracked holds what hostAnswers needs, read when first needed.
	untracked *untracked

	check  string
	report Report
}

// familyRules is what iptables holds in one family.
type familyRules struct {
	tools *iptables.Tools
	dump  iptables.Dump
	err   error
}

func gather(ctx context.Context, subject Subject, machine fs.FS) (e *exam, err error) {
	e = &exam{Subject: subject, ctx: ctx, machine: machine, report: Report{Findings: []Finding{}, Notes: []Note{}}}
	if e.site, err = dataplane.Survey(e.Input); err != nil {
		return nil, err
	}
	e.overlap = e.site.Net.CheckRanges()
	for _, family := range services.Families() {
		if e.Needs(family) {
			e.served = append(e.served, family)
		}
		t := &e.tables[family]
		// The kernel may hold a large rule set however small the catalog is.
		if t.tools, t.err = (&iptables.Runner{Rules: 100_000}).Open(ctx, family); t.err == nil {
			t.dump, t.err = t.tools.Save(ctx)
		}
	}
	var addresses []netip.Addr
	for _, r := range e.ServiceRanges {
		addresses = append(addresses, firstIn(r))
	}
	for _, s := range e.Catalog.Services() {
		addresses = append(addresses, s.ClusterIPs...)
	}
	e.eachEndpoint(func(_ *services.Service, endpoint *services.Endpoint) {
		addresses = append(addresses, endpoint.Address)
	})
	for _, family := range e.served {
		addresses = append(addresses, farAway[family])
	}
	e.hops, err = e.site.Net.Hops(addresses)
	return e, err
}

// farAway is looked up, never sent to, to learn the way out of the host.
var farAway = [2]netip.Addr{netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("2001:db8::1")}

func firstIn(r netip.Prefix) netip.Addr {
	if r.IsSingleIP() {
		return r.Addr()
	}
	return r.Masked().Addr().Next()
}

// eachEndpoint visits the endpoints to which the rules may send a flow.
func (e *exam) eachEndpoint(visit func(*services.Service, *services.Endpoint)) {
	for _, s := range e.Catalog.Services() {
		for i := range s.Endpoints {
			endpoint := &s.Endpoints[i]
			if _, served := s.ClusterIP(services.FamilyOf(endpoint.Address)); served && endpoint.State != services.Down {
				visit(s, endpoint)
			}
		}
	}
}

// speaks reports whether the host has an address in the family. One that has
// none may still be handed a dual-stack cluster's services.
func (e *exam) speaks(family services.Family) bool {
	return slices.ContainsFunc(e.site.Locality.Addresses, family.Has)
}

func (e *exam) owns(addr netip.Addr) bool { return slices.Contains(e.site.Locality.Addresses, addr) }

func (e *exam) machineText(path string) (string, bool) {
	text, err := fs.ReadFile(e.machine, path)
	return strings.TrimSpace(string(text)), err == nil
}

func (e *exam) machineNumber(path string) (int, bool) {
	text, _ := e.machineText(path)
	n, err := strconv.Atoi(text)
	return n, err == nil
}

// output runs a program that only reads.
func (e *exam) output(program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(e.ctx, time.Minute)
	defer cancel()
	var complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stderr, cmd.WaitDelay = &complaint, time.Second
	text, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s failed: %w: %.300s", program, err, strings.Join(strings.Fields(complaint.String()), " "))
	}
	return text, nil
}

func installed(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}
