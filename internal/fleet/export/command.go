package export

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"stillproxy/services/export"
	"stillproxy/services/kube"
)

// limited returns the context for one whole export.
func (e *Exporter) limited(ctx context.Context) (context.Context, context.CancelFunc) {
	late := fmt.Errorf("it was not done within %g s (STILLPROXY_EXPORT_TIMEOUT)", e.timeout.Seconds())
	return context.WithTimeoutCause(ctx, e.timeout, late)
}

// run runs the command. An error has what it said.
func (e *Exporter) run(ctx context.Context, out io.Writer, args ...string) error {
	var said bytes.Buffer
	cmd := exec.CommandContext(ctx, e.command[0], slices.Concat(e.command[1:], args)...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = out, &said, 2*time.Second
	cmd.Env = append(os.Environ(), "ETCDCTL_API=3")
	// The command may be a script, whose children must end with it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	if err := cmd.Run(); err != nil {
		return cmp.Or(context.Cause(ctx), fmt.Errorf("%.2000s", cmp.Or(strings.TrimSpace(said.String()), err.Error())))
	}
	return nil
}

// fetch has the command write an export into an empty file.
func (e *Exporter) fetch(ctx context.Context, f *os.File) error {
	get := e.getKeys
	if e.from == "kubectl" {
		get = e.getObjects
	}
	if err := get(ctx, f); err != nil {
		return err
	}
	end := make([]byte, 2)
	size, err := f.Seek(0, io.SeekEnd)
	_, _ = f.ReadAt(end, size-2) // whoever reads the export refuses one that is too short
	if string(end) == "}\n" && (e.resources == "" || strings.Contains(strings.ToLower(e.resources), "endpoint")) {
		_, err = f.WriteAt([]byte(export.WholeMark), size-2)
	}
	return err
}

func (e *Exporter) getObjects(ctx context.Context, f *os.File) error {
	const usual = "services,endpointslices,nodes"
	get := func(resources string) error {
		return e.run(ctx, f, "get", resources, "--all-namespaces", "--output=json")
	}
	err := get(cmp.Or(e.resources, usual+",servicecidrs"))
	if err == nil || e.resources != "" {
		return err
	}
	// After any other failure, an export without the ranges would lose services.
	if !regexp.MustCompile(`resource type "servicecidrs"|servicecidrs[^ ]* is forbidden`).MatchString(err.Error()) {
		return err
	}
	return cmp.Or(empty(f), get(usual))
}

// getKeys is list for a command that stands for etcdctl.
func (e *Exporter) getKeys(ctx context.Context, f *os.File) error {
	get := []string{"get", "--write-out=json"}
	// etcdctl's own limit of 5 s is short for a large cluster, and it refuses to be told twice.
	if os.Getenv("ETCDCTL_COMMAND_TIMEOUT") == "" && !strings.Contains(strings.Join(e.command, " "), "--command-timeout") {
		get = append(get, "--command-timeout="+e.timeout.String())
	}
	for i, s := range e.spans() {
		if err := e.run(ctx, f, append(get, "--", s.from, s.to)...); err != nil {
			return err
		}
		if i == 0 {
			var first struct{ Header struct{ Revision int64 } }
			if json.NewDecoder(io.NewSectionReader(f, 0, 1<<62)).Decode(&first) != nil || first.Header.Revision == 0 {
				return errors.New("the command's answer names no revision: use etcdctl 3.2 or later")
			}
			get = append(get, fmt.Sprint("--rev=", first.Header.Revision))
		}
	}
	return nil
}

// poll sends an export after each interval, until one fails.
func (e *Exporter) poll(ctx context.Context, _ int, updates chan<- update) error {
	for {
		began := time.Now()
		u, err := e.pollOnce(ctx)
		if err != nil {
			return err
		}
		send(ctx, updates, u)
		if !pause(ctx, e.interval-time.Since(began)) {
			return ctx.Err()
		}
	}
}

func (e *Exporter) pollOnce(ctx context.Context) (u update, err error) {
	ctx, cancel := e.limited(ctx)
	defer cancel()
	if e.from == "kubectl" {
		if u.revision, err = e.serverRevision(ctx); err != nil {
			return u, err
		}
	}
	f, err := os.CreateTemp(e.stateDir, ".export-")
	if err != nil {
		return u, err
	}
	defer f.Close()
	if err := cmp.Or(os.Remove(f.Name()), e.fetch(ctx, f)); err != nil {
		return u, err
	}
	if u.objects, _, err = export.Read(ctx, f, kube.Request{File: e.from}); err == nil {
		u.origin, u.revision = e.command[0], cmp.Or(u.revision, u.objects.Revision)
	}
	return u, err
}

// serverRevision asks for a list, as that names etcd's revision, which kubectl's own output leaves out.
func (e *Exporter) serverRevision(ctx context.Context) (int64, error) {
	var answer bytes.Buffer
	if err := e.run(ctx, &answer, "get", "--raw", "/api/v1/services?limit=1"); err != nil {
		return 0, err
	}
	var list struct {
		Metadata struct {
			ResourceVersion int64 `json:",string"`
		}
	}
	if json.Unmarshal(answer.Bytes(), &list) != nil || list.Metadata.ResourceVersion <= 0 {
		return 0, errors.New("the API server's list names no resourceVersion")
	}
	return list.Metadata.ResourceVersion, nil
}
