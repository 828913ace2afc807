package cli

import (
	"cmp"
	"errors"

	"github.com/spf13/cobra"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/resolve"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
)

func applyCommand(a *app) *cobra.Command {
	return &cobra.Command{
		Use:   "apply [SOURCE...]",
		Short: "Write the rules and routes once, and exit",
		Long: `Make the kernel serve the sources, once. Nothing changes if any source is invalid.
It also exits 1 for a problem that it meets while it writes the rules.

SOURCE replaces the configured sources. Health checks and built-in DNS need the
daemon, and max_removal does not bind this command.`,
		Example: `  stillproxy apply
  stillproxy apply snapshot.db extra.toml`,
		Args: sourceArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := needRoot("apply"); err != nil {
				return err
			}
			claim, err := control.TakeClaim()
			if err != nil {
				return err
			}
			defer claim.Release()
			result := a.load(cmd.Context(), a.options(args))
			if a.report(result.Faults()) != nil {
				return errors.New("nothing was changed")
			}
			if result.Nothing {
				a.complain("warning: there is no settings file and no source, so the kernel is left as it is")
				return nil
			}
			in := dataplane.InputOf(result)
			remembered, previous := control.RecallNames(result)
			stage := serve(cmd.Context(), &in, resolve.Input{Previous: previous}, remembered)
			syncer := dataplane.NewSyncer(dataplane.Linux(backend.Hooks{}), nil)
			defer syncer.Close()
			out, err := syncer.Apply(cmd.Context(), in)
			a.sayOutcome(out)
			if err != nil {
				return err
			}
			names := stage.Memory()
			facts := control.Facts{ConfigPath: a.options(nil).ConfigPath, Names: names.Answers.Addresses(), Earlier: names.Earlier}
			err = source.NewReceipt(in.Settings.RunDir).Save(result, facts)
			if len(args) == 0 {
				err = errors.Join(err, result.Remember(), names.Save(in.Settings.StateDir))
			}
			written := screen.Count(out.Chains, "chain") + " written"
			if out.Elements > 0 {
				written = screen.Count(out.Elements, "set element") + " and " + written
			} else if !out.Any() {
				written = "the rules were up to date"
			}
			a.say("applied %s, revision %s: %s", screen.Count(len(result.Catalog.Services()), "service"), result.Catalog.Revision(), written)
			problem := a.report(conditions.Split(append(out.Conditions, stage.Conditions(nil)...)))
			return cmp.Or(err, problem)
		},
	}
}

func (a *app) sayOutcome(out dataplane.Outcome) {
	for _, switched := range out.Switched {
		a.say("set %s", switched)
	}
	for _, r := range out.Added {
		a.say("route set: %s", r)
	}
	for _, r := range out.Removed {
		a.say("route removed: %s", r)
	}
}
