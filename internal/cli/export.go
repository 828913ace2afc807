package cli

import (
	"context"
	"errors"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"stillproxy/internal/daemon/systemd"
	"stillproxy/internal/fleet/export"
	fleetserve "stillproxy/internal/fleet/serve"
)

func exportCommand(a *app) *cobra.Command {
	var (
		to         string
		publishing bool
		listen     func() fleetserve.Options
	)
	cmd := &cobra.Command{
		Use:   "export [--publish] [--to FILE]",
		Short: "Fetch a cluster's services from etcd into a file, once or as they change",
		Long: `Fetch a cluster's services from etcd, or with kubectl, into one source file. Only a
whole, valid export replaces it. No Secret is asked for.

With --publish, keep running and write each change as it happens, into a source file
of this host or into the file that "stillproxy pull" fetches.

Settings come from the environment; for the units, from /etc/sysconfig/stillproxy.

  STILLPROXY_EXPORT_FROM         etcd (default; also spelt etcdctl) or kubectl
  STILLPROXY_EXPORT_FILE         default /etc/stillproxy/services.d/export.json
  STILLPROXY_EXPORT_OPTIONS      etcdctl's connection flags, or any of kubectl's
  STILLPROXY_EXPORT_COMMAND      what to run on an interval, such as "k3s kubectl"
  STILLPROXY_EXPORT_TIMEOUT      seconds for a whole export (default 30)
  STILLPROXY_EXPORT_PREFIX       Kubernetes' keys (default /registry; empty for none)
  STILLPROXY_EXPORT_TOML_PREFIX  service files (default /stillproxy/; empty for none)
  STILLPROXY_EXPORT_RESOURCES    what kubectl gets
  STILLPROXY_PUBLISH_FILE        default /var/www/stillproxy/services.toml
  STILLPROXY_PUBLISH_INTERVAL    the fewest seconds between two files (0.02; kubectl 10)
  STILLPROXY_PUBLISH_STATE_DIR   default /var/lib/stillproxy-publish

The connection flags, each also a variable such as ETCDCTL_ENDPOINTS, are endpoints,
cacert, cert, key, user, password, auth-jwt-token, insecure-transport,
insecure-skip-tls-verify, dial-timeout, command-timeout, keepalive-time,
keepalive-timeout, discovery-srv, discovery-srv-name and insecure-discovery.`,
		Example: `  ETCDCTL_ENDPOINTS=10.0.0.1:2379 stillproxy export --to cluster.json
  stillproxy export --publish --to /etc/stillproxy/services.d/cluster.toml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("to") && to == "" {
				return usageError("--to is empty: name a file")
			}
			if cmd.Flags().Changed("listen") && !publishing {
				return usageError("--listen needs --publish")
			}
			exporter, err := export.New(to, publishing)
			if err != nil {
				return usageError("%w", err)
			}
			for _, warning := range exporter.Warnings {
				a.complain("warning: %s", warning)
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
			defer stop()
			if !publishing {
				return exporter.Once(ctx, a.checkExport)
			}
			outlets := export.Outlets{
				Log: systemd.Logger(false), Sources: a.settings().Sources,
				Serve: func([]byte) {}, Status: systemd.Status, Alive: systemd.FeedWatchdog,
			}
			if o := listen(); o.Listen != "" {
				server, err := fleetserve.Start(o, outlets.Log)
				// A busy port or a missing file, which have a cause, may pass. Wrong options do not.
				if errors.Unwrap(err) != nil {
					return err
				} else if err != nil {
					return usageError("%w", err)
				}
				defer server.Close()
				outlets.Serve, outlets.Listens = server.Set, true
			}
			// A boot does not wait for etcd.
			systemd.Ready("connecting")
			return exporter.Publish(ctx, outlets)
		},
	}
	cmd.Flags().StringVar(&to, "to", "", "the `FILE` to write")
	cmd.Flags().BoolVar(&publishing, "publish", false, "keep running, and write each change")
	listen = listenFlags(cmd.Flags())
	return cmd
}

// checkExport is "stillproxy check" of one file.
func (a *app) checkExport(ctx context.Context, path string) error {
	options := a.options([]string{path})
	options.Gateways = nil
	report := newCheckReport(a.load(ctx, options))
	if a.report(report.Problems, report.Warnings) != nil {
		return errors.New("the export is not valid")
	}
	a.say("%s", report.summary())
	return nil
}
