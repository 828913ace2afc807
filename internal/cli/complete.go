package cli

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"stillproxy/internal/control"
	"stillproxy/internal/source"
	"stillproxy/services"
)

// completeServices offers the names of services as a command's one argument.
func (a *app) completeServices(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	// The shell is frozen meanwhile, and a snapshot can take long to read.
	ctx, cancel := context.WithTimeout(cmd.Context(), 5*time.Second)
	defer cancel()
	var offers []cobra.Completion
	for _, name := range a.serviceNames(ctx) {
		if strings.HasPrefix(name.String(), typed) {
			offers = append(offers, name.String())
		} else if name.Namespace == services.DefaultNamespace && strings.HasPrefix(name.Name, typed) {
			offers = append(offers, name.Name)
		}
	}
	return offers, cobra.ShellCompDirectiveNoFileComp
}

// serviceNames asks the daemon, or else reads the files.
func (a *app) serviceNames(ctx context.Context) (names []services.Name) {
	if answer, err := a.ask(ctx, control.Request{Verb: control.Status}); err == nil {
		for _, s := range answer.Report.Services {
			names = append(names, s.Name)
		}
		return names
	}
	for _, s := range source.Load(ctx, a.options(nil)).Catalog.Services() {
		names = append(names, s.Name)
	}
	return names
}
