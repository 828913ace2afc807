package cli

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/trace"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
)

func cleanupCommand(a *app) *cobra.Command {
	var kubeProxy bool
	cmd := &cobra.Command{
		Use:   "cleanup",
		Short: "Remove stillproxy's rules and routes",
		Long: `Remove stillproxy's rules, of both proxy modes, and its routes. Stop the daemon first.
Sysctls and hairpin mode stay, as others may rely on them.

With --kube-proxy, remove instead what a stopped kube-proxy left in iptables
or nftables, sparing kubelet's chains. That is safe while the daemon runs.`,
		Example: `  stillproxy cleanup
  stillproxy cleanup --kube-proxy`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !kubeProxy {
				return a.cleanup(cmd.Context())
			}
			if err := needRoot("cleanup"); err != nil {
				return err
			}
			removal, err := dataplane.CleanupKubeProxy(cmd.Context())
			a.sayLeft(removal)
			if err == nil {
				a.say("removed %s of kube-proxy", screen.Count(removal.Chains, "chain"))
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&kubeProxy, "kube-proxy", false, "remove kube-proxy's rules instead")
	return cmd
}

func (a *app) cleanup(ctx context.Context) error {
	if err := needRoot("cleanup"); err != nil {
		return err
	}
	switch removed, err := trace.Cleanup(); {
	case err != nil:
		a.complain("warning: cannot remove the nftables table %s: %v", trace.TableName, err)
	case removed:
		a.say("removed the nftables table %s", trace.TableName)
	}
	// A daemon would put everything back.
	claim, err := control.TakeClaim()
	if err != nil {
		return err
	}
	defer claim.Release()
	removal, err := dataplane.Cleanup(ctx)
	err = errors.Join(err, source.NewReceipt(a.settings().RunDir).Remove())
	a.sayLeft(removal)
	for _, setting := range removal.Forwarding.Switched {
		a.say("set %s, so that this host does not route between its networks", setting)
	}
	for _, warning := range removal.Forwarding.Conditions {
		a.complain("warning: %s", warning)
	}
	if err == nil {
		a.say("removed %s and %s", screen.Count(removal.Chains, "chain"), screen.Count(len(removal.Routes), "route"))
	}
	return err
}

func (a *app) sayLeft(removal dataplane.Removal) {
	if len(removal.Left) > 0 {
		a.complain("warning: left %s that another program's rules point at: %.500s", screen.Count(len(removal.Left), "chain"), strings.Join(removal.Left, " "))
	}
}
