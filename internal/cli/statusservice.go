package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

func (a *app) serviceStatus(ctx context.Context, typed string) error {
	name, err := services.ParseName(strings.ToLower(strings.TrimSpace(typed)))
	if err != nil {
		return usageError("%w", err)
	}
	answer, err := a.ask(ctx, control.Request{Verb: control.Status, Service: &name})
	if err != nil {
		return err
	}
	report := answer.Report
	if len(report.Services) == 0 {
		return a.noSuchService(ctx, name)
	}
	s := &report.Services[0]
	s.Endpoints = orEmpty(s.Endpoints)
	err = a.show(report, report.State == control.OK, func(out *screen.Screen) { printService(out, report, *s) })
	if s.CountError != "" {
		return fmt.Errorf("cannot count the connections: %s", screen.Clean(s.CountError))
	}
	return err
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

// printService shows one service of a report, with a line for each endpoint.
func printService(out *screen.Screen, r *control.Report, s control.Service) {
	head := out.Table()
	head.Row("service", screen.Bold.Of(s.Name))
	for _, u := range r.Unavailable {
		if u.Service == s.Name {
			head.Row("cannot answer", screen.Bad.Of(u.Why()))
		}
	}
	head.Row("address", serviceAddress(s))
	head.Row("ports", cmp.Or(strings.Join(s.Ports, ", "), "-"))
	if len(s.NodePorts) > 0 {
		head.Row("node ports", strings.Join(s.NodePorts, ", "))
	}
	if s.HealthCheck != "" {
		head.Row("health check", s.HealthCheck)
	}
	head.Row("endpoints", endpointUsage(s))
	if s.Balance != "" && s.Balance != services.BalanceRandom.String() {
		head.Row("balance", s.Balance)
	}
	if s.SourceAddress != "" && s.SourceAddress != "node" {
		head.Row("source address", s.SourceAddress)
	}
	head.Row("defined in", conditions.Place(s.File, s.Line))
	if r.State != control.OK {
		head.Row("daemon", stateStyle(r.State).Of(r.State+`: see "stillproxy status"`))
	}
	head.Print()

	aboutOthers := func(c conditions.Condition) bool { return c.Service != s.Name.String() }
	printConditions(out, screen.Bad, "problem", slices.DeleteFunc(r.Problems, aboutOthers), len(r.Problems))
	printConditions(out, screen.Warn, "warning", slices.DeleteFunc(r.Warnings, aboutOthers), len(r.Warnings))
	printSection(out, s.Endpoints, len(s.Endpoints), "endpoint", endpointRow,
		"ENDPOINT", "NAME", "NODE", "STATE", "WEIGHT", "IN USE", "TOTAL", "OPEN", "HEALTH", "SINCE", "LAST ERROR")
}

var healthStyles = map[string]screen.Style{"up": screen.Good, "down": screen.Bad, "waiting": screen.Warn}

func endpointRow(e control.Endpoint) []any {
	state, style := e.State, screen.Warn
	if state == services.Ready.String() {
		if e.Maintenance {
			state = "maintenance"
		} else {
			style = screen.Plain
		}
	}
	if e.Backup {
		state += " (backup)"
	}
	inUse := "no"
	if e.InUse {
		inUse = "yes"
	}
	return []any{
		e.Address,
		screen.Optional(cmp.Or(e.Host, "-"), e.Host != ""),
		screen.Optional(cmp.Or(e.Node, "-"), e.Node != ""),
		style.Of(state),
		screen.Optional(e.Weight, e.Weight > 1),
		inUse,
		countCell(e.TotalConnections),
		countCell(e.OpenConnections),
		screen.Optional(healthStyles[e.Health].Of(cmp.Or(e.Health, "-")), e.Health != ""),
		screen.Optional(screen.Ago(e.Since), !e.Since.IsZero()),
		screen.Optional(e.LastError, e.LastError != ""),
	}
}

func countCell[T any](count *T) any {
	if count == nil {
		return screen.Optional("-", false)
	}
	return *count
}
