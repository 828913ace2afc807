package cli

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"stillproxy/internal/cli/nodes"
	"stillproxy/internal/screen"
)

func nodesCommand(a *app) *cobra.Command {
	options := nodes.Options{Timeout: 2 * time.Second}
	cmd := &cobra.Command{
		Use:   "nodes [ADDRESS...]",
		Short: "Ask every node for its state and revision",
		Long: `Ask the daemon of every node for its state and revision, and print one table.

It asks the given addresses ("host" or "host:port"), else those of the nodes
setting, else the nodes that the sources record. It exits 1 when a node is down,
is not ok, or differs in revision. It warns where settings that should agree differ.

With --at-least, nodes that pull a published file may differ in revision, as they do
while a cluster keeps changing, but each must have reached that revision of etcd.`,
		Example: `  stillproxy nodes
  stillproxy nodes node-a node-b 10.62.66.254
  stillproxy nodes --expect 9f2c41d07be35a68 --wait 60s
  stillproxy nodes --at-least 48213 --wait 60s`,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			options.Expect = strings.ToLower(strings.TrimSpace(options.Expect))
			switch {
			case cmd.Flags().Changed("expect") && options.Expect == "":
				// A script whose variable is empty must not pass the gate.
				return usageError(`--expect is empty: give the revision that "stillproxy check" prints`)
			case cmd.Flags().Changed("at-least") && options.AtLeast < 1:
				return usageError("--at-least takes a revision of etcd, a whole number from 1")
			case options.Wait < 0 || options.Timeout <= 0:
				return usageError("--wait and --timeout take a positive duration, such as 60s")
			}
			targets, err := nodeTargets(cmd.Context(), a, args)
			if err != nil {
				return err
			}
			report := nodes.Survey(cmd.Context(), targets, options)
			return a.show(report, report.OK, func(out *screen.Screen) { report.Print(out, stateStyle) })
		},
	}
	cmd.Flags().StringVar(&options.Expect, "expect", "", "the `REVISION` that every node must have")
	cmd.Flags().Int64Var(&options.AtLeast, "at-least", 0, "the source revision `N` that every node must have reached")
	cmd.Flags().Var((*seconds)(&options.Wait), "wait", "ask again until all is well, for at most this long")
	cmd.Flags().Var((*seconds)(&options.Timeout), "timeout", "how long a node has to answer")
	a.offerJSON(cmd)
	return cmd
}

// seconds is a duration that also takes a bare number, as the files do.
type seconds time.Duration

func (s *seconds) String() string { return time.Duration(*s).String() }
func (s *seconds) Type() string   { return "duration" }

func (s *seconds) Set(text string) error {
	d, err := time.ParseDuration(text)
	if bare, bareErr := time.ParseDuration(text + "s"); err != nil && bareErr == nil {
		d, err = bare, nil
	}
	*s = seconds(d)
	return err
}

func nodeTargets(ctx context.Context, a *app, args []string) ([]nodes.Target, error) {
	if len(args) > 0 {
		targets, err := nodes.Parse(args)
		if err != nil {
			return nil, usageError("%w", err)
		}
		return targets, nil
	}
	if listed := a.settings().Nodes; len(listed) > 0 {
		return nodes.Parse(listed)
	}
	result := a.load(ctx, a.options(nil))
	// The file that cannot be read may be the one with the node that is down.
	if a.report(result.Faults()) != nil {
		return nil, errors.New("the list of nodes may be incomplete: fix the files, or give the nodes' addresses")
	}
	targets := nodes.Recorded(result.Catalog.Cluster().Nodes)
	if len(targets) == 0 {
		return nil, usageError(`no nodes to ask: give their addresses, or list them in the settings file as nodes = ["node-a", "node-b"]`)
	}
	return targets, nil
}
