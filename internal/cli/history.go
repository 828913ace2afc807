package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"stillproxy/internal/control"
	"stillproxy/internal/history"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// shortChange is how many lines of one change are shown.
const shortChange = 20

func historyCommand(a *app) *cobra.Command {
	var (
		asJSON, all bool
		since, show string
	)
	cmd := &cobra.Command{
		Use:   "history [SERVICE]",
		Short: "List what changed on this node, with old and new values",
		Long: `List the numbered changes on this node, newest last: to services and settings,
saves that were rejected or blocked, health results, and moves of floating
addresses. It also works while the daemon is down.

--show prints what the files of a change held before it, to put back by hand.`,
		Example: `  stillproxy history --since 1h
  stillproxy history shop/web
  stillproxy history --show 41 >web.toml`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeServices,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			defer func() {
				if errors.Is(err, fs.ErrPermission) {
					err = fmt.Errorf("only root may read the history (%w): use sudo", err)
				}
			}()
			if cmd.Flags().Changed("show") {
				if len(args) > 0 || asJSON || since != "" {
					return usageError("--show takes no SERVICE, --since or --json")
				}
				return a.showEarlier(cmd.Context(), show)
			}
			age := time.Duration(math.MaxInt64)
			if since != "" {
				if age, err = parseAge(since); err != nil {
					return err
				}
			}
			entries, err := history.Read(a.historyPlace(cmd.Context()))
			if err != nil {
				return err
			}
			entries = slices.DeleteFunc(entries, func(e history.Entry) bool { return time.Since(e.Time) > age })
			if len(args) == 1 {
				name, err := services.ParseName(strings.ToLower(strings.TrimSpace(args[0])))
				if err != nil {
					return usageError("%w", err)
				}
				entries = entriesAbout(entries, name.String())
			}
			if asJSON {
				return a.printJSON(entries)
			}
			out, limit := screen.New(a.stdout), shortChange
			if all {
				limit = math.MaxInt
			}
			for _, e := range entries {
				printEntry(out, e, limit)
			}
			if len(entries) == 0 {
				out.Line("no such change is recorded")
			}
			return out.Flush()
		},
	}
	cmd.Flags().StringVar(&since, "since", "", "only the changes of the last `TIME`, such as 30m, 1h or 7d")
	cmd.Flags().StringVar(&show, "show", "", "print what the files held before change `ID`")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON, which is never cut short")
	cmd.Flags().BoolVar(&all, "all", false, "list every value of a large change")
	return cmd
}

// entriesAbout returns the entries that may concern a service, with only its changes.
func entriesAbout(entries []history.Entry, service string) []history.Entry {
	about := []history.Entry{}
	for _, e := range entries {
		e.Changes = slices.DeleteFunc(e.Changes, func(d services.Difference) bool { return d.Service != service })
		if len(e.Changes)+e.MoreChanges > 0 || slices.Contains(e.Services, service) {
			about = append(about, e)
		}
	}
	return about
}

var entryStyles = map[history.Kind]screen.Style{
	history.Rejected: screen.Bad,
	history.Blocked:  screen.Bad,
	history.Rollback: screen.Warn,
}

// printEntry shows an entry with at most limit of its changes.
func printEntry(out *screen.Screen, e history.Entry, limit int) {
	files := screen.Some(e.Files, len(e.Files))
	if e.MoreFiles > 0 {
		files += fmt.Sprintf(" and %d more", e.MoreFiles)
	}
	table := out.Table()
	table.Row(
		screen.Bold.Of(fmt.Sprintf("%-5d", e.ID)),
		e.Time.Local().Format(time.DateTime),
		entryStyles[e.Kind].Of(fmt.Sprintf("%-8s", e.Kind)),
		files)
	table.Print()
	line := func(text any) { out.Line("       %s", text) }
	if e.Message != "" {
		line(e.Message)
	} else if len(e.Changes)+e.MoreChanges == 0 {
		line(screen.Dim.Of("no service or setting changed"))
	}
	for _, d := range e.Changes[:min(len(e.Changes), limit)] {
		if e.Kind == history.Moved || e.Kind == history.Resolved {
			line(d)
		} else {
			line(d.Line())
		}
	}
	if more := len(e.Changes) - limit; more > 0 {
		line(screen.Dim.Of(fmt.Sprintf("and %d more; --all lists them", more)))
	}
	if e.MoreChanges > 0 {
		line(screen.Dim.Of(fmt.Sprintf("and %d more that were not kept", e.MoreChanges)))
	}
}

func parseAge(text string) (time.Duration, error) {
	age, err := time.ParseDuration(text)
	if days, isDays := strings.CutSuffix(text, "d"); isDays {
		age, err = time.ParseDuration(days + "h")
		age = 24 * min(age, math.MaxInt64/24)
	}
	if err != nil || age < 0 {
		return 0, usageError("--since %q is not a length of time: write one such as 30m, 1h or 7d", text)
	}
	return age, nil
}

func parseChange(text string) (int, error) {
	id, err := strconv.Atoi(text)
	if err != nil || id < 1 {
		return 0, usageError(`%q is not the number of a change: "stillproxy history" lists them`, text)
	}
	return id, nil
}

// historyPlace has a running daemon save its history, and say where that is and what it could not save.
func (a *app) historyPlace(ctx context.Context) (stateDir string, unsaved []history.Entry) {
	ctx, cancel := context.WithTimeout(ctx, inspectLimit)
	defer cancel()
	if answer, err := a.ask(ctx, control.Request{Verb: control.History}); err == nil {
		return answer.StateDir, answer.Unsaved
	}
	return a.settings().StateDir, nil
}

func (a *app) showEarlier(ctx context.Context, change string) error {
	id, err := parseChange(change)
	if err != nil {
		return err
	}
	stateDir, _ := a.historyPlace(ctx)
	versions, err := history.Earlier(stateDir, id)
	if err != nil {
		return err
	}
	return history.Show(a.stdout, versions)
}
