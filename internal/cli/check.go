package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
)

// checkReport is what check --json prints. No list is null.
type checkReport struct {
	Revision      string                 `json:"revision"`
	ServiceCount  int                    `json:"service_count"`
	EndpointCount int                    `json:"endpoint_count"`
	ServiceCIDRs  []netip.Prefix         `json:"service_cidr"`
	Problems      []conditions.Condition `json:"problems"`
	Warnings      []conditions.Condition `json:"warnings"`
	Sources       []control.Source       `json:"sources"`
	Skipped       []string               `json:"skipped"`
}

func checkCommand(a *app) *cobra.Command {
	var (
		asJSON bool
		dest   string
	)
	cmd := &cobra.Command{
		Use:   "check [SOURCE...]",
		Short: "Validate the settings and sources, and count what they hold",
		Long: `Read the settings and every source, and report all that is wrong with them.
It changes nothing and needs no root. SOURCE replaces the configured sources.

With --as DEST, the one argument is a file of any name, and the whole configuration
is checked as if that file stood at DEST: the settings file, a source, or a new file
in a source directory. This suits Ansible's "validate:".`,
		Example: `  stillproxy check
  stillproxy check snapshot.db
  stillproxy check --as /etc/stillproxy/services.d/web.toml /tmp/web.new`,
		Args: sourceArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			options := a.options(args)
			if err := readAs(cmd, &options, dest, args); err != nil {
				return err
			}
			// Without --as, the files may be meant for another host.
			lenient := options
			if options.AsDest == "" {
				lenient.Gateways = nil
			}
			report := newCheckReport(a.load(cmd.Context(), lenient))
			if why := options.CutsOff(report.ServiceCIDRs, nil); why != "" {
				report.Warnings = append(report.Warnings, conditions.Condition{Message: "the service range " + why + ": correct service_cidr, unless the files are for another host"})
			}
			if !asJSON {
				a.saySources(report)
				err := a.report(report.Problems, report.Warnings)
				a.say("%s", report.summary())
				return err
			}
			if err := a.printJSON(report); err != nil || len(report.Problems) == 0 {
				return err
			}
			return errReported
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cmd.Flags().StringVar(&dest, "as", "", "check the configuration as if the file stood at `DEST`")
	return cmd
}

// readAs turns the one argument into the file at dest, if --as is given.
func readAs(cmd *cobra.Command, options *source.Options, dest string, args []string) error {
	if !cmd.Flags().Changed("as") {
		return nil
	}
	if dest == "" || len(args) != 1 {
		return usageError("--as takes a destination and one file: %s --as DEST FILE", cmd.CommandPath())
	}
	options.Sources, options.AsDest, options.AsFile = nil, dest, args[0]
	return nil
}

func newCheckReport(r *source.Result) checkReport {
	report := checkReport{
		Revision: r.Catalog.Revision(), ServiceCount: len(r.Catalog.Services()),
		ServiceCIDRs: append([]netip.Prefix{}, r.ServiceCIDRs...),
		Problems:     append([]conditions.Condition{}, r.Problems...), Warnings: append([]conditions.Condition{}, r.Warnings...),
		Sources: append([]control.Source{}, r.Sources...), Skipped: append([]string{}, r.Skipped...),
	}
	for _, s := range r.Catalog.Services() {
		report.EndpointCount += len(s.Endpoints)
	}
	return report
}

func (a *app) saySources(r checkReport) {
	const shown = 20
	table := tabwriter.NewWriter(a.stdout, 0, 0, 2, ' ', 0)
	row := func(cells ...string) { _, _ = fmt.Fprintln(table, strings.Join(cells, "\t")) }
	for _, s := range r.Sources[:min(len(r.Sources), shown)] {
		switch {
		case s.Rejected:
			row("rejected", screen.Clean(s.Path))
		case s.Services == 0:
			row("read", screen.Clean(s.Path)+" ("+s.Format+")")
		default:
			row("read", screen.Clean(s.Path)+" ("+s.Format+", "+screen.Count(s.Services, "service")+")")
		}
	}
	if more := len(r.Sources) - shown; more > 0 {
		row("read", fmt.Sprintf("%d more; --json lists them all", more))
	}
	for _, path := range r.Skipped[:min(len(r.Skipped), shown)] {
		row("skipped", screen.Clean(path))
	}
	if more := len(r.Skipped) - shown; more > 0 {
		row("skipped", fmt.Sprintf("%d more; --json lists them all", more))
	}
	_ = table.Flush()
}

func (r checkReport) summary() string {
	read := fmt.Sprintf("%s with %s in %s", screen.Count(r.ServiceCount, "service"), screen.Count(r.EndpointCount, "endpoint"), screen.Count(len(r.Sources), "file"))
	if len(r.Problems) > 0 {
		var files []string
		for _, p := range r.Problems {
			files = append(files, screen.Clean(filepath.Base(cmp.Or(p.File, "the settings"))))
		}
		slices.Sort(files)
		return screen.Count(len(r.Problems), "error") + " in " + screen.Some(slices.Compact(files), 3)
	}
	return "ok: " + read + ", revision " + r.Revision
}
