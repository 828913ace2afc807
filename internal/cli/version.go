package cli

import (
	"github.com/spf13/cobra"

	"stillproxy/internal/version"
)

func versionCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  stillproxy version",
		Args:    cobra.NoArgs,
		Run:     func(*cobra.Command, []string) { a.say("stillproxy %s", version.Version) },
	}
}
