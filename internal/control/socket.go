// Package control joins commands to the daemon: the claim that keeps a second
// writer off a network namespace, and the control socket in run_dir, which
// carries one JSON request and one answer for each connection. It also holds
// the daemon's reports, whose JSON field names are a promise to scripts.
package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/config"
	"stillproxy/internal/history"
	"stillproxy/services"
)

const (
	socketName = "control.sock"
	askLimit   = 30 * time.Second
)

// Verb is what a request asks for. An upgraded command may meet the old daemon,
// so verbs and fields are only ever added.
type Verb string

// The verbs.
const (
	Status  Verb = "status"
	Reload  Verb = "reload"
	Inspect Verb = "inspect"
	Drained Verb = "drained"
	// History has the daemon bring its history up to date.
	History  Verb = "history"
	Rollback Verb = "rollback"
	// RollbackSince is a verb of its own, as an old daemon would ignore Since, and undo only the last change.
	RollbackSince Verb = "rollback-since"
)

// Request is a command's question.
type Request struct {
	Verb    Verb           `json:"verb"`
	Force   bool           `json:"force,omitempty"`   // for Reload
	Service *services.Name `json:"service,omitempty"` // for Status
	Machine config.Machine `json:"machine,omitzero"`  // for Drained
	Change  int            `json:"change,omitempty"`  // for Rollback; zero is the last edit
	End     bool           `json:"end,omitempty"`     // for Rollback
	Since   time.Duration  `json:"since,omitempty"`   // for RollbackSince
}

// cancelAtHangUp calls cancel when either side closes the connection.
func cancelAtHangUp(conn net.Conn, cancel func()) {
	_ = conn.SetReadDeadline(time.Time{})
	_, _ = io.Copy(io.Discard, conn)
	// A command that has only finished sending still waits for the answer.
	if _, err := conn.Write(nil); err != nil {
		cancel()
	}
}

// Answer is the daemon's reply.
type Answer struct {
	Error  string  `json:"error,omitempty"`
	Report *Report `json:"report,omitempty"`
	Facts  *Facts  `json:"runtime,omitempty"` // for Inspect
	// Obstacles, for Drained, say why the machine is not.
	Obstacles []string `json:"obstacles,omitempty"`
	StateDir  string   `json:"state_dir,omitempty"` // for History
	// Unsaved, for History, are the entries that the disk does not have yet.
	Unsaved []history.Entry `json:"unsaved,omitempty"`
	Undone  *Undone         `json:"undone,omitempty"` // for Rollback
}

// Undone is what a rollback, or its end, did.
type Undone struct {
	Change  int      `json:"change"` // zero for an end
	Files   []string `json:"files"`
	Changes []string `json:"changes"`
}

// Facts is what shaped the rules beside the files. It is a part of the receipt.
type Facts struct {
	// RunDir is where a daemon keeps its receipt. Releases that keep none leave it empty.
	RunDir     string                  `json:"run_dir"`
	ConfigPath string                  `json:"config_path"`
	Flags      config.Flags            `json:"flags"`
	Failing    services.Failing        `json:"failing"`
	DNSPort    uint16                  `json:"dns_port"`
	Floating   []netip.Addr            `json:"floating,omitempty"`
	Elsewhere  []netip.Addr            `json:"elsewhere,omitempty"`
	Names      map[string][]netip.Addr `json:"names,omitempty"`
	// Earlier holds the endpoints that services keep while their new host names do not resolve.
	Earlier map[services.Name][]services.Endpoint `json:"earlier,omitempty"`
	// FlannelNetworks are the last that the daemon saw in flannel's file.
	FlannelNetworks []netip.Prefix `json:"flannel_networks"`
	// Overlays also has those that were deleted while the daemon ran.
	Overlays map[netip.Prefix]string `json:"overlays,omitempty"`
}

// Serve answers requests on the control socket until stop is called. The context
// of an answer ends with ctx, or with the command that asked.
func (c *Claim) Serve(ctx context.Context, runDir string, answer func(context.Context, Request) Answer) (stop func(), err error) {
	if err := os.MkdirAll(runDir, 0o755); err != nil {
		return nil, fmt.Errorf("making run_dir: %w", err)
	}
	if conn, err := dial(runDir); err == nil {
		_ = conn.Close()
		return nil, fmt.Errorf("another stillproxy uses %s: give each daemon a run_dir and a state_dir of its own", runDir)
	}
	path := filepath.Join(runDir, socketName)
	_ = os.Remove(path)
	var listener *net.UnixListener
	err = inDir(runDir, func(short string) (err error) {
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"})
		return err
	})
	if err == nil {
		listener.SetUnlinkOnClose(false)
		err = os.Chmod(path, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("opening the control socket %s: %w", path, err)
	}
	c.runDir.Store(&runDir)
	go acceptAll(listener, func(conn net.Conn) {
		var request Request
		_ = conn.SetReadDeadline(time.Now().Add(askLimit))
		if json.NewDecoder(io.LimitReader(conn, 1<<16)).Decode(&request) == nil {
			asked, cancel := context.WithCancel(ctx)
			defer cancel()
			go cancelAtHangUp(conn, cancel)
			reply := answer(asked, request)
			_ = conn.SetWriteDeadline(time.Now().Add(askLimit))
			_ = json.NewEncoder(conn).Encode(reply)
		}
	})
	return func() { _, _ = listener.Close(), os.Remove(path) }, nil
}

// Ask sends a request to the daemon in runDir, or else to the one that works on
// this network namespace.
func Ask(ctx context.Context, runDir string, request Request) (Answer, error) {
	var answer Answer
	conn, err := reach(runDir)
	if err != nil {
		return answer, err
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	// A reload takes as long as the files and the kernel do.
	if request.Verb != Reload && request.Verb != Rollback {
		_ = conn.SetDeadline(time.Now().Add(askLimit))
	}
	if err = json.NewEncoder(conn).Encode(request); err == nil {
		err = json.NewDecoder(conn).Decode(&answer)
	}
	if err != nil {
		return answer, fmt.Errorf("the daemon did not answer: %w", err)
	} else if answer.Error != "" {
		return answer, errors.New(answer.Error)
	}
	return answer, nil
}

// ErrNotRunning is Ask's error where no daemon works on this network namespace.
var ErrNotRunning = errors.New("the daemon is not running")

// reach connects to the daemon, or says why it cannot.
func reach(runDir string) (net.Conn, error) {
	conn, err := dial(runDir)
	if err == nil {
		return conn, nil
	}
	holder, other, _ := askHolder()
	if other != "" {
		if conn, err = dial(other); err == nil {
			return conn, nil
		}
		runDir = other
	}
	path := filepath.Join(runDir, socketName)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, fmt.Errorf("only root may ask the daemon (%w): use sudo", fs.ErrPermission)
	case other != "":
		return nil, fmt.Errorf("the daemon (process %d) has lost its socket %s: run \"systemctl restart stillproxy\"", holder, path)
	case holder != 0:
		return nil, fmt.Errorf("stillproxy (process %d) is still reading its files, or is an apply or a cleanup: try again in a moment", holder)
	case os.Geteuid() != 0:
		return nil, fmt.Errorf("%w (no answer at %s), or has another run_dir, which only root can find: use sudo",
			ErrNotRunning, path)
	}
	return nil, fmt.Errorf("%w (no answer at %s): start it with \"systemctl start stillproxy\"", ErrNotRunning, path)
}

func dial(runDir string) (conn net.Conn, err error) {
	err = inDir(runDir, func(short string) (err error) {
		conn, err = net.Dial("unix", short)
		return err
	})
	if err != nil {
		return nil, err
	}
	if _, trusted := peer(conn); !trusted {
		_ = conn.Close()
		return nil, fmt.Errorf("another user has put a socket in %s: let only root write there", runDir)
	}
	return conn, nil
}

// inDir gives use a short name for the socket, as a socket's path may have only 107 bytes.
func inDir(dir string, use func(short string) error) error {
	fd, err := unix.Open(dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", fd, socketName))
}
