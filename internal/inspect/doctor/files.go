package doctor

import (
	"slices"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/route"
	"stillproxy/services"
)

func checkDaemon(e *exam) {
	switch {
	case e.Daemon != nil:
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
	_, warnings := e.conditions()
	for _, w := range warnings {
		e.suggest(fix{code: w.Code, text: w.Fix, runnable: w.Fix != ""}, "%v", w)
	}
}

// conditions returns those of the daemon, and those of files that no daemon follows.
func (e *exam) conditions() (problems, warnings []conditions.Condition) {
	ofFiles, warnings := conditions.Split(e.Sources.Conditions)
	if e.Daemon == nil {
		return ofFiles, warnings
	}
	known := map[string]bool{}
	for _, p := range e.Daemon.Problems {
		known[p.File] = true
	}
	unread := slices.DeleteFunc(ofFiles, func(p conditions.Condition) bool { return e.Settings.Watch || known[p.File] })
	return slices.Concat(e.Daemon.Problems, unread), e.Daemon.Warnings
}

func checkProblems(e *exam) {
	problems, _ := e.conditions()
	for _, p := range problems {
		f := byHand(`do what that says, and run "%s"`, e.sync())
		switch {
		case p.Kind == conditions.StaleExport, p.Code == route.RangeOverlap, p.Code == RepliesBypass, Watched(p.Code):
			continue // these have checks of their own
		case p.Kind == conditions.HeldChange:
			f = run("%s", e.self("reload", "--force")).
				and("That lets the removal through. If it is a mistake, put the files back instead.")
		case p.File == "":
			f = byHand("remove that cause; the daemon tries again by itself")
		}
		f.code = p.Code
		e.found(f, "%v", p)
	}
}

// noteUnconfirmed keeps a clean report from contradicting status in silence.
func (e *exam) noteUnconfirmed() {
	e.check = "problem"
	problems, _ := e.conditions()
	for _, p := range problems {
		if Watched(p.Code) && len(e.report.Findings) == 0 {
			e.suggest(fix{code: p.Code, text: p.Fix, runnable: p.Fix != ""}, "the daemon found this at its last look, and it was not found now: %v", p)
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
