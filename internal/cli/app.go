package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"stillproxy/internal/conditions"
	"stillproxy/internal/config"
	"stillproxy/internal/control"
	"stillproxy/internal/screen"
	"stillproxy/internal/source"
	"stillproxy/route"
	"stillproxy/services/tomlfile"
)

// app is what every command shares.
type app struct {
	stdout, stderr *os.File
	config         string
	configGiven    bool
	json           bool // --json was given
	started        bool // the command line was understood
	lostOutput     error
}

func (a *app) say(format string, args ...any) {
	if _, err := fmt.Fprintf(a.stdout, format+"\n", args...); err != nil {
		a.lostOutput = err
	}
}

func (a *app) complain(format string, args ...any) {
	_, _ = fmt.Fprintf(a.stderr, format+"\n", args...)
}

func (a *app) printJSON(value any) error {
	encoder := json.NewEncoder(a.stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// offerJSON gives the command the flag that show obeys.
func (a *app) offerJSON(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&a.json, "json", false, "print JSON, which is never cut short")
}

// show prints a command's result as JSON, or else for people. It returns errReported unless all is well.
func (a *app) show(result any, well bool, print func(*screen.Screen)) (err error) {
	if a.json {
		err = a.printJSON(result)
	} else {
		out := screen.New(a.stdout)
		print(out)
		err = out.Flush()
	}
	if err == nil && !well {
		return errReported
	}
	return err
}

// options says what to read, given a command's SOURCE arguments.
func (a *app) options(args []string) source.Options {
	config, err := filepath.Abs(a.config)
	if err != nil {
		config = a.config
	}
	return source.Options{ConfigPath: config, ConfigRequired: a.configGiven, Sources: args, Gateways: route.Gateways}
}

// report prints problems and warnings, and returns errReported if there is a problem.
func (a *app) report(problems, warnings []conditions.Condition) error {
	a.list("warning", warnings)
	a.list("error", problems)
	if len(problems) > 0 {
		return errReported
	}
	return nil
}

func (a *app) list(kind string, problems []conditions.Condition) {
	const shown = 100
	for _, p := range problems[:min(len(problems), shown)] {
		a.complain("%s: %v", kind, p)
	}
	if more := len(problems) - shown; more > 0 {
		a.complain("%s: and %d more; \"stillproxy check --json\" lists them all", kind, more)
	}
}

// settings reads the settings file alone, and makes do with a broken one.
func (a *app) settings() *config.Settings {
	path := a.options(nil).ConfigPath
	var text []byte
	if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Size() <= tomlfile.MaxSize {
		text, _ = os.ReadFile(path)
	}
	parsed, _, _ := config.Parse(path, text, nil)
	return parsed
}

// ask sends a request to the daemon, even while the files are broken: that is
// when people need its word most.
func (a *app) ask(ctx context.Context, request control.Request) (control.Answer, error) {
	return control.Ask(ctx, a.settings().RunDir, request)
}

// sourceArgs keeps a script's unset variable from standing for the current directory.
func sourceArgs(_ *cobra.Command, args []string) error {
	if slices.Contains(args, "") {
		return usageError("a SOURCE is empty: name a file or directory")
	}
	return nil
}

// needRoot goes by the capability, as a unit may run with only that.
func needRoot(command string) error {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	if err == nil && sets[0].Effective&(1<<unix.CAP_NET_ADMIN) == 0 {
		return fmt.Errorf("%s needs root (CAP_NET_ADMIN): use sudo", command)
	}
	return nil
}

// orEmpty keeps a list from being null or absent in JSON.
func orEmpty[T any](list []T) []T { return append([]T{}, list...) }
