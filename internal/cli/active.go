package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"stillproxy/internal/control"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/resolve"
	"stillproxy/internal/source"
)

// inspectLimit is short, as a daemon answers from its last snapshot whatever it
// is busy with, and these commands are needed most when it hangs.
const inspectLimit = 3 * time.Second

// active is what the kernel should hold.
type active struct {
	dataplane.Input
	options source.Options
	sources *source.Result
	daemon  *control.Report // nil when none runs
	// unanswered tells a daemon that hangs, or has lost its socket, from one that is stopped.
	unanswered error
}

// active reads the sources as a running daemon does, with its flags, last good
// content and health results, so that none of them looks like drift. args, a
// command's SOURCE arguments, are read as they are, and so is a settings file
// that is not the daemon's.
func (a *app) active(ctx context.Context, args []string) active {
	return a.inForceWith(ctx, a.options(args))
}

func (a *app) inForceWith(ctx context.Context, options source.Options) active {
	runDir := a.settings().RunDir
	soon, cancel := context.WithTimeout(ctx, inspectLimit)
	defer cancel()
	answer, err := control.Ask(soon, runDir, control.Request{Verb: control.Inspect})
	if err != nil && errors.Is(soon.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("the daemon did not answer within %s", inspectLimit)
	}
	if err != nil {
		if errors.Is(err, control.ErrNotRunning) {
			err = nil
		} else {
			a.complain("warning: %v; a daemon's flags and health results may look like drift", err)
		}
		result := a.load(ctx, options)
		in := dataplane.InputOf(result)
		a.list("warning", serve(ctx, &in, resolve.Input{}).Conditions(nil))
		return active{Input: in, options: options, sources: result, unanswered: err}
	}
	if !a.configGiven {
		options.ConfigPath = answer.Runtime.ConfigPath
	}
	options.Flags, options.LastGood = answer.Runtime.Flags, len(options.Sources) == 0 && options.AsDest == "" && sameFile(options.ConfigPath, answer.Runtime.ConfigPath)
	result := a.load(ctx, options)
	in := dataplane.InputOf(result)
	serve(ctx, &in, resolve.Input{Answers: resolve.AnswersOf(answer.Runtime.Names), Earlier: answer.Runtime.Earlier})
	in.Failing, in.DNSPort = answer.Runtime.Failing, answer.Runtime.DNSPort
	in.Floating = answer.Runtime.Floating
	in.LastFlannel.Networks = answer.Runtime.FlannelNetworks
	return active{Input: in, options: options, sources: result, daemon: answer.Report}
}

func sameFile(a, b string) bool {
	one, _ := os.Stat(a)
	other, _ := os.Stat(b)
	return a == b || os.SameFile(one, other)
}
