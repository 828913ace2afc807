// Package doctor looks for what keeps services from working on this host, and
// says how to fix each thing. It changes nothing.
//
// A check is a name and a function in the list below. It reads an exam, which
// holds what was gathered once for all checks, and calls found or note.
package doctor

import (
	"cmp"
	"context"
	"fmt"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// Causes come before what follows from them, so the fixes are run in order.
// The names are a promise to scripts.
var checks = []struct {
	name string
	run  func(*exam)
}{
	{"daemon", checkDaemon},
	{"problem", checkProblems},
	{"stale-export", checkStaleExports},
	{"iptables", checkPrograms},
	{"modules", checkModules},
	{"range-overlap", checkRangeOverlap},
	{"rules", checkRules},
	{"service-route", checkServiceRoutes},
	{"forwarding", checkForwarding},
	{"bridge-netfilter", checkBridgeNetfilter},
	{"hairpin", checkHairpin},
	{"mtu", checkMTU},
	{"pod-range", checkPodRange},
	{"node-name", checkNodeName},
	{"endpoints", checkEndpoints},
	{"endpoint-route", checkEndpointRoutes},
	{"next-hop", checkNextHops},
	{"neighbour", checkNeighbours},
	{"external-ip", checkExternalIPs},
	{"way-back", checkWayBack},
	{"path", checkPaths},
	{"replies", checkReplies},
	{"kube-proxy", checkKubeProxy},
	{"firewall", checkFirewall},
	{"other-backend", checkOtherVariant},
	{"nftables", checkNFTables},
	{"conntrack", checkConntrack},
	{"affinity", checkAffinity},
	{"shadowed-port", checkShadowedPorts},
	{"resolv-conf", checkResolvConf},
}

// Subject is what the host should be doing.
type Subject struct {
	dataplane.Input
	// Known is false if neither the files nor the receipt tell what should be served.
	Known bool
	// Served returns the receipt's catalog, or nil.
	Served  func() *services.Catalog
	Kernel  tracer.Kernel
	Sources *source.Result
	Daemon  *control.Report // nil when none answers
	// Unanswered is why a daemon that is there could not be asked.
	Unanswered error
	// Options says how the sources were read: the settings file and the daemon's flags.
	Options source.Options
	// ResolvConf names a container's resolv.conf to try, if any.
	ResolvConf string
}

// Examine runs every check against one reading of the host, and the plans that
// follow from it. It changes nothing in that reading, so a daemon may share its own.
func Examine(ctx context.Context, host *dataplane.Host, subject Subject) *Report {
	e := gather(ctx, host, subject)
	for _, check := range checks {
		e.check = check.name
		check.run(e)
	}
	e.noteUnconfirmed()
	e.report.OK = len(e.report.Findings) == 0
	return &e.report
}

// A fix is a command, or words where only a person can decide.
type fix struct {
	text     string
	runnable bool
	advice   string
	code     conditions.Code // of the daemon's condition that it is for, if any
}

func run(format string, args ...any) fix {
	return fix{text: fmt.Sprintf(format, args...), runnable: true}
}

func byHand(format string, args ...any) fix { return fix{text: fmt.Sprintf(format, args...)} }

func (c fix) and(format string, args ...any) fix {
	c.advice = fmt.Sprintf(format, args...)
	return c
}

func (e *exam) finding(f fix, text string) Finding {
	return Finding{e.check, cmp.Or(string(f.code), e.check), text, f.text, f.runnable, f.advice}
}

func (e *exam) found(f fix, format string, args ...any) {
	e.report.Findings = append(e.report.Findings, e.finding(f, fmt.Sprintf(format, args...)))
}

func (e *exam) note(format string, args ...any) { e.suggest(fix{}, format, args...) }

// suggest is a note with a fix, for whoever finds that it matters.
func (e *exam) suggest(f fix, format string, args ...any) {
	e.report.Notes = append(e.report.Notes, Note(e.finding(f, fmt.Sprintf(format, args...))))
}

// blind is a finding too: silence would say that all is well.
func (e *exam) blind(err error) {
	e.found(byHand("fix that, and run doctor again"), "this could not be checked: %v", err)
}
