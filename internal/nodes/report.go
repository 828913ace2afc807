package nodes

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"stillproxy/internal/status"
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
	if r.State != status.OK {
		faults = append(faults, fmt.Sprintf("its state is %s; on the node, run: stillproxy status", r.State))
	}
	return strings.Join(faults, "; ")
}

// Print writes the table, then each problem once with the nodes that have it.
func (r *Report) Print(w io.Writer) error {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NODE\tADDRESS\tSTATE\tREVISION\tVERSION\tLAST SYNC")
	var problems []string
	affected, count := map[string][]string{}, 0
	for _, row := range r.Nodes {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n",
			cmp.Or(row.Node.Node, "-"), row.Address, row.State, cmp.Or(row.Revision, "-"), cmp.Or(row.Version, "-"), row.lastSync())
		if row.Problem == "" {
			continue
		}
		if count++; affected[row.Problem] == nil {
			problems = append(problems, row.Problem)
		}
		affected[row.Problem] = append(affected[row.Problem], cmp.Or(row.Node.Node, row.Address))
	}
	table.Flush()
	text.WriteString("\n")
	for _, problem := range problems {
		fmt.Fprintf(&text, "%s: %s\n", someOf(affected[problem]), problem)
	}
	if r.OK {
		fmt.Fprintf(&text, "%d of %[1]d ok, at revision %s\n", len(r.Nodes), r.Revision)
	} else {
		fmt.Fprintf(&text, "%d of %d not in order\n", count, len(r.Nodes))
	}
	_, err := io.WriteString(w, text.String())
	return err
}

func (r *Row) lastSync() string {
	if r.LastSync.IsZero() {
		return "-"
	}
	return r.age.Round(time.Second).String() + " ago"
}

func someOf(names []string) string {
	const shown = 10
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
