package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"stillproxy/internal/control"
	"stillproxy/internal/status"
	"stillproxy/services"
)

func statusCommand(a *app) *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status [SERVICE]",
		Short: "Show the daemon's state, or one service",
		Example: `  stillproxy status
  stillproxy status shop/web`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeServices,
		RunE: func(cmd *cobra.Command, args []string) error {
			request := control.Request{Verb: control.Status}
			if len(args) == 1 {
				name, err := services.ParseName(args[0])
				if err != nil {
					return usageError("%w", err)
				}
				request.Service = &name
			}
			answer, err := a.ask(cmd.Context(), request)
			if err != nil {
				return err
			}
			report := answer.Report
			if request.Service != nil && len(report.Services) == 0 {
				return fmt.Errorf("no service %s is in force", request.Service)
			}
			if asJSON {
				err = a.printJSON(report)
			} else {
				a.say("%s: %s, %s, revision %s", report.Node.Node, report.State, count(report.ServiceCount, "service"), report.Revision)
				for _, p := range report.Problems {
					a.say("problem: %v", p)
				}
				for _, p := range report.Warnings {
					a.say("warning: %v", p)
				}
			}
			if err == nil && report.State != status.OK {
				return errReported
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
