package nodes

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"time"

	"stillproxy/internal/cli/screen"
	"stillproxy/internal/daemon/api"
)

// Report is the outcome of a survey. Its JSON is a promise to scripts.
type Report struct {
	OK bool `json:"ok"`
	// Revision is the expected one, or else the one that most nodes have. It
	// is empty where none leads.
	Revision string `json:"revision"`
	Nodes    []Row  `json:"nodes"`
}

func compare(rows []Row, expect string) *Report {
	report := &Report{OK: true, Revision: cmp.Or(expect, commonest(rows)), Nodes: rows}
	for i := range rows {
		row := &rows[i]
		if row.Problem == "" {
			row.Problem = row.faults(report.Revision, expect != "")
		}
		report.OK = report.OK && row.Problem == ""
	}
	return report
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

// faults lists what is wrong with a node that answered.
func (r *Row) faults(revision string, expected bool) string {
	var faults []string
	switch {
	case r.Revision == revision || r.Revision == "":
	case expected:
		faults = append(faults, fmt.Sprintf("revision %s differs from the expected %s", r.Revision, plain(revision)))
	case revision == "":
		faults = append(faults, fmt.Sprintf("revision %s differs from that of other nodes", r.Revision))
	default:
		faults = append(faults, fmt.Sprintf("revision %s differs from %s, which most nodes have", r.Revision, revision))
	}
	if r.State != api.OK {
		faults = append(faults, fmt.Sprintf("its state is %s; on the node, run: stillproxy status", r.State))
	}
	return strings.Join(faults, "; ")
}

// Print writes the table, then each problem once with the nodes that have it.
func (r *Report) Print(w io.Writer) error {
	out := screen.New(w)
	table := out.Table("NODE", "ADDRESS", "STATE", "REVISION", "VERSION", "LAST SYNC")
	var problems []string
	affected, count := map[string][]string{}, 0
	for _, row := range r.Nodes {
		table.Row(cmp.Or(row.Node.Node, "-"), row.Address, row.State.Style().Of(row.State), cmp.Or(row.Revision, "-"), cmp.Or(row.Version, "-"), row.lastSync())
		if row.Problem == "" {
			continue
		}
		if count++; affected[row.Problem] == nil {
			problems = append(problems, row.Problem)
		}
		affected[row.Problem] = append(affected[row.Problem], cmp.Or(row.Node.Node, row.Address))
	}
	table.Print()
	out.Line("")
	for _, problem := range problems {
		out.Line("%s: %s", screen.Some(affected[problem], 10), problem)
	}
	if r.OK {
		out.Line("%d of %[1]d ok, at revision %s", len(r.Nodes), r.Revision)
	} else {
		out.Line("%d of %d not in order", count, len(r.Nodes))
	}
	return out.Flush()
}

func (r *Row) lastSync() string {
	if r.LastSync.IsZero() {
		return "-"
	}
	return r.age.Round(time.Second).String() + " ago"
}
