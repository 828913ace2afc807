package doctor

import (
	"errors"
	"os/exec"
	"slices"
	"strings"

	"stillproxy/internal/control"
	"stillproxy/internal/inspect/diff"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

func checkPrograms(e *exam) {
	for _, family := range e.served {
		r, program := e.rules[family], tracer.Program(family)
		switch err, get := r.err, install("iptables").and("If it is installed, put /usr/sbin on PATH."); {
		case err == nil && r.Unread != nil && len(r.Tables.IPTables()) > 0:
			e.note("the %s tables %s may stop service traffic, and cannot be read, as %[1]s is not on PATH", program, strings.Join(r.Tables.IPTables(), ", "))
		case errors.Is(err, exec.ErrNotFound) && e.native():
			e.found(get, "this host has %s rules, and %[1]s is not on PATH, so service traffic cannot be let past them", program)
			return
		case errors.Is(err, exec.ErrNotFound):
			e.found(get, "%s is not on PATH, so no %s service can be served", program, family)
			return
		case err != nil:
			e.blind(err)
		}
	}
}

func checkRules(e *exam) {
	unreadable := slices.ContainsFunc(e.served, func(f services.Family) bool { return e.rules[f].err != nil })
	if unreadable || len(e.overlaps) > 0 || !e.knowsWhatIsActive() {
		e.drifted = true
		if len(e.report.Findings) == 0 && e.Sources.Nothing {
			e.note("the rules and routes are not compared, as there is no settings file and no source")
		} else {
			e.note("the rules and routes are not compared with the files until the findings above are fixed")
		}
		return
	}
	difference, err := diff.Compare(e.Kernel.Look, e.Input, e.host.Host, func() *services.Catalog { return nil })
	if err != nil {
		e.blind(err)
		return
	}
	if !difference.RulesDiffer() {
		return
	}
	e.drifted = true
	var names []string
	for _, change := range difference.Services {
		names = append(names, change.Subject)
	}
	var which string
	if len(names) > 0 {
		which = " for " + screen.Some(names, 3)
	}
	advice := `"` + e.self("diff") + `" shows what that changes.`
	if e.Daemon == nil {
		advice += " If the rules came from a daemon with flags, or from other sources, start or apply that again instead."
	}
	e.found(run("%s", e.sync()).and("%s", advice), "the kernel's rules differ from the files%s: %s", which, difference.Summary())
}

// knowsWhatIsActive reports whether the sources, as read here, are what a sync would apply.
func (e *exam) knowsWhatIsActive() bool {
	switch {
	case e.Sources.Nothing || e.Unanswered != nil:
		return false
	case e.Daemon == nil:
		// Nothing says what a rejected file last held.
		return !slices.ContainsFunc(e.Sources.Sources, func(s control.Source) bool { return s.Rejected })
	}
	// The daemon may have last good content that it could not save.
	return len(e.Daemon.Problems) == 0 || e.Daemon.Revision == e.Sources.Catalog.Revision()
}
