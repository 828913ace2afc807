package lab

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Daemon is one "stillproxy run" inside a host.
type Daemon struct {
	host *Host
	cmd  *Cmd
	log  string
	done chan struct{}
	err  error // how it ended, once done is closed

	mu            sync.Mutex
	notifications []string
}

// StartDaemon starts "stillproxy run" with further flags, and waits until it reports ready.
func (h *Host) StartDaemon(flags ...string) (*Daemon, error) {
	d, err := h.LaunchDaemon(flags...)
	if err != nil {
		return nil, err
	}
	return d, d.WaitReady()
}

// LaunchDaemon is StartDaemon without the wait.
func (h *Host) LaunchDaemon(flags ...string) (*Daemon, error) {
	cmd, err := h.StillproxyCommand(append([]string{"run"}, flags...)...)
	if err != nil {
		return nil, err
	}
	log, err := os.CreateTemp(h.dir, "daemon-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	socket := &net.UnixAddr{Net: "unixgram", Name: strings.TrimSuffix(log.Name(), ".log") + ".sock"}
	notify, err := net.ListenUnixgram(socket.Net, socket)
	if err != nil {
		return nil, err
	}
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+socket.Name)
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, notify.Close())
	}
	d := &Daemon{host: h, cmd: cmd, log: log.Name(), done: make(chan struct{})}
	go d.listen(notify)
	go func() {
		d.err = cmd.Wait()
		notify.Close()
		close(d.done)
	}()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.daemons = append(h.daemons, d)
	return d, nil
}

// Daemons returns every daemon that was started on the host, oldest first.
func (h *Host) Daemons() []*Daemon {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.daemons)
}

// Daemon returns the daemon that was started last on the host.
func (h *Host) Daemon() *Daemon {
	all := h.Daemons()
	return all[len(all)-1]
}

// SystemIs sets what "systemctl is-system-running" prints on the host, such as "running" or "stopping".
func (h *Host) SystemIs(state string) error {
	script := fmt.Sprintf("#!/bin/sh\n[ \"$1\" = is-system-running ] && echo %s && [ %[1]s = running ]\n", state)
	return WriteProgram(h.Path("bin", "systemctl"), []byte(script))
}

// WriteKey replaces announce.key, beside the settings file.
func (h *Host) WriteKey(text string) error {
	return replaceFile(h.Path("announce.key"), []byte(text+"\n"), 0o600)
}

func (d *Daemon) listen(socket *net.UnixConn) {
	message := make([]byte, 64<<10)
	for {
		n, err := socket.Read(message)
		if err != nil {
			return
		}
		d.mu.Lock()
		d.notifications = append(d.notifications, strings.Split(strings.TrimSpace(string(message[:n])), "\n")...)
		d.mu.Unlock()
	}
}

// Notifications returns the lines that systemd would have got so far, such as "READY=1".
func (d *Daemon) Notifications() []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.notifications)
}

// Log returns all that the daemon has printed so far.
func (d *Daemon) Log() string {
	text, err := os.ReadFile(d.log)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// PID returns the daemon's process ID.
func (d *Daemon) PID() int { return d.cmd.Process.Pid }

// Done is closed when the daemon has ended.
func (d *Daemon) Done() <-chan struct{} { return d.done }

// Signal sends the daemon a signal.
func (d *Daemon) Signal(signal os.Signal) error { return d.cmd.Process.Signal(signal) }

// Kill is kill -9, of the daemon alone, and waits for its end.
func (d *Daemon) Kill() {
	_ = d.Signal(syscall.SIGKILL) // It may have ended already.
	<-d.done
}

// Stop sends SIGTERM. It returns an error unless the daemon then exits with status 0.
func (d *Daemon) Stop() error {
	if err := d.Signal(syscall.SIGTERM); err != nil {
		return d.explain(err)
	}
	return d.Wait()
}

// Wait waits for the daemon to end. It returns an error unless the exit status is 0.
func (d *Daemon) Wait() error {
	select {
	case <-d.done:
		return d.explain(d.err)
	case <-time.After(Patience):
		return d.explain(errors.New("it does not end"))
	}
}

// WaitReady waits until the daemon tells systemd that its rules are in.
func (d *Daemon) WaitReady() error {
	return d.await(func() error {
		if !slices.Contains(d.Notifications(), "READY=1") {
			return errors.New("it has not reported ready")
		}
		return nil
	})
}

// WaitLog waits until the log holds a text.
func (d *Daemon) WaitLog(text string) error {
	return d.await(func() error {
		if !strings.Contains(d.Log(), text) {
			return fmt.Errorf("it has not logged %q", text)
		}
		return nil
	})
}

// WaitState waits until "stillproxy status" gives a state such as "ok" or "degraded".
func (d *Daemon) WaitState(state string) (status Status, err error) {
	err = d.await(func() (err error) {
		if status, err = d.host.Status(); err == nil && status.State != state {
			err = fmt.Errorf("its state is %s, not %s (problems: %+v)", status.State, state, status.Problems)
		}
		return err
	})
	return status, err
}

func (d *Daemon) await(check func() error) error { return d.explain(await(d.done, check)) }

// explain adds the end of the log to an error.
func (d *Daemon) explain(err error) error {
	if err == nil {
		return nil
	}
	log := d.Log()
	return fmt.Errorf("the daemon on %s: %w; its log ends:\n%s", d.host.Name, err, log[max(0, len(log)-2000):])
}
