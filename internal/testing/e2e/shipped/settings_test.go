package shipped

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func packaged(t *testing.T, name string) string {
	text, err := os.ReadFile(labtest.Root("packaging", name))
	labtest.Check(t, err)
	return string(text)
}

// uncomment turns on the lines that begin with what the pattern matches.
func uncomment(text, pattern string) string {
	return regexp.MustCompile(`(?m)^#(`+pattern+`)`).ReplaceAllString(text, "$1")
}

func startOK(t *testing.T, h *lab.Host, settings string) {
	t.Helper()
	labtest.Check(t, h.WriteSettings(settings))
	labtest.Stillproxy(t, h, "check")
	_, err := labtest.Start(t, h).WaitState("ok")
	labtest.Check(t, err)
}

func TestSettingsStartAsTheyAre(t *testing.T) {
	startOK(t, labtest.NewHost(t, lab.NFT), packaged(t, "stillproxy.toml"))
}

func TestSettingsServeACluster(t *testing.T) {
	settings := uncomment(packaged(t, "stillproxy.toml"), `\w+_cidr`)
	settings = strings.NewReplacer("10.96.0.0/12", lab.ServiceRange.String(), "10.244.0.0/16", lab.PodRange.String()).Replace(settings)
	l := labtest.New(t, lab.Options{Backend: lab.NFT})
	labtest.Check(t, l.NodeA.WriteSource("export.yaml", `
kind: List
apiVersion: v1
items:
- {apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: 172.21.1.1, ports: [{port: 80}]}}
- {apiVersion: v1, kind: Endpoints, metadata: {name: web}, subsets: [{addresses: [{ip: 172.20.10.130}], ports: [{port: 8080}]}]}
`))
	startOK(t, l.NodeA, settings)
	labtest.Expect(t, l.A1, lab.TCP("172.21.1.1:80"), "b1:8080/kept")
}

func TestSettingsServeThreeServers(t *testing.T) {
	settings := uncomment(packaged(t, "stillproxy.toml"), `\[|addresses|peers|key_file|external_ips|ports|endpoints`)
	settings = strings.ReplaceAll(settings, "192.168.1.", "10.62.66.")
	labtest.EachBackend(t, func(t *testing.T, backend lab.Backend) {
		l := labtest.New(t, lab.Options{Backend: backend})
		var servers []*lab.Host
		for i, name := range []string{"s1", "s2", "s3"} {
			server, err := l.AddHost(name, byte(11+i))
			labtest.Check(t, err)
			labtest.Check(t, server.WriteKey("the same secret on each of the three"))
			servers = append(servers, server)
		}
		for _, server := range servers {
			startOK(t, server, settings)
		}
		labtest.Await(t, l.Outside, lab.TCP("10.62.66.100:80"), "s1 s2 s3")
		if status := labtest.Stillproxy(t, servers[0], "status"); strings.Contains(status, "service_cidr") {
			t.Errorf("servers with no cluster are asked for a service range:\n%s", status)
		}
	})
}
