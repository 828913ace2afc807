package netfilter

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Run runs a program such as iptables-restore or nft. When ctx ends, so do the
// program and its children. An error quotes what the program complained of.
func Run(ctx context.Context, input []byte, output io.Writer, program string, args ...string) error {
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
	err := cmd.Run()
	if err == nil || errors.Is(err, exec.ErrWaitDelay) {
		return nil
	}
	if words := strings.Fields(complaint.String()); len(words) > 0 {
		err = fmt.Errorf("%w: %.400s", err, strings.Join(words, " "))
	}
	return fmt.Errorf("%s failed: %w", program, err)
}

// Output returns what a program prints within a time limit. With an error it returns nothing.
func Output(ctx context.Context, limit time.Duration, program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var output bytes.Buffer
	if err := Run(ctx, nil, &output, program, args...); err != nil {
		return nil, err
	}
	return output.Bytes(), nil
}
