package doctor

import (
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

func checkDaemon(e *exam) {
	warnings := e.Sources.Warnings
	switch {
	case e.Daemon != nil:
		warnings = e.Daemon.Warnings
		if e.Daemon.State == control.Starting {
			e.note("the daemon is starting, and has not written its rules yet")
		}
	case e.Unanswered != nil:
		e.found(byHand(`do what that says, or else run "systemctl restart stillproxy"`), "%v", e.Unanswered)
	case len(e.Settings.DNS.Addresses) > 0:
		e.note("the daemon is not running: changes to the files are not followed, and built-in DNS does not answer")
	default:
		e.note("the daemon is not running: changes to the files are not followed, and no health check is made")
	}
	if len(e.served) == 0 {
		e.note("there is nothing to serve: no service has a cluster IP, and no service range is set")
	}
	for _, warning := range warnings {
		e.note("%v", warning)
	}
}

// problems returns those of the daemon, and those of files that no daemon follows.
func (e *exam) problems() []conditions.Condition {
	switch {
	case e.Daemon == nil:
		return e.Sources.Problems
	case e.Settings.Watch:
		return e.Daemon.Problems
	}
	known := map[string]bool{}
	for _, p := range e.Daemon.Problems {
		known[p.File] = true
	}
	return slices.Concat(e.Daemon.Problems, slices.DeleteFunc(slices.Clone(e.Sources.Problems), func(p conditions.Condition) bool { return known[p.File] }))
}

func checkProblems(e *exam) {
	ofHost := e.host.Conditions(e.Input)
	for _, p := range e.problems() {
		switch {
		case p.Kind == conditions.StaleExport, slices.ContainsFunc(ofHost, func(c conditions.Condition) bool { return c.Message == p.Message }):
			// These have checks of their own.
		case p.Kind == conditions.HeldChange:
			e.found(run("%s", e.self("reload", "--force")).and("That lets the removal through. If it is a mistake, put the files back instead."), "%v", p)
		case p.File == "":
			e.found(byHand("remove that cause; the daemon tries again by itself"), "%v", p)
		default:
			e.found(byHand(`do what that says, and run "%s"`, e.sync()), "%v", p)
		}
	}
}

func checkStaleExports(e *exam) {
	// Last night's snapshot is a fair source, so without a limit age is only a note.
	const old = 48 * time.Hour
	limit, now := e.Settings.StaleAfter, time.Now()
	for _, s := range e.Sources.Sources {
		if !s.IsExport() || s.Modified.IsZero() {
			continue
		}
		switch age := now.Sub(s.Modified); {
		case limit > 0 && age > limit:
			e.found(run("systemctl start stillproxy-export.service").
				and("If it fails, \"journalctl -u stillproxy-export\" says why; stillproxy-export.timer repeats it. If another job writes the file, fix that one."),
				"%s was written %s, and stale_after is %s: endpoints that have come or gone since are not known here", s.Path, screen.Ago(s.Modified), limit)
		case limit == 0 && age > old:
			e.note("%s was written %s; set stale_after to make its age a problem", s.Path, screen.Ago(s.Modified))
		}
	}
}

func checkEndpoints(e *exam) {
	var unserved []services.Name
	for _, s := range e.Catalog.Services() {
		if s.Proxied() && !slices.ContainsFunc(s.Endpoints, func(endpoint services.Endpoint) bool { return endpoint.State != services.Down }) {
			unserved = append(unserved, s.Name)
		}
	}
	if len(unserved) > 0 {
		e.note("connections are refused to %s with no usable endpoint: %s", screen.Count(len(unserved), "service"), screen.Some(unserved, 3))
	}
}
