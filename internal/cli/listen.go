package cli

import (
	"cmp"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	fleetserve "stillproxy/internal/fleet/serve"
)

// listenFlags adds the flags of the built-in server. The function that it returns
// gives the options, with the units' variables for flags that were not given.
func listenFlags(flags *pflag.FlagSet) func() fleetserve.Options {
	var o fleetserve.Options
	flags.StringVar(&o.Listen, "listen", "", "with --publish, serve the file as /services.toml at `ADDRESS`, such as :8008")
	flags.StringVar(&o.Cert, "cert", "", "the certificate `FILE` for --listen")
	flags.StringVar(&o.Key, "key", "", "the key `FILE` of --cert")
	flags.StringVar(&o.ClientCACert, "client-cacert", "", "serve only clients with a certificate from an authority in `FILE`")
	flags.BoolVar(&o.AllowHTTP, "allow-http", false, "allow --listen to serve plain HTTP to other hosts than this one")
	return func() fleetserve.Options {
		variable := func(name string) string { return strings.TrimSpace(os.Getenv("STILLPROXY_PUBLISH_" + name)) }
		o.Listen = cmp.Or(o.Listen, variable("LISTEN"))
		o.Cert = cmp.Or(o.Cert, variable("CERT"))
		o.Key = cmp.Or(o.Key, variable("KEY"))
		o.ClientCACert = cmp.Or(o.ClientCACert, variable("CLIENT_CACERT"))
		if !flags.Changed("allow-http") {
			o.AllowHTTP = slices.Contains([]string{"1", "true", "yes", "on"}, strings.ToLower(variable("ALLOW_HTTP")))
		}
		return o
	}
}
