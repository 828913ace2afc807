package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
)

var foreignRange = conditions.Define("range-not-for-this-host", conditions.Note)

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
	var dest string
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
				report.Warnings = append(report.Warnings, foreignRange.New("the service range %s: correct service_cidr, unless the files are for another host", why))
			}
			return a.show(report, len(report.Problems) == 0, func(out *screen.Screen) {
				report.printSources(out)
				_ = out.Flush() // show returns the error
				_ = a.report(report.Problems, report.Warnings)
				out.Line("%s", report.summary())
			})
		},
	}
	a.offerJSON(cmd)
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
	size := r.Catalog.Size()
	problems, warnings := conditions.Split(r.Conditions)
	return checkReport{
		Revision: r.Catalog.Revision(), ServiceCount: size.Services, EndpointCount: size.Endpoints,
		ServiceCIDRs: orEmpty(r.ServiceCIDRs), Problems: problems, Warnings: warnings,
		Sources: orEmpty(r.Sources), Skipped: orEmpty(r.Skipped),
	}
}

func (r checkReport) printSources(out *screen.Screen) {
	const shown = 20
	table := out.Table()
	rest := func(label string, total int) {
		if total > shown {
			table.Row(label, fmt.Sprintf("%d more; --json lists them all", total-shown))
		}
	}
	for _, s := range r.Sources[:min(len(r.Sources), shown)] {
		switch {
		case s.Rejected:
			table.Row("rejected", s.Path)
		case s.Services == 0:
			table.Row("read", fmt.Sprintf("%s (%s)", s.Path, s.Format))
		default:
			table.Row("read", fmt.Sprintf("%s (%s, %s)", s.Path, s.Format, screen.Count(s.Services, "service")))
		}
	}
	rest("read", len(r.Sources))
	for _, path := range r.Skipped[:min(len(r.Skipped), shown)] {
		table.Row("skipped", path)
	}
	rest("skipped", len(r.Skipped))
	table.Print()
}

func (r checkReport) summary() string {
	if len(r.Problems) == 0 {
		return fmt.Sprintf("ok: %s with %s in %s, revision %s", screen.Count(r.ServiceCount, "service"),
			screen.Count(r.EndpointCount, "endpoint"), screen.Count(len(r.Sources), "file"), r.Revision)
	}
	var files []string
	for _, p := range r.Problems {
		files = append(files, filepath.Base(cmp.Or(p.File, "the settings")))
	}
	slices.Sort(files)
	return screen.Count(len(r.Problems), "error") + " in " + screen.Some(slices.Compact(files), 3)
}
