package cli

import (
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"stillproxy/internal/daemon/systemd"
	"stillproxy/internal/fleet/pull"
)

func pullCommand(*app) *cobra.Command {
	o := pull.Options{Interval: time.Second, Timeout: 20 * time.Second}
	cmd := &cobra.Command{
		Use:   "pull URL... --to FILE",
		Short: "Keep a source file up to date from the web servers that publish it",
		Long: `Keep FILE equal to the published file that the URLs serve, for the daemon to read.
Only a whole, valid file replaces it, and its time is that of the export.
The server of "stillproxy export --listen" answers at each change; any other is polled.

Of several URLs, a file that is still being renewed beats one that is not, and among
those the highest source revision wins. Without arguments the URLs are taken from
STILLPROXY_PULL_URLS, which keeps a password out of the process list.`,
		Example: `  stillproxy pull https://master-1:8008/services.toml https://master-2:8008/services.toml \
    --to /var/lib/stillproxy-pull/services.toml --cacert /etc/stillproxy/pull/ca.crt`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if o.URLs = args; len(args) == 0 {
				o.URLs = strings.Fields(os.Getenv("STILLPROXY_PULL_URLS"))
			}
			switch {
			case len(o.URLs) == 0:
				return usageError("pull needs a URL: give one, or set STILLPROXY_PULL_URLS in /etc/sysconfig/stillproxy")
			case o.To == "":
				return usageError("pull needs a file to write: stillproxy pull URL --to FILE")
			case o.Interval <= 0 || o.Timeout <= 0:
				return usageError("--interval and --timeout take a positive duration, such as 1s")
			case (o.Cert == "") != (o.Key == ""):
				return usageError("--cert and --key go together: give both")
			}
			puller, err := pull.New(o, systemd.Logger(false))
			if err != nil {
				return usageError("%w", err)
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
			defer stop()
			return puller.Run(ctx)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.To, "to", "", "the `FILE` to keep up to date")
	flags.Var((*seconds)(&o.Interval), "interval", "the longest pause between two requests to an ordinary web server")
	flags.Var((*seconds)(&o.Timeout), "timeout", "how long a server has for its whole answer")
	flags.BoolVar(&o.Once, "once", false, "ask each server once; exit 1 if none has a valid file")
	flags.StringVar(&o.CACert, "cacert", "", "trust only the authorities in `FILE`, not the system's")
	flags.StringVar(&o.Cert, "cert", "", "this node's certificate `FILE`")
	flags.StringVar(&o.Key, "key", "", "the key `FILE` of --cert")
	flags.BoolVar(&o.AllowHTTP, "allow-http", false, "allow plain HTTP to other hosts than this one")
	return cmd
}
