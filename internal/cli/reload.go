package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"stillproxy/internal/control"
	"stillproxy/internal/screen"
)

func reloadCommand(a *app) *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "reload",
		Short: "Make the daemon read its files now, and wait for the result",
		Long: `Make the daemon read its files now, and wait until the kernel has followed.
It looks host names up again, and waits for the result of each new one.

It fails, with the errors, if a file was rejected or a change is blocked. The
file's last good content then stays active. It warns of each service that has
lost its last usable endpoint since the reload before. An outage is only a
warning, so that its fix can be deployed.`,
		Example: `  stillproxy reload
  stillproxy reload --force`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			answer, err := a.ask(cmd.Context(), control.Request{Verb: control.Reload, Force: force})
			if err != nil {
				return err
			}
			report := answer.Report
			active := fmt.Sprintf("%s, revision %s", screen.Count(report.ServiceCount, "service"), report.Revision)
			switch failed := a.report(report.Problems, report.Warnings); {
			case report.State == control.Failing:
				return fmt.Errorf("the kernel's rules do not match the active configuration (%s)", active)
			case failed != nil:
				return fmt.Errorf("reloaded with %s; still serving %s", screen.Count(len(report.Problems), "problem"), active)
			}
			a.say("reloaded: %s", active)
			return nil
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "let through a change that the mass-removal guard blocks")
	return cmd
}
