package cli

import (
	"net"
	"net/netip"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"stillproxy/internal/config"
	"stillproxy/internal/daemon"
	"stillproxy/internal/daemon/systemd"
)

// settingFlags are kube-proxy's flags, and the settings that they beat.
var settingFlags = []struct{ flag, key, usage string }{
	{"proxy-mode", "proxy_mode", "`MODE`: iptables or nftables"},
	{"cluster-cidr", "cluster_cidr", "pod `RANGES`, whose source address is kept"},
	{"service-cluster-ip-range", "service_cidr", "service `RANGES`"},
	{"hostname-override", "node_name", "this node's `NAME`"},
	{"nodeport-addresses", "nodeport_addresses", "`RANGES` in which node ports answer"},
	{"iptables-masquerade-bit", "masquerade_bit", "the mark `BIT` to use"},
	{"iptables-sync-period", "sync_period", "longest `TIME` for which drift lasts"},
	{"healthz-bind-address", "healthz_address", "`ADDRESS` for /healthz and /node; empty turns it off"},
	{"metrics-bind-address", "metrics_address", "`ADDRESS` for /metrics; empty turns it off"},
}

func runCommand(a *app) *cobra.Command {
	var (
		verbosity int
		cleanup   bool
	)
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Run the daemon",
		Long: `Serve the configured services, and follow the files as they change.

SIGHUP reloads. SIGTERM exits and leaves the rules in place, so traffic goes on.
The flags are kube-proxy's, and beat the settings file.`,
		Example: `  stillproxy run
  stillproxy run --config examples/flannel/stillproxy.toml --masquerade-all`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			options := a.options(nil)
			if options.Flags, err = flagSettings(cmd.Flags()); err != nil {
				return err
			}
			if cleanup {
				return a.cleanup(cmd.Context())
			}
			if err := needRoot("run"); err != nil {
				return err
			}
			hangups := make(chan os.Signal, 1)
			signal.Notify(hangups, syscall.SIGHUP)
			// A log reader that goes away must not take the daemon with it.
			signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
			defer stop()
			return daemon.Run(ctx, systemd.Logger(verbosity >= 3), options, hangups)
		},
	}
	flags := cmd.Flags()
	for _, f := range settingFlags {
		flags.StringArray(f.flag, nil, f.usage)
	}
	flags.Bool("masquerade-all", false, "rewrite the source of all traffic to cluster IPs")
	flags.IntVarP(&verbosity, "v", "v", 0, "log `LEVEL`; 3 and above logs every sync")
	flags.Bool("logtostderr", true, "accepted; the log goes to standard error or the journal")
	flags.BoolVar(&cleanup, "cleanup", false, `do what "stillproxy cleanup" does, and exit`)
	for _, name := range apiFlags {
		flags.String(name, "", "")
		_ = flags.MarkHidden(name)
	}
	return cmd
}

var apiFlags = []string{"master", "kubeconfig"}

func flagSettings(flags *pflag.FlagSet) (config.Flags, error) {
	for _, name := range apiFlags {
		if flags.Changed(name) {
			return nil, usageError(`--%s is not supported, as stillproxy never talks to an API server: export the services instead, with "kubectl get services,endpointslices -A -o json", into a source directory`, name)
		}
	}
	given := config.Flags{}
	if flags.Changed("masquerade-all") {
		given["masquerade_all"] = flags.Lookup("masquerade-all").Value.String()
	}
	ports := map[string]string{"healthz_address": "10256", "metrics_address": "10249"}
	for _, f := range settingFlags {
		values := flags.Lookup(f.flag).Value.(pflag.SliceValue).GetSlice()
		if len(values) == 0 {
			continue
		}
		// A list may be given in several flags. Of other flags, the last one counts.
		text := values[len(values)-1]
		if strings.Contains(f.usage, "`RANGES`") {
			text = strings.TrimLeft(strings.Join(values, ","), ",")
		}
		port, listens := ports[f.key]
		// kube-proxy takes a bare address, and an empty value as none given.
		if _, err := netip.ParseAddr(text); err == nil && listens {
			text = net.JoinHostPort(text, port)
		}
		if text != "" || listens {
			given[f.key] = text
		}
	}
	if err := given.Check(); err != nil {
		return nil, usageError("%w", err)
	}
	return given, nil
}
