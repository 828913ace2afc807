package cli

import (
	"math"

	"github.com/spf13/cobra"

	"stillproxy/internal/control"
	"stillproxy/internal/screen"
)

func statusCommand(a *app) *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use:   "status [SERVICE]",
		Short: "Show the daemon's state, or one service and its connections",
		Long: `Show the services that cannot answer, then the daemon's state, problems, sources
and services. Long lists are cut short, with whatever is in trouble first. It
exits 1 unless the state is ok.

For one service, show each endpoint with its health and its connections through
this node: the total, and those that are open. An endpoint that is draining or
has been removed is listed for as long as it has any.`,
		Example: `  stillproxy status
  stillproxy status shop/web
  stillproxy status shop/web --json | jq '.services[0].endpoints'`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeServices,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 {
				return a.serviceStatus(cmd.Context(), args[0])
			}
			answer, err := a.ask(cmd.Context(), control.Request{Verb: control.Status})
			if err != nil {
				return err
			}
			report, limit := answer.Report, shortList
			if all {
				limit = math.MaxInt / 2
			}
			report.Services = orEmpty(report.Services)
			return a.show(report, report.State == control.OK, func(out *screen.Screen) { printReport(out, report, limit) })
		},
	}
	a.offerJSON(cmd)
	cmd.Flags().BoolVar(&all, "all", false, "list every problem, source and service")
	return cmd
}
