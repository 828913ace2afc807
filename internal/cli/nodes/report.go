package nodes

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
)

// Report is the outcome of a survey. Its JSON is a promise to scripts.
type Report struct {
	OK bool `json:"ok"`
	// Revision is the expected one, or else the one that most nodes have. It
	// is empty where none leads.
	Revision string `json:"revision"`
	Nodes    []Row  `json:"nodes"`
	// Differences gives the nodes that have each value of each setting on which
	// they disagree. That may be meant, so it does not count against OK.
	Differences map[string]map[string][]string `json:"differences,omitempty"`

	options Options
}

func compare(rows []Row, o Options) *Report {
	report := &Report{OK: true, Revision: cmp.Or(o.Expect, commonest(rows)), Nodes: rows, Differences: differences(rows), options: o}
	for i := range rows {
		row := &rows[i]
		if row.Problem == "" {
			row.findProblems(report.Revision, o)
		}
		report.OK = report.OK && row.Problem == ""
	}
	return report
}

func differences(rows []Row) map[string]map[string][]string {
	settings := map[string]map[string][]string{}
	for _, row := range rows {
		for key, value := range row.Settings {
			if settings[key] == nil {
				settings[key] = map[string][]string{}
			}
			settings[key][value] = append(settings[key][value], row.name())
		}
	}
	maps.DeleteFunc(settings, func(_ string, values map[string][]string) bool { return len(values) < 2 })
	return settings
}

func commonest(rows []Row) (revision string) {
	counts, most := map[string]int{}, 0
	for _, row := range rows {
		if row.Revision == "" {
			continue
		}
		counts[row.Revision]++
		switch count := counts[row.Revision]; {
		case count > most:
			revision, most = row.Revision, count
		case count == most:
			revision = ""
		}
	}
	return revision
}

// findProblems notes what is wrong with a node that answered.
func (r *Row) findProblems(revision string, o Options) {
	var problems []string
	add := func(code conditions.Code, format string, args ...any) {
		problems, r.Codes = append(problems, fmt.Sprintf(format, args...)), append(r.Codes, code)
	}
	switch {
	case r.Revision == revision || r.Revision == "":
	case o.Expect != "":
		add("revision-differs", "revision %s differs from the expected %s", r.Revision, plain(revision))
	case o.AtLeast > 0:
	case revision == "":
		add("revision-differs", "revision %s differs from that of other nodes", r.Revision)
	default:
		add("revision-differs", "revision %s differs from %s, which most nodes have", r.Revision, revision)
	}
	switch {
	case o.AtLeast == 0 || r.SourceRevision >= o.AtLeast:
	case r.SourceRevision == 0:
		add("no-source-revision",
			"it has no source revision; add the pulled file to its sources, and upgrade it if it has no pull command")
	default:
		add("behind", "source revision %d is below %d; on the node, run: journalctl -u stillproxy-pull",
			r.SourceRevision, o.AtLeast)
	}
	if r.State != control.OK {
		add("not-ok", "its state is %s; on the node, run: stillproxy status", r.State)
	}
	r.Problem = strings.Join(problems, "; ")
}

// Print writes the table, then each problem once with the nodes that have it.
func (r *Report) Print(out *screen.Screen, style func(control.State) screen.Style) {
	table := out.Table("NODE", "ADDRESS", "STATE", "REVISION", "VERSION", "LAST SYNC", "SOURCE REVISION")
	var problems []string
	affected := map[string][]string{}
	for _, row := range r.Nodes {
		source := screen.Optional("-", false)
		if row.SourceRevision > 0 {
			source = screen.Plain.Of(row.SourceRevision)
		}
		table.Row(cmp.Or(row.Node.Node, "-"), row.Address, style(row.State).Of(row.State),
			cmp.Or(row.Revision, "-"), cmp.Or(row.Version, "-"), cmp.Or(row.age, "-"), source)
		if row.Problem == "" {
			continue
		}
		if affected[row.Problem] == nil {
			problems = append(problems, row.Problem)
		}
		affected[row.Problem] = append(affected[row.Problem], row.name())
	}
	table.Print()
	out.Line("")
	for _, row := range r.Nodes {
		if len(row.Announced) > 0 {
			out.Line("%s announces %s", row.name(), screen.Some(row.Announced, 10))
		}
	}
	for _, key := range slices.Sorted(maps.Keys(r.Differences)) {
		var values []string
		for _, value := range slices.Sorted(maps.Keys(r.Differences[key])) {
			values = append(values, value+" on "+screen.Some(r.Differences[key][value], 5))
		}
		out.Line("warning: %s differs: %s", key, strings.Join(values, "; "))
	}
	for _, problem := range problems {
		out.Line("%s: %s", screen.Some(affected[problem], 10), problem)
	}
	out.Line("%s", r.summary())
}

// summary gives a line such as "4 nodes, 1 down, 2 different revisions".
func (r *Report) summary() string {
	o := r.options
	switch {
	case r.OK && o.AtLeast > 0:
		return fmt.Sprintf("%d of %[1]d ok, at source revision %d or later", len(r.Nodes), o.AtLeast)
	case r.OK:
		return fmt.Sprintf("%d of %[1]d ok, at revision %s", len(r.Nodes), r.Revision)
	}
	counts, revisions := map[string]int{}, map[string]bool{}
	for _, row := range r.Nodes {
		if row.Revision != "" {
			revisions[row.Revision] = true
		}
		switch {
		case row.State != control.OK:
			counts[string(row.State)]++
		case row.SourceRevision < o.AtLeast:
			counts["behind"]++
		case o.Expect != "" && row.Revision != o.Expect:
			counts["without the expected revision"]++
		}
	}
	line := screen.Count(len(r.Nodes), "node")
	for _, what := range slices.Sorted(maps.Keys(counts)) {
		line += fmt.Sprintf(", %d %s", counts[what], what)
	}
	if len(revisions) > 1 && o.AtLeast == 0 && o.Expect == "" {
		line += fmt.Sprintf(", %d different revisions", len(revisions))
	}
	return line
}

func (r *Row) name() string { return cmp.Or(r.Node.Node, r.Address) }
