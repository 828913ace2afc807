package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"
	"github.com/spf13/cobra"

	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

func statusCommand(a *app) *cobra.Command {
	var asJSON, all bool
	cmd := &cobra.Command{
		Use:   "status [SERVICE]",
		Short: "Show the daemon's state, or one service and its connections",
		Long: `Show the services that cannot answer, then the daemon's state, problems, sources
and services. Long lists are cut short, with whatever is in trouble first. It
exits 1 unless the state is ok.

For one service, show each endpoint with its health and its connections through
this node: the total, and those that are open. An endpoint that is draining or
has been removed is listed for as long as it has any.`,
		Example: `  stillproxy status
  stillproxy status shop/web
  stillproxy status shop/web --json | jq '.services[0].endpoints'`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeServices,
		RunE: func(cmd *cobra.Command, args []string) error {
			request := control.Request{Verb: control.Status}
			if len(args) == 1 {
				name, err := services.ParseName(strings.ToLower(strings.TrimSpace(args[0])))
				if err != nil {
					return usageError("%w", err)
				}
				request.Service = &name
			}
			answer, err := a.ask(cmd.Context(), request)
			if err != nil {
				return err
			}
			report := answer.Report
			if request.Service != nil && len(report.Services) == 0 {
				return a.noSuchService(cmd.Context(), *request.Service)
			}
			switch out := screen.New(a.stdout); {
			case asJSON:
				// A script that waits for an endpoint to go needs a list after the last one too.
				if report.Services = append([]control.Service{}, report.Services...); request.Service != nil {
					report.Services[0].Endpoints = append([]control.Endpoint{}, report.Services[0].Endpoints...)
				}
				err = a.printJSON(report)
			case request.Service == nil:
				report.Print(out, time.Now(), all)
				err = out.Flush()
			default:
				report.PrintService(out, time.Now())
				err = out.Flush()
			}
			switch {
			case err != nil:
				return err
			case request.Service != nil && report.Services[0].CountError != "":
				return fmt.Errorf("cannot count the connections: %s", screen.Clean(report.Services[0].CountError))
			case report.State != control.OK:
				return errReported
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON, which is never cut short")
	cmd.Flags().BoolVar(&all, "all", false, "list every problem, source and service")
	return cmd
}

// noSuchService names the service that was most likely meant: one of that name
// in another namespace, or one that is a slip or two away.
func (a *app) noSuchService(ctx context.Context, typed services.Name) error {
	var nearest []services.Name
	least := 1 + min(2, len(typed.Name)/3)
	for _, name := range a.serviceNames(ctx) {
		distance := levenshtein.ComputeDistance(typed.Name, name.Name)
		if typed.Namespace != services.DefaultNamespace && distance > 0 {
			distance += levenshtein.ComputeDistance(typed.Namespace, name.Namespace)
		}
		if distance < least {
			nearest, least = nil, distance
		}
		if distance == least {
			nearest = append(nearest, name)
		}
	}
	if len(nearest) == 0 {
		return fmt.Errorf(`no service %s is active: "stillproxy status --all" lists them`, typed)
	}
	return fmt.Errorf("no service %s is active: did you mean %s?", typed, screen.Some(nearest, 3))
}
