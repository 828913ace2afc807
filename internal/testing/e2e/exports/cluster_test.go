package exports_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

const canary = "CANARY"

// member is one etcd server on a lab host.
type member struct {
	host    *lab.Host
	initial string
	running *lab.Cmd
}

func url(h *lab.Host, port int) string {
	if !h.IP.IsValid() {
		return fmt.Sprintf("http://127.0.0.1:%d", port)
	}
	return fmt.Sprintf("http://%s:%d", h.IP, port)
}

// startEtcd starts a member on each host, and returns them with their client addresses.
func startEtcd(t *testing.T, hosts ...*lab.Host) (members []*member, endpoints string) {
	t.Helper()
	labtest.NeedTools(t, "etcd", "etcdctl")
	var peers, clients []string
	for _, h := range hosts {
		peers, clients = append(peers, h.Name+"="+url(h, 2380)), append(clients, url(h, 2379))
	}
	for _, h := range hosts {
		m := &member{host: h, initial: strings.Join(peers, ",")}
		m.start(t)
		t.Cleanup(m.kill)
		members = append(members, m)
	}
	return members, strings.Join(clients, ",")
}

func (m *member) start(t *testing.T) {
	t.Helper()
	h := m.host
	m.running = h.Command("etcd", "--name", h.Name, "--data-dir", h.Path("etcd"), "--initial-cluster", m.initial,
		"--listen-peer-urls", url(h, 2380), "--initial-advertise-peer-urls", url(h, 2380),
		"--listen-client-urls", url(h, 2379), "--advertise-client-urls", url(h, 2379))
	labtest.Check(t, m.running.Start())
}

func (m *member) kill() {
	if m.running != nil {
		_ = m.running.Process.Kill()
		_ = m.running.Wait()
		m.running = nil
	}
}

// etcdctl retries until the cluster has a leader.
func etcdctl(t *testing.T, h *lab.Host, endpoints string, args ...string) {
	t.Helper()
	labtest.Eventually(t, func() error { return h.Run("etcdctl", append([]string{"--endpoints", endpoints}, args...)...) })
}

func exportFile(h *lab.Host) string { return filepath.Join(h.SourceDir(), "export.json") }

// exporter returns the script as the timer would run it on the host. Later settings beat earlier ones.
func exporter(t *testing.T, h *lab.Host, settings ...string) *lab.Cmd {
	t.Helper()
	return h.Command("env", exporterArgs(t, h, settings...)...)
}

func exporterArgs(t *testing.T, h *lab.Host, settings ...string) []string {
	t.Helper()
	// The script calls stillproxy by name, and the host has a settings file of its own.
	wrapper := h.Path("exporter", "stillproxy")
	if _, err := os.Stat(wrapper); err != nil {
		labtest.Check(t, os.MkdirAll(filepath.Dir(wrapper), 0o700),
			lab.WriteProgram(wrapper, fmt.Appendf(nil, "#!/bin/sh\nexec '%s' \"$@\" --config '%s'\n", labtest.Binary(t), h.Config())))
	}
	args := append([]string{"PATH=" + filepath.Dir(wrapper) + ":" + os.Getenv("PATH"), "STILLPROXY_EXPORT_FILE=" + exportFile(h)}, settings...)
	return append(args, labtest.Root("packaging", "stillproxy-export"))
}

func contentOf(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	labtest.Check(t, err)
	return string(data)
}

func stat(t *testing.T, path string) os.FileInfo {
	t.Helper()
	info, err := os.Stat(path)
	labtest.Check(t, err)
	return info
}

func expectOnlyTheExport(t *testing.T, h *lab.Host) {
	t.Helper()
	if entries, err := os.ReadDir(h.SourceDir()); err != nil || len(entries) != 1 || entries[0].Name() != "export.json" {
		t.Errorf("the directory holds %v (%v)", entries, err)
	}
}
