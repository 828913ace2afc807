package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// cniNode returns a plain host of the LAN, with no setting but built-in DNS.
func cniNode(t *testing.T, backend lab.Backend) (*lab.Lab, *lab.Host) {
	l := labtest.New(t, lab.Options{Backend: backend})
	h, err := l.AddHost("runtime", 60)
	labtest.Check(t, err, h.WriteSettings("service_cidr = \"172.21.0.0/16\"\n[dns]\naddress = \"172.21.0.10\"\nupstream = \"10.62.66.1\"\n"),
		h.WriteSource("app.toml", `[services.app]
			cluster_ip = "172.21.1.1"
			ports = [{ port = 80, target_port = 8080, node_port = 30080 }]
			external_traffic_policy = "Local"
			endpoints = "10.88.0.2"`))
	return l, h
}

// cniAdd runs one of the real plug-ins for a container, and returns its result.
func cniAdd(t *testing.T, h, container *lab.Host, plugin, keys string) string {
	t.Helper()
	found, _ := filepath.Glob("/usr/lib*/cni/" + plugin)
	if len(found) == 0 {
		labtest.Need(t, fmt.Errorf("containernetworking-plugins: %w", os.ErrNotExist))
	}
	pid, err := container.PID()
	config := h.Path("cni.json")
	labtest.Check(t, err, os.WriteFile(config, fmt.Appendf(nil, `{"cniVersion": "0.4.0", "name": "podman", "type": %q, %s}`, plugin, keys), 0o644))
	return labtest.Shell(t, h, fmt.Sprintf("CNI_COMMAND=ADD CNI_CONTAINERID=%s CNI_NETNS=/proc/%d/ns/net CNI_IFNAME=eth0 CNI_PATH=%s %s <%q",
		container.Name, pid, filepath.Dir(found[0]), found[0], config))
}

func addContainer(t *testing.T, h *lab.Host, name, plugin, bridge string) (container *lab.Host, result string) {
	container, err := lab.NewHost(name, lab.Options{Backend: h.Backend})
	labtest.Check(t, err)
	t.Cleanup(func() { labtest.Check(t, container.Close()) })
	result = cniAdd(t, h, container, plugin, fmt.Sprintf(`"bridge": %q, "isGateway": true, "ipMasq": true,
		"ipam": {"type": "host-local", "dataDir": %q, "subnet": "10.88.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}`, bridge, h.Path("ipam")))
	labtest.Check(t, container.Echo.Serve(8080))
	return container, result
}

// expectContainersServed tries a Local node port, a hairpin, a neighbour and built-in DNS.
func expectContainersServed(t *testing.T, l *lab.Lab, one, two *lab.Host) {
	t.Helper()
	labtest.Await(t, l.Outside, lab.TCP("10.62.66.60:30080"), "one:8080/kept")
	labtest.Await(t, one, lab.TCP("172.21.1.1:80"), "one")
	labtest.Await(t, two, lab.TCP("172.21.1.1:80"), "one")
	labtest.Eventually(t, func() error {
		return two.Do(func() error {
			reply, err := dns.Exchange(new(dns.Msg).SetQuestion("app.default.svc.cluster.local.", dns.TypeA), "172.21.0.10:53")
			if err == nil && !strings.Contains(reply.String(), "172.21.1.1") {
				err = fmt.Errorf("the reply is %s", reply)
			}
			return err
		})
	})
}

func TestContainersOfCNIPluginsNeedNoSetting(t *testing.T) {
	t.Parallel()
	for name, plugin := range map[string]string{"cni-podman0": "bridge", "beside docker0": "bridge", "ptp": "ptp"} {
		t.Run(name, func(t *testing.T) {
			labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
				l, h := cniNode(t, backend)
				if name == "beside docker0" {
					labtest.Shell(t, h, "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0")
				}
				labtest.Start(t, h)
				one, _ := addContainer(t, h, "one", plugin, "cni-podman0")
				two, _ := addContainer(t, h, "two", plugin, "cni-podman0")
				expectContainersServed(t, l, one, two)
				labtest.Stillproxy(t, h, "reload")
				if notes := expectSound(t, h).Notes; len(notes) > 0 {
					t.Errorf("a sound host has the notes %+v", notes)
				}
			})
		})
	}
}

func TestBridgeOfAnyOtherNameIsNamed(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, h := cniNode(t, backend)
		one, _ := addContainer(t, h, "one", "bridge", "mynet0")
		two, _ := addContainer(t, h, "two", "bridge", "mynet0")
		labtest.Start(t, h)
		expectBroken(t, l.Outside, lab.TCP("10.62.66.60:30080"))
		expectNamed(t, h, "endpoints are on the bridge mynet0")
		expectContainersServed(t, l, one, two)
	})
}

func TestNodePortOnAPortmapHostPort(t *testing.T) {
	t.Parallel()
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l, h := cniNode(t, backend)
		addContainer(t, h, "one", "bridge", "cni-podman0")
		two, result := addContainer(t, h, "two", "bridge", "cni-podman0")
		labtest.Start(t, h)
		cniAdd(t, h, two, "portmap", `"runtimeConfig": {"portMappings": [{"hostPort": 30080, "containerPort": 8080, "protocol": "tcp"}]}, "prevResult": `+result)
		expectNamed(t, h, "30080/tcp belongs both to default/app", "CNI-HOSTPORT-DNAT", `id: "two"`, "10.88.0.3:8080")
		labtest.Expect(t, l.Outside, lab.TCP("10.62.66.60:30080"), "two")
		labtest.Expect(t, l.Outside, lab.TCP("10.62.66.60:30000"), "one")
	})
}
