package cli

import (
	"context"
	"fmt"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"stillproxy/internal/inspect/trace"
	"stillproxy/services"
)

func traceCommand(a *app) *cobra.Command {
	var q question
	cmd := &cobra.Command{
		Use:   "trace ADDRESS:PORT|SERVICE[:PORT]",
		Short: "Show what the kernel does with real packets",
		Long: `Watch real packets, from any client, and show for each connection where it came
in, how it was translated, where it left and whether a reply came, or else the
rule that dropped it. Connect while it runs; Ctrl-C ends it early.

A SERVICE stands for all its addresses and node ports, and for packets that arrive
already translated for one of its endpoints. No packet's fate is changed, and the
daemon need not run. It exits 1 if a packet was dropped, or none was seen.`,
		Example: `  stillproxy trace shop/web
  stillproxy trace 10.62.66.223:30080 --from 192.0.2.7 --for 1m
  stillproxy trace 172.21.0.10:53 --udp --json`,
		Args:              oneTarget,
		ValidArgsFunction: a.completeServices,
		RunE: func(cmd *cobra.Command, args []string) error {
			if q.timeout <= 0 || q.timeout > trace.MaxDuration {
				return usageError("--for takes a duration of up to %.0fm, such as 30s", trace.MaxDuration.Minutes())
			}
			if err := q.parse(cmd, args[0]); err != nil {
				return usageError("%w", err)
			}
			if err := needRoot("trace"); err != nil {
				return err
			}
			filter, err := a.traceFilter(cmd.Context(), q)
			if err != nil {
				return err
			}
			report, err := trace.Watch(cmd.Context(), filter, q.timeout, func() {
				interrupted, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
				defer stop()
				a.complain("tracing for %v; Ctrl-C ends it early", q.timeout)
				select {
				case <-interrupted.Done():
				case <-time.After(q.timeout):
				}
			})
			if err != nil {
				return err
			}
			return a.show(report, len(report.Connections) > 0 && report.Count(trace.Dropped) == 0, report.Print)
		},
	}
	cmd.Flags().StringVar(&q.from, "from", "", "only packets from this `IP`")
	cmd.Flags().BoolVar(&q.udp, "udp", false, "trace UDP; of a SERVICE, only its UDP ports")
	cmd.Flags().DurationVar(&q.timeout, "for", 10*time.Second, "how long to trace")
	a.offerJSON(cmd)
	return cmd
}

func (a *app) traceFilter(ctx context.Context, q question) (filter trace.Filter, err error) {
	filter.From = q.origin.Address
	if q.address.IsValid() {
		target := trace.Target{Address: q.address.Addr(), First: q.address.Port(), Last: q.address.Port()}
		if q.protocol != nil {
			target.Protocol = *q.protocol
		}
		filter.Targets = []trace.Target{target}
		return filter, nil
	}
	in, _ := a.active(ctx, a.served(ctx))
	s := in.Catalog.Find(q.service)
	if s == nil {
		return filter, fmt.Errorf("there is no service %s: \"stillproxy check\" shows errors in the files, and ADDRESS:PORT needs none", q.service)
	}
	filter.Targets, err = trace.TargetsOf(s, q.port, q.protocol)
	if err == nil && filter.From.IsValid() && !slices.ContainsFunc(filter.Targets, func(t trace.Target) bool { return t.Address.Is4() == filter.From.Is4() }) {
		err = fmt.Errorf("%s has no %s address for --from %s", q.service, services.FamilyOf(filter.From), filter.From)
	}
	return filter, err
}
