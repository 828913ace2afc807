package iptables

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"time"

	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/netfilter"

	"golang.org/x/sys/unix"
)

const (
	baseLimit    = 10 * time.Second
	limitPerRule = 500 * time.Microsecond
	maxDoublings = 4
)

// Runner runs programs within a time limit that grows with the rule set. It is
// for one goroutine. The zero value is ready for use.
type Runner struct {
	// Rules is about how many rules the kernel has or is about to get.
	Rules int

	// Each time-out in a row doubles the limit, so a slow host gets there too.
	timeouts map[string]int
	// busyUntil is when to try a large call in one piece again.
	busyUntil time.Time
}

// manyRules is what to expect where the size of the kernel's rules is not known.
const manyRules = 100_000

// expect raises the time limit to that of so many rules.
func (r *Runner) expect(rules int) { r.Rules = max(r.Rules, rules) }

// bounded waits for work, whose context ends at the limit.
func (r *Runner) bounded(ctx context.Context, program string, work func(context.Context) error) error {
	limit := (baseLimit + time.Duration(r.Rules)*limitPerRule) << min(r.timeouts[program], maxDoublings)
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	backend.KeepAlive(limited)
	switch err := work(limited); {
	case err == nil || limited.Err() == nil:
		delete(r.timeouts, program)
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	}
	if r.timeouts == nil {
		r.timeouts = map[string]int{}
	}
	r.timeouts[program]++
	return fmt.Errorf("%s did not finish within %s, and was ended", program, limit.Round(time.Second))
}

func (r *Runner) run(ctx context.Context, input []byte, output io.Writer, program string, args ...string) error {
	return r.bounded(ctx, program, func(ctx context.Context) error {
		return netfilter.Run(ctx, input, output, program, args...)
	})
}

// call bounds a call of go-iptables, which takes no context, by ending the
// child of the thread that made it.
func (r *Runner) call(ctx context.Context, program string, f func() error) error {
	return r.bounded(ctx, program, func(ctx context.Context) error {
		thread, done := make(chan int, 1), make(chan error, 1)
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			thread <- unix.Gettid()
			done <- f()
		}()
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
			killChildren(fmt.Sprintf("/proc/self/task/%d/children", <-thread))
			return ctx.Err()
		}
	})
}

func killChildren(list string) {
	children, _ := os.ReadFile(list)
	for _, child := range strings.Fields(string(children)) {
		if pid, err := strconv.Atoi(child); err == nil {
			_ = unix.Kill(pid, unix.SIGSTOP)
			killChildren(fmt.Sprintf("/proc/%d/task/%d/children", pid, pid))
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
}

var failedLine = regexp.MustCompile(`line:? (\d+)`)

// withFailedLine quotes the line that iptables-restore gave only the number of.
func withFailedLine(err error, input []byte) error {
	if err == nil {
		return nil
	}
	if found := failedLine.FindStringSubmatch(err.Error()); found != nil {
		number, _ := strconv.Atoi(found[1])
		for line := range bytes.Lines(input) {
			if number--; number == 0 && line[0] == '-' {
				return fmt.Errorf("%w (that line is: %s)", err, bytes.TrimSpace(line))
			}
		}
	}
	return err
}
