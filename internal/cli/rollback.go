package cli

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"stillproxy/internal/conditions"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
)

func rollbackCommand(a *app) *cobra.Command {
	request := control.Request{Verb: control.Rollback}
	var since string
	cmd := &cobra.Command{
		Use:   "rollback [ID]",
		Short: "Undo a change on this node, without editing any file",
		Long: `Undo exactly the last change to a file that is no export, or say why that cannot
be done. With an ID from "stillproxy history", use what the files of that change
held before it. The command waits until the kernel has followed.

No file is edited. Other files and health checks go on. The state is degraded
until the rollback ends, also across a restart. It ends with --end, or when the
file, unless it is an export, is saved with new content.`,
		Example: `  stillproxy rollback
  stillproxy rollback --since 10m
  stillproxy rollback 41
  stillproxy rollback --end`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			timed := cmd.Flags().Changed("since")
			switch {
			case timed && request.End, len(args) == 1 && (timed || request.End):
				err = usageError("give only one of ID, --since and --end")
			case timed:
				request.Verb = control.RollbackSince
				request.Since, err = parseAge(since)
				request.Since = max(request.Since, 1) // zero would ask for the last change, however old
			case len(args) == 1:
				request.Change, err = parseChange(args[0])
			}
			if err != nil {
				return err
			}
			answer, err := a.ask(cmd.Context(), request)
			if errors.Is(err, control.ErrNotRunning) {
				return fmt.Errorf(`%w, or put a file back by hand with "stillproxy history --show ID"`, err)
			} else if err != nil {
				return err
			}
			return a.printUndone(answer.Undone, answer.Report)
		},
	}
	cmd.Flags().StringVar(&since, "since", "", "undo all changes by hand of the last `TIME`, such as 10m")
	cmd.Flags().BoolVar(&request.End, "end", false, "go back to what the files hold now")
	return cmd
}

func (a *app) printUndone(undone *control.Undone, report *control.Report) error {
	if len(undone.Files) == 0 {
		a.say("nothing is rolled back")
		return nil
	}
	out, names := screen.New(a.stdout), screen.Some(undone.Files, 5)
	if undone.Change == 0 {
		out.Line("ended the rollback of %s", names)
	} else {
		out.Line("rolled back %s to before change %d", names, undone.Change)
	}
	for _, line := range undone.Changes[:min(len(undone.Changes), shortChange)] {
		out.Line("  %s", line)
	}
	if more := len(undone.Changes) - shortChange; more > 0 {
		out.Line(`  and %d more: see "stillproxy history --all"`, more)
	} else if len(undone.Changes) == 0 {
		out.Line("  no service or setting changed")
	}
	if undone.Change != 0 {
		out.Line(`No file was edited. This lasts until "stillproxy rollback --end", or until the file, unless it is an export, gets new content.`)
	}
	if err := out.Flush(); err != nil {
		return err
	}
	// The problems of other files are not this command's failure.
	own := slices.DeleteFunc(report.Problems, func(p conditions.Condition) bool {
		return p.Kind == conditions.RolledBack || p.Kind == conditions.StaleExport || report.State != control.Failing && !slices.Contains(undone.Files, p.File)
	})
	return a.report(own, nil)
}
