package cli

import (
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"stillproxy/internal/version"
)

// overview follows the description on the main page. It is Markdown.
const overview = `

The settings and the services are described in **stillproxy.toml(5)**.

# UNITS
**stillproxy.service**
: The daemon. "systemctl reload stillproxy" waits for the result, and fails if a file is invalid.
Stopping it leaves the rules in place.

**stillproxy-export.timer**
: Exports a cluster's services from etcd or the API server every 10 seconds. It is off until enabled.

**stillproxy-publish.service**, **stillproxy-pull.service**
: Publish one export on the masters, and fetch it on each node. They are off until enabled.

# FILES
**/etc/stillproxy/stillproxy.toml**
: The settings.

**/etc/stillproxy/services.d**
: Service files and exports.

**/etc/sysconfig/stillproxy**
: Flags for the daemon, and the settings of the other units.

**/var/lib/stillproxy**
: The last good definitions, for a start with invalid files, and the history.

# EXIT STATUS
0 when all is well. 1 for invalid input, a failure, a degraded state, a finding or a difference. 2 for wrong usage.`

func manualCommand(*app) *cobra.Command {
	return &cobra.Command{
		Use:     "manual DIRECTORY",
		Short:   "Write a man page for each command",
		Example: "  stillproxy manual /usr/local/share/man/man8",
		Hidden:  true,
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := os.MkdirAll(args[0], 0o755); err != nil {
				return err
			}
			root := cmd.Root()
			for _, sub := range root.Commands() {
				sub.Hidden = sub.Hidden || sub.Name() == "completion" // A hidden command gets no page.
			}
			root.Long += overview
			root.DisableAutoGenTag = true
			header := &doc.GenManHeader{Section: "8", Source: "stillproxy " + version.Version, Manual: "System Administration"}
			return doc.GenManTree(root, header, args[0])
		},
	}
}
