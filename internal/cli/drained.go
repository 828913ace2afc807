package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"stillproxy/internal/config"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
)

func drainedCommand(a *app) *cobra.Command {
	var wait time.Duration
	cmd := &cobra.Command{
		Use:   "drained ADDRESS|NODE",
		Short: "Tell whether a machine in maintenance is out of use on this node",
		Long: `Exit 0 only when the address, range or node is in the setting "maintenance", no
service sends it new connections, and this node has no open connection to it
through a service. For this node itself, other machines' connections through it
count too. Otherwise say what is in the way, and exit 1. It also exits 1 where it
cannot tell: for a name that it does not know, or while endpoints in use may be
on that node and do not name theirs.

It knows only this node: ask every node before you turn the machine off.`,
		Example: `  stillproxy drained 172.20.10.130
  stillproxy drained node-b --wait 5m`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			machine, err := config.ParseMachine(args[0])
			if err != nil {
				return usageError("%w", err)
			} else if wait < 0 {
				return usageError("--wait is negative: give a time such as 5m")
			}
			end, told := time.Now().Add(wait), ""
			for {
				began := time.Now()
				answer, err := a.ask(cmd.Context(), control.Request{Verb: control.Drained, Machine: machine})
				if err == nil && len(answer.Obstacles) == 0 {
					for _, w := range answer.Report.Warnings {
						if w.Code == "maintenance" && w.Service == "" {
							a.complain("warning: %v", w)
						}
					}
					a.say("%s is drained on %s", machine, answer.Report.Node.Node)
					return nil
				} else if err == nil {
					err = fmt.Errorf("%s is not drained: %s", machine, screen.Clean(strings.Join(answer.Obstacles, "; ")))
				}
				if time.Now().After(end) {
					return err
				} else if err.Error() != told {
					told = err.Error()
					a.complain("waiting: %s", told)
				}
				// Each question reads the whole conntrack table.
				time.Sleep(min(max(500*time.Millisecond, 10*time.Since(began)), time.Until(end)))
			}
		},
	}
	cmd.Flags().DurationVar(&wait, "wait", 0, "keep asking for up to this `TIME`, such as 5m")
	return cmd
}
