package cli

import (
	"bytes"

	"github.com/spf13/cobra"

	"stillproxy/services/tomlfile"
)

func convertCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use:   "convert SOURCE...",
		Short: "Print the services of snapshots, exports or manifests as TOML",
		Long: `Print the services that the sources define as one sorted service file, with the
service ranges and nodes that they record. It has the same revision as its input.
Overrides are not applied. If a source is invalid, nothing is printed.

Nothing else of an etcd snapshot is in the output, so it can be handed to nodes
that must not see the cluster's Secrets.`,
		Example: `  stillproxy convert snapshot.db > cluster.toml
  stillproxy convert services.yaml endpointslices.yaml`,
		Args: sourceArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return usageError("convert needs a file or directory to read: stillproxy convert SOURCE")
			}
			options := a.options(args)
			// This host's ranges and typos are no concern of a file meant for others.
			options.NoOverrides, options.NoSettings = true, !a.configGiven
			result := a.load(cmd.Context(), options)
			if err := a.report(result.Faults()); err != nil {
				return err
			}
			// The comment also keeps a file without services from having zero bytes, which is invalid.
			text := bytes.NewBufferString("# stillproxy, revision " + result.Catalog.Revision() + "\n\n")
			if err := tomlfile.Write(text, result.Catalog.Services(), result.Catalog.Cluster()); err != nil {
				return err
			}
			if text.Len() > tomlfile.MaxSize {
				a.complain("warning: the output is past the limit of %d MiB for one TOML file: split it between two services", tomlfile.MaxSize>>20)
			}
			_, err := text.WriteTo(a.stdout)
			return err
		},
	}
}
