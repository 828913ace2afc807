package doctor

import (
	"errors"
	"os/exec"
	"slices"
	"strings"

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
	if unreadable || len(e.overlaps) > 0 || !e.Known || e.Unanswered != nil {
		e.drifted = true
		if len(e.report.Findings) == 0 && e.Sources.Nothing {
			e.note("the rules and routes are not compared, as there is no settings file and no source")
		} else {
			e.note("the rules and routes are not compared with the files until the findings above are fixed")
		}
		return
	}
	difference, err := diff.Compare(e.Kernel.Look, e.Input, e.host.Host, e.Served)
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
		advice += " If the rules came from a daemon, or from other sources, start or apply that again instead."
	}
	e.found(run("%s", e.sync()).and("%s", advice), "the kernel's rules differ from the files%s: %s", which, difference.Summary())
}
