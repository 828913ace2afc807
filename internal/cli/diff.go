package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/diff"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
)

func diffCommand(a *app) *cobra.Command {
	var (
		options diff.PrintOptions
		dest    string
	)
	cmd := &cobra.Command{
		Use:   "diff [SOURCE...]",
		Short: "Show what applying would change in the live kernel",
		Long: `Compare the live kernel with the sources, and show by service what applying them
would change. Rules and routes that were edited by hand show too. Nothing is
changed, and the daemon need not run.

SOURCE replaces the configured sources. With --as DEST, the one argument is a file
of any name, which is previewed as if it stood at DEST, as in "check --as".

It exits 0 with no difference, 1 with one, and 2 when it could not compare.`,
		Example: `  stillproxy diff
  stillproxy diff new-snapshot.db
  stillproxy diff --as /etc/stillproxy/services.d/web.toml /tmp/web.new
  stillproxy diff --rules`,
		Args: sourceArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			sources := a.options(args)
			if err := readAs(cmd, &sources, dest, args); err != nil {
				return err
			}
			difference, err := a.compare(cmd.Context(), sources)
			if err == nil {
				s := screen.New(a.stdout)
				difference.Print(s, options)
				err = s.Flush()
			}
			switch {
			case err != nil:
				return exitError{exitUsage, err}
			case !difference.Empty():
				return errReported
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&options.Rules, "rules", false, "show the difference rule by rule")
	cmd.Flags().BoolVar(&options.All, "all", false, "leave nothing out of a long list")
	cmd.Flags().StringVar(&dest, "as", "", "compare as if the file stood at `DEST`")
	return cmd
}

func (a *app) compare(ctx context.Context, options source.Options) (difference *diff.Difference, err error) {
	if err := needRoot("diff"); err != nil {
		return nil, err
	}
	var in active
	a.steadily(ctx, func(s *served) bool {
		// With no daemon, the preview is of apply, which has no flags and no health results.
		if s.daemon == nil && s.unanswered == nil {
			in = a.read(ctx, options, &served{})
		} else {
			in = a.read(ctx, options, s)
		}
		var host *dataplane.Host
		if host, err = dataplane.Survey(in.Input); err == nil {
			difference, err = diff.Compare(in.Look(ctx), in.Input, host, s.catalog)
		}
		return err != nil || difference.Empty()
	})
	// A daemon goes on with the last good content, where apply would do nothing.
	if in.options.LastGood && !in.sources.Nothing {
		a.list("warning", in.sources.Conditions)
	} else if a.report(in.sources.Faults()) != nil {
		return nil, errors.New("cannot compare, as the sources are invalid")
	}
	return difference, err
}
