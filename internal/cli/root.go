// Package cli is the command line: a file for each command. Results go to
// standard output; errors and warnings go to standard error.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"stillproxy/internal/config"
	"stillproxy/internal/version"
)

// The exit statuses beside zero.
const (
	exitFailure = 1
	exitUsage   = 2
)

// exitError ends the program with a status. Without a cause, all has been said.
type exitError struct {
	status int
	cause  error
}

func (e exitError) Error() string {
	if e.cause == nil {
		return fmt.Sprintf("exit status %d", e.status)
	}
	return e.cause.Error()
}

// errReported is a failure that the command has already explained.
var errReported = exitError{status: exitFailure}

func usageError(format string, args ...any) error {
	return exitError{exitUsage, fmt.Errorf(format, args...)}
}

// Main runs the command line, and returns the exit status.
func Main() int {
	a := &app{stdout: os.Stdout, stderr: os.Stderr}
	command, err := rootCommand(a).ExecuteContextC(context.Background())
	if err == nil {
		err = a.lostOutput
	}
	if err == nil {
		return 0
	}
	exit := exitError{exitFailure, err}
	if !errors.As(err, &exit) && !a.started {
		exit = exitError{exitUsage, fmt.Errorf("%w\nRun \"%s --help\" for usage", err, command.CommandPath())}
	}
	if exit.cause != nil {
		a.complain("stillproxy: %v", exit.cause)
	}
	return exit.status
}

func rootCommand(a *app) *cobra.Command {
	root := &cobra.Command{
		Use:   "stillproxy",
		Short: "Kubernetes-style service addresses from files",
		Long: `stillproxy gives a Linux host Kubernetes-style service addresses. It reads services
from TOML files or etcd exports, writes iptables or nftables rules and a route for
the service range, and follows the files as they change. The kernel forwards every
packet, so traffic goes on while the daemon is down.`,
		Example: `  stillproxy check
  stillproxy status
  stillproxy explain 172.21.145.28:5000 --probe`,
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRun: func(cmd *cobra.Command, _ []string) {
			a.started, a.configGiven = true, cmd.Flags().Changed("config")
		},
	}
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	// cobra's own flag needs a template, which makes the linker keep every method of every library.
	wantsVersion, help := root.Flags().BoolP("version", "v", false, "version for stillproxy"), root.HelpFunc()
	root.SetHelpFunc(func(cmd *cobra.Command, args []string) {
		if *wantsVersion && !cmd.Flags().Changed("help") {
			cmd.Println("stillproxy", version.Version)
		} else {
			help(cmd, args)
		}
	})
	// kube-proxy's flags were once spelt with underscores.
	root.SetGlobalNormalizationFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	root.PersistentFlags().StringVar(&a.config, "config", config.DefaultPath, "settings `FILE`")
	root.AddCommand(
		runCommand(a),
		applyCommand(a),
		checkCommand(a),
		renderCommand(a),
		diffCommand(a),
		explainCommand(a),
		traceCommand(a),
		convertCommand(a),
		exportCommand(a),
		pullCommand(a),
		reloadCommand(a),
		statusCommand(a),
		historyCommand(a),
		rollbackCommand(a),
		drainedCommand(a),
		doctorCommand(a),
		nodesCommand(a),
		cleanupCommand(a),
		versionCommand(a),
		manualCommand(a),
	)
	// Left alone, cobra answers an unknown shell or topic with help and status 0.
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "completion":
			cmd.RunE = func(*cobra.Command, []string) error { return usageError("name a shell: bash, zsh, fish or powershell") }
		case "help":
			cmd.Args = func(_ *cobra.Command, args []string) error { _, _, err := root.Find(args); return err }
		}
	}
	return root
}
