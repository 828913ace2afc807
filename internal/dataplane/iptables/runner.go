package iptables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	baseLimit    = 10 * time.Second
	limitPerRule = 500 * time.Microsecond
	maxDoublings = 4
)

var errHung = errors.New("did not finish")

// Runner runs programs within a time limit that grows with the rule set. It is
// for one goroutine. The zero value is ready for use.
type Runner struct {
	// Alive, if set, is called often while a program is within its limit.
	Alive func()
	// Rules is about how many rules the kernel has or is about to get.
	Rules int
	// Checked, if set, is called from another goroutine when a Kernel has read its rules back.
	Checked func()
	// Totals, if set, is told the counters of the chains that are rewritten.
	Totals *Totals

	// Each time-out in a row doubles the limit, so a slow host gets there too.
	timeouts map[string]int
	// busyUntil is when to try a large call in one piece again.
	busyUntil time.Time
	witness   witness
}

// Close frees what its Kernels shared.
func (r *Runner) Close() {
	if r.witness != nil {
		r.witness.close()
	}
}

// bounded waits for work, whose context ends at the limit.
func (r *Runner) bounded(ctx context.Context, program string, work func(context.Context) error) error {
	limit := (baseLimit + time.Duration(r.Rules)*limitPerRule) << min(r.timeouts[program], maxDoublings)
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- work(limited) }()
	pulse := time.NewTicker(250 * time.Millisecond)
	defer pulse.Stop()
	for {
		select {
		case <-pulse.C:
			if r.Alive != nil && limited.Err() == nil {
				r.Alive()
			}
		case err := <-done:
			switch {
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
			return fmt.Errorf("%s %w within %s, and was ended", program, errHung, limit.Round(time.Second))
		}
	}
}

func (r *Runner) run(ctx context.Context, input []byte, output io.Writer, program string, args ...string) error {
	return r.bounded(ctx, program, func(ctx context.Context) error {
		cmd := exec.CommandContext(ctx, program, args...)
		var complaint bytes.Buffer
		cmd.Stdout, cmd.Stderr = output, &complaint
		if input != nil {
			cmd.Stdin = bytes.NewReader(input)
		}
		// An orphan could hold the lock, or write over what the next daemon does.
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
		cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
		cmd.WaitDelay = time.Second
		// Pdeathsig fires when the thread ends, not the process.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
			return fmt.Errorf("%s failed: %w%s", program, err, brief(complaint.String()))
		}
		return nil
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

// brief puts what a program said on one short line.
func brief(complaint string) string {
	if words := strings.Fields(complaint); len(words) > 0 {
		return fmt.Sprintf(": %.400s", strings.Join(words, " "))
	}
	return ""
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
