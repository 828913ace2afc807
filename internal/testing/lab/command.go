package lab

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// Cmd is a program to run inside a host. It dies with the host and with this process.
// Its fields mean what those of exec.Cmd do, which it hides so that nothing starts it outside.
type Cmd struct {
	Dir    string
	Env    []string
	Stdin  io.Reader
	Stdout io.Writer
	Stderr io.Writer

	Process      *os.Process      // once started
	ProcessState *os.ProcessState // once waited for

	host *Host
	args []string
	cmd  *exec.Cmd
}

// Command prepares a program, which is looked for on the host's PATH.
func (h *Host) Command(name string, args ...string) *Cmd {
	return &Cmd{host: h, args: append([]string{name}, args...), Env: append(os.Environ(), h.Env()...)}
}

// Start starts the program, in a process group of its own.
func (c *Cmd) Start() error {
	h := c.host
	path, err := lookPath(c.args[0], h.searchPath())
	if err != nil {
		return err
	}
	c.cmd = &exec.Cmd{
		Path: path, Args: c.args, Dir: c.Dir, Env: c.Env,
		Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true},
		WaitDelay:   10 * time.Second, // A grandchild may keep the pipes open.
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.children == nil {
		return errClosed
	}
	if err := h.ns.onResident(c.cmd.Start); err != nil {
		return err
	}
	c.Process = c.cmd.Process
	h.children[c] = struct{}{}
	return nil
}

// Wait waits for a started program to end.
func (c *Cmd) Wait() error {
	err := c.cmd.Wait()
	c.ProcessState = c.cmd.ProcessState
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	delete(c.host.children, c)
	return err
}

// Run starts the program and waits for it.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}

// Result is what a program printed, and how it ended.
type Result struct {
	Stdout, Stderr string
	Code           int   // the exit status; -1 if it did not start or was killed
	Err            error // nil for status 0; else it names the command and quotes its output
}

// Result runs the program and collects its output.
func (c *Cmd) Result() Result {
	var stdout, stderr bytes.Buffer
	c.Stdout, c.Stderr = &stdout, &stderr
	err := c.Run()
	if err != nil {
		err = fmt.Errorf("%s: %s: %w\n%s%s", c.host.Name, strings.Join(c.args, " "), err, &stderr, &stdout)
	}
	return Result{Stdout: stdout.String(), Stderr: stderr.String(), Code: c.ProcessState.ExitCode(), Err: err}
}

// Output runs a program inside the host and returns its standard output.
func (h *Host) Output(name string, args ...string) (string, error) {
	result := h.Command(name, args...).Result()
	return result.Stdout, result.Err
}

// Run runs a program inside the host.
func (h *Host) Run(name string, args ...string) error {
	return h.Command(name, args...).Result().Err
}

// Shell runs a script inside the host, up to its first failing line, and returns its output.
func (h *Host) Shell(script string) (string, error) { return h.Output("sh", "-ec", script) }

// Feed runs a program, such as iptables-restore, with text as its standard input.
func (h *Host) Feed(input, name string, args ...string) error {
	cmd := h.Command(name, args...)
	cmd.Stdin = strings.NewReader(input)
	return cmd.Result().Err
}

// PID returns the ID of an idle process inside the host, as a container would have.
func (h *Host) PID() (int, error) { return h.pid() }

func (h *Host) startSleeper() (int, error) {
	cmd := h.Command("sleep", "infinity")
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() { _ = cmd.Wait() }() // It ends only by being killed.
	return cmd.Process.Pid, nil
}

// killChildren ends whole process groups, so that a hanging wrapper script goes with its daemon.
func (h *Host) killChildren() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for c := range h.children {
		_ = syscall.Kill(-c.Process.Pid, syscall.SIGKILL) // It may just have ended.
	}
	h.children = nil
}
