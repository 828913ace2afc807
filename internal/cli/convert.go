package cli

import (
	"bytes"
	"context"
	"os"

	"github.com/spf13/cobra"

	"stillproxy/internal/fleet/export"
	"stillproxy/services/tomlfile"
)

func convertCommand(a *app) *cobra.Command {
	var (
		publishing bool
		how        export.Options
	)
	cmd := &cobra.Command{
		Use:   "convert SOURCE...",
		Short: "Print the services of snapshots, exports or manifests as TOML",
		Long: `Print the services that the sources define as one sorted service file, with the
service ranges and nodes that they record. It has the same revision as its input.
Overrides are not applied. If a source is invalid, nothing is printed.

Nothing else of an etcd snapshot is in the output, so it can be handed to nodes
that must not see the cluster's Secrets.

With --publish, print the file that a web server hands to "stillproxy pull". It also
records etcd's revision and the time of the export, and nodes treat it as an export.
Each SOURCE is then a file, not a directory.`,
		Example: `  stillproxy convert snapshot.db > cluster.toml
  stillproxy convert services.yaml endpointslices.yaml
  stillproxy convert --publish export.json > services.tmp`,
		Args: sourceArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usageError("convert needs a file or directory to read: stillproxy convert SOURCE")
			}
			switch flags := cmd.Flags(); {
			case !publishing && (flags.Changed("source-revision") || flags.Changed("last-good")):
				return usageError("--source-revision and --last-good need --publish")
			case flags.Changed("source-revision") && how.Revision < 1:
				return usageError("--source-revision takes a whole number from 1")
			case publishing:
				return printPublished(cmd.Context(), a, args, how)
			}
			options := a.options(args)
			// This host's ranges, gateways and typos are no concern of a file meant for others.
			options.NoOverrides, options.NoSettings, options.Gateways = true, !a.configGiven, nil
			result := a.load(cmd.Context(), options)
			if err := a.report(result.Faults()); err != nil {
				return err
			}
			// The comment also keeps a file without services from having zero bytes, which is invalid.
			text := bytes.NewBufferString("# stillproxy, revision " + result.Catalog.Revision() + "\n\n")
			cluster := result.Catalog.Cluster()
			cluster.SourceRevision = 0
			if err := tomlfile.Write(text, result.Catalog.Services(), cluster); err != nil {
				return err
			}
			if text.Len() > tomlfile.MaxSize {
				a.complain("warning: the output is past the limit of %d MiB for one TOML file: split it between two services", tomlfile.MaxSize>>20)
			}
			_, err := text.WriteTo(a.stdout)
			return err
		},
	}
	cmd.Flags().BoolVar(&publishing, "publish", false, `print the file for "stillproxy pull"`)
	cmd.Flags().Int64Var(&how.Revision, "source-revision", 0, "record `N` instead of the revision found in the export")
	cmd.Flags().StringVar(&how.LastGood, "last-good", "", "keep objects in `FILE`, so that one that becomes invalid keeps its last good definition")
	return cmd
}

func printPublished(ctx context.Context, a *app, paths []string, how export.Options) error {
	if a.configGiven {
		if _, err := os.Stat(a.config); err != nil {
			return err
		}
		how.Prefix = a.settings().EtcdPrefix
	}
	text, warnings, err := export.Convert(ctx, paths, how)
	if a.list("warning", warnings); err == nil {
		_, err = a.stdout.Write(text)
	}
	return err
}
