package fleet

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) {
	if directory := os.Getenv(crowdVariable); directory != "" {
		runCrowd(directory, os.Args[1], os.Args[2:])
	}
	labtest.Main(m)
}

func read(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	labtest.Check(t, err)
	return string(data)
}

func example(name string) string { return labtest.Root("examples", "fleet", name) }

// process is a program that runs until the test ends, and logs to a file.
type process struct {
	*lab.Cmd
	log string
}

func start(t testing.TB, h *lab.Host, name string, cmd *lab.Cmd) *process {
	t.Helper()
	p := &process{cmd, h.Path(name + ".log")}
	log, err := os.Create(p.log)
	labtest.Check(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	labtest.Check(t, cmd.Start())
	t.Cleanup(func() {
		if p.kill(); t.Failed() && name != "etcd" {
			t.Logf("%s on %s:\n%s", name, h.Name, read(t, p.log))
		}
	})
	return p
}

func (p *process) kill() {
	if p != nil && p.ProcessState == nil {
		_ = syscall.Kill(-p.Process.Pid, syscall.SIGKILL)
		_ = p.Wait()
	}
}

func awaitText(t testing.TB, path, want string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if text, _ := os.ReadFile(path); !strings.Contains(string(text), want) {
			return fmt.Errorf("no %q in %s:\n%.2000s", want, path, text)
		}
		return nil
	})
}

// master is a member of etcd, which may also publish.
type master struct {
	*lab.Host
	etcd, publisher, nginx *process
}

func (m *master) published() string { return m.Path("www", "services.toml") }

// fleet is some masters, all under TLS.
type fleet struct {
	t            testing.TB
	certificates string
	masters      []*master
	urls         []string // for the pullers
	withNginx    bool     // in the place of the built-in server
}

// address lets a bare host be a master.
func address(h *lab.Host) string {
	if !h.IP.IsValid() {
		return "127.0.0.1"
	}
	return h.IP.String()
}

func makeCertificates(t testing.TB, h *lab.Host, directory string, masters ...string) string {
	labtest.NeedTools(t, "openssl")
	cmd := h.Command("bash", append([]string{example("make-certificates.sh")}, masters...)...)
	cmd.Dir = directory
	labtest.Check(t, cmd.Result().Err)
	return filepath.Join(directory, "certificates")
}

// newFleet starts etcd on the hosts.
func newFleet(t testing.TB, hosts ...*lab.Host) *fleet {
	labtest.NeedTools(t, "etcd", "etcdctl", "timeout")
	var addresses, peers []string
	for _, h := range hosts {
		addresses, peers = append(addresses, address(h)), append(peers, h.Name+"=http://"+address(h)+":2380")
	}
	f := &fleet{t: t, certificates: makeCertificates(t, hosts[0], hosts[0].Path(), addresses...)}
	for _, h := range hosts {
		peer, client := "http://"+address(h)+":2380", "https://"+address(h)+":2379"
		f.masters = append(f.masters, &master{Host: h, etcd: start(t, h, "etcd", h.Command("etcd",
			"--name", h.Name, "--data-dir", h.Path("etcd"), "--initial-cluster", strings.Join(peers, ","),
			"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--listen-client-urls", client, "--advertise-client-urls", client,
			"--listen-metrics-urls", "http://127.0.0.1:2381", "--cert-file", f.file("master.crt"), "--key-file", f.file("master.key")))})
		h.Setenv("ETCDCTL_ENDPOINTS", client)
		h.Setenv("ETCDCTL_CACERT", f.file("ca.crt"))
	}
	return f
}

func (f *fleet) file(name string) string { return filepath.Join(f.certificates, name) }

// write runs commands such as "put KEY VALUE" in one transaction, and returns its revision.
func (f *fleet) write(commands ...string) int64 {
	f.t.Helper()
	var answer struct{ Header struct{ Revision int64 } }
	labtest.Eventually(f.t, func() error {
		cmd := f.masters[len(f.masters)-1].Command("timeout", "10", "etcdctl", "txn", "--interactive=false", "--write-out=json")
		cmd.Stdin = strings.NewReader("\n" + strings.Join(commands, "\n") + "\n\n\n")
		r := cmd.Result()
		if r.Err != nil {
			return r.Err
		}
		return json.Unmarshal([]byte(r.Stdout), &answer)
	})
	return answer.Header.Revision
}

func putService(name, address string) string {
	return fmt.Sprintf("put /registry/services/specs/default/%s %q", name,
		`{"kind":"Service","spec":{"clusterIP":"`+address+`","ports":[{"port":80}]}}`)
}

func putSlice(name string, addresses ...string) string {
	return fmt.Sprintf("put /registry/endpointslices/default/%s %q", name, `{"kind":"EndpointSlice","metadata":{"labels":{"kubernetes.io/service-name":"`+name+
		`"}},"ports":[{"port":8080}],"endpoints":[{"addresses":["`+strings.Join(addresses, `"]},{"addresses":["`)+`"]}]}`)
}

func startPublisher(t testing.TB, m *master, settings ...string) {
	labtest.Check(t, os.MkdirAll(m.Path("path"), 0o700), os.RemoveAll(m.Path("path", "stillproxy")), os.Symlink(labtest.Binary(t), m.Path("path", "stillproxy")))
	args := append([]string{"PATH=" + m.Path("path") + ":" + os.Getenv("PATH"),
		"STILLPROXY_PUBLISH_FILE=" + m.published(), "STILLPROXY_PUBLISH_STATE_DIR=" + m.Path("publish")}, settings...)
	m.publisher = start(t, m.Host, "publisher", m.Command("env", append(args, labtest.Root("packaging", "stillproxy-export"), "--publish")...))
}

// publish starts the publisher with its own server, or with nginx in the example's configuration.
func (f *fleet) publish(m *master) {
	if !f.withNginx {
		startPublisher(f.t, m, "STILLPROXY_PUBLISH_LISTEN=:8008", "STILLPROXY_PUBLISH_CLIENT_CACERT="+f.file("ca.crt"),
			"STILLPROXY_PUBLISH_CERT="+f.file("master.crt"), "STILLPROXY_PUBLISH_KEY="+f.file("master.key"))
		awaitText(f.t, m.published(), "source_revision")
		return
	}
	labtest.NeedTools(f.t, "nginx")
	startPublisher(f.t, m)
	site := strings.NewReplacer("/etc/stillproxy/publish", f.certificates, "/var/www/stillproxy", m.Path("www")).Replace(read(f.t, example("nginx.conf")))
	labtest.Check(f.t, os.WriteFile(m.Path("nginx.conf"), fmt.Appendf(nil,
		"daemon off; master_process off; error_log stderr; pid %s;\nevents { worker_connections 1024; }\nhttp { access_log off;\n%s}\n", m.Path("nginx.pid"), site), 0o600))
	m.nginx = start(f.t, m.Host, "nginx", m.Command("nginx", "-c", m.Path("nginx.conf")))
	awaitText(f.t, m.Path("nginx.pid"), "\n")
	awaitText(f.t, m.published(), "source_revision")
}

func pulled(h *lab.Host) string { return h.Path("pulled", "services.toml") }

func (f *fleet) settings(h *lab.Host) string {
	return strings.Replace(read(f.t, example("settings.toml")), "/var/lib/stillproxy-pull/services.toml", pulled(h), 1)
}

// join starts the puller and the daemon on a node, and returns the puller.
func (f *fleet) join(h *lab.Host) *process {
	labtest.Check(f.t, os.MkdirAll(h.Path("pulled"), 0o755), os.MkdirAll(h.SourceDir(), 0o755), h.WriteSettings(lab.Ranges+f.settings(h)))
	cmd, err := h.StillproxyCommand("pull", "--to", pulled(h), "--cacert", f.file("ca.crt"), "--cert", f.file("node.crt"), "--key", f.file("node.key"))
	labtest.Check(f.t, err)
	cmd.Env = append(cmd.Env, "STILLPROXY_PULL_URLS="+strings.Join(f.urls, " "))
	puller := start(f.t, h, "puller", cmd)
	awaitText(f.t, pulled(h), "source_revision")
	labtest.Start(f.t, h)
	return puller
}

// twoMasters adds two hosts that publish, and a third so that etcd outlives one.
func twoMasters(t testing.TB, l *lab.Lab) *fleet {
	var hosts []*lab.Host
	for i := range byte(3) {
		h, err := l.AddHost(fmt.Sprint("master-", i+1), 11+i)
		labtest.Check(t, err)
		hosts = append(hosts, h)
	}
	f := newFleet(t, hosts...)
	for _, h := range hosts[:2] {
		f.urls = append(f.urls, "https://"+address(h)+":8008/services.toml")
	}
	return f
}

// metric sums the series of etcd's that start with a text.
func (m *master) metric(t testing.TB, start string) (sum float64) {
	text, err := m.Output("curl", "--silent", "--fail", "--noproxy", "*", "http://127.0.0.1:2381/metrics")
	labtest.Check(t, err)
	for line := range strings.Lines(text) {
		if strings.HasPrefix(line, start) {
			var value float64
			_, err := fmt.Sscan(line[strings.LastIndexByte(line, ' '):], &value)
			labtest.Check(t, err)
			sum += value
		}
	}
	return sum
}
