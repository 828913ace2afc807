package cli

import (
	"context"
	"path/filepath"

	"github.com/spf13/cobra"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/doctor"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/services"
)

func doctorCommand(a *app) *cobra.Command {
	var resolvConf string
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this host, and say how to fix what is wrong",
		Long: `Check the files, the kernel, the routes, the bridge and other firewalls for
whatever keeps services from working on this host. It changes nothing, and works
while the daemon is stopped.

Each finding has its cause and a suggested fix, and makes the exit status 1. Read
a fix before you run it, and run them from the top. Notes change no exit status.`,
		Example: `  stillproxy doctor
  stillproxy doctor --resolv-conf /proc/4711/root/etc/resolv.conf
  stillproxy doctor --json | jq -r '.findings[].cure'`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if resolvConf != "" {
				if resolvConf, err = filepath.Abs(resolvConf); err != nil {
					return err
				}
			} else if cmd.Flags().Changed("resolv-conf") {
				return usageError("--resolv-conf is empty: name a container's resolv.conf")
			}
			if err := needRoot("doctor"); err != nil {
				return err
			}
			var report *doctor.Report
			a.steadily(cmd.Context(), func(s *served) bool {
				subject := a.doctorSubject(cmd.Context(), s)
				subject.ResolvConf = resolvConf
				var host *dataplane.Host
				host, err = dataplane.Survey(subject.Input)
				if err != nil {
					return true
				}
				report = doctor.Examine(cmd.Context(), host, subject)
				return report.OK
			})
			if err != nil {
				return err
			}
			return a.show(report, report.OK, report.Print)
		},
	}
	cmd.Flags().StringVar(&resolvConf, "resolv-conf", "", "also ask the name servers in a container's resolv.conf `FILE` for a service")
	a.offerJSON(cmd)
	return cmd
}

func (a *app) doctorSubject(ctx context.Context, s *served) doctor.Subject {
	kernel := tracer.NewKernel(ctx)
	kernel.Prefetch(services.IPv4)
	kernel.Prefetch(services.IPv6)
	in, known := a.active(ctx, s)
	return doctor.Subject{
		Input: in.Input, Known: known, Served: s.catalog, Sources: in.sources, Options: in.options,
		Kernel: kernel, Daemon: s.daemon, Unanswered: s.unanswered,
	}
}
