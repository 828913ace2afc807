package cli

import (
	"fmt"
	"net/netip"

	"github.com/spf13/cobra"

	"stillproxy/internal/conditions"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/resolve"
	"stillproxy/route"
	"stillproxy/services"
)

func renderCommand(a *app) *cobra.Command {
	var ipv6 bool
	cmd := &cobra.Command{
		Use:   "render [SOURCE...]",
		Short: "Print the rules, and change nothing",
		Long: `Print the rules for this host as text that "iptables-restore --noflush" takes,
or "nft -f" in nftables mode, with the routes as comments. The same input on the
same host gives the same bytes.`,
		Example: `  stillproxy render
  stillproxy render --ipv6 services.d`,
		Args: sourceArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			result := a.load(cmd.Context(), a.options(args))
			if err := a.report(result.Faults()); err != nil {
				return err
			}
			family := services.IPv4
			if ipv6 {
				family = services.IPv6
			}
			in := dataplane.InputOf(result)
			problems, warnings := conditions.Split(serve(cmd.Context(), &in, resolve.Input{}, resolve.Recall(in.Settings.StateDir)).Conditions(nil))
			a.list("warning", append(problems, warnings...))
			host, err := dataplane.Survey(in)
			if err != nil {
				return err
			}
			a.say("# stillproxy, revision %s", result.Catalog.Revision())
			if !in.Needs(family) {
				a.say("# nothing to serve over %s", family)
				return nil
			}
			routes, _ := host.Routes()
			for _, r := range in.ServiceRanges {
				if family.Has(r.Addr()) {
					a.say("# %s", routeComment(routes, r))
				}
			}
			_, err = a.stdout.Write(dataplane.Text(in.Settings.ProxyMode, host.Plan(family, in)))
			return err
		},
	}
	cmd.Flags().BoolVar(&ipv6, "ipv6", false, "print the IPv6 rules")
	return cmd
}

func routeComment(routes []route.Route, serviceRange netip.Prefix) string {
	for _, r := range routes {
		if r.Range == serviceRange {
			return fmt.Sprintf("ip route add %s proto %d", r, route.Protocol)
		}
	}
	return fmt.Sprintf("no route is set for %s", serviceRange)
}
