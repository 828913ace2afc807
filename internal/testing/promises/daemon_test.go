package promises

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// newHost returns a host with a bridge, and the files of the tour.
func newHost(t *testing.T) *lab.Host {
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, h.AddBridge(lab.Bridge, netip.MustParsePrefix("172.20.10.65/26"), netip.MustParsePrefix("fd00:20:64::65/64")), h.CopyConfig("testdata/tour"))
	return h
}

// addJSON adds the path and type of each value in a document.
func (l lines) addJSON(source, text string) {
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case map[string]any:
			for key, inner := range value {
				walk(path+"."+key, inner)
			}
		case []any:
			l.add("%s list", path)
			for _, inner := range value {
				walk(path+"[]", inner)
			}
		case string, float64, bool:
			l.add("%s %T", path, value)
		}
	}
	var document any
	_ = json.Unmarshal([]byte(text), &document) // its lines are then missed
	walk(source+": ", document)
}

func TestRunningDaemon(t *testing.T) {
	l := labtest.New(t, lab.Options{Backend: lab.NFT})
	h := l.NodeA
	labtest.Check(t, h.CopyConfig("testdata/tour"))
	settings, err := os.ReadFile(h.Config())
	labtest.Check(t, err, os.WriteFile(h.Config(), []byte(strings.Replace(string(settings), "connection_metrics = false", "connection_metrics = true", 1)), 0o600))
	labtest.Start(t, h)
	labtest.Check(t, h.WriteSource("invalid.toml", "[services.invalid]\ncluster_ip = 1\n"))
	h.Stillproxy("reload")

	client := http.Client{Transport: &http.Transport{DialContext: h.DialContext, DisableKeepAlives: true}}
	fields, routes, metrics := lines{}, lines{}, lines{}
	// Some fields come with the first health checks.
	labtest.Eventually(t, func() error {
		for _, command := range []string{
			"check", "status", "status shop/web", "doctor", "nodes 127.0.0.1 127.0.0.1:1",
			"explain shop/web:http --from 172.20.10.66", "explain 172.21.0.20:80 --probe",
		} {
			fields.addJSON(strings.Fields(command)[0], h.Stillproxy(strings.Fields(command+" --json")...).Stdout)
		}
		for _, route := range []string{":10256/healthz", ":10256/livez", ":10256/node", ":10249/metrics", ":10249/proxyMode", ":30444/"} {
			response, err := client.Get("http://" + map[bool]string{false: "127.0.0.1", true: h.IP.String()}[route == ":30444/"] + route)
			if err != nil {
				return err
			}
			body, err := io.ReadAll(response.Body)
			labtest.Check(t, err, response.Body.Close())
			kind, _, _ := strings.Cut(response.Header.Get("Content-Type"), ";")
			routes.add("GET %s %d %s", route, response.StatusCode, kind)
			fields.addJSON(route, string(body))
			metrics.addMetrics(string(body))
		}
		if renewing() && !fields["status: .services[].endpoints[].last_error string"] {
			return errors.New("no health check has failed yet")
		}
		return errors.Join(keeps(t, "json.txt", fields, fields.has), keeps(t, "http.txt", routes, routes.has), keeps(t, "metrics.txt", metrics, metrics.has))
	})
	if routes := labtest.Shell(t, h, "ip route show proto 115"); !strings.Contains(routes, lab.ServiceRange.String()) {
		t.Errorf("the service range has no route of protocol 115: %q", routes)
	}
}

// addMetrics adds the type and labels of each metric, but for those of Go's library.
func (l lines) addMetrics(text string) {
	for line := range strings.Lines(text) {
		if declared, ok := strings.CutPrefix(strings.TrimSpace(line), "# TYPE "); ok && strings.Contains(declared, "proxy_") {
			l[declared] = true
		} else if name, labels, ok := strings.Cut(line, "{"); ok && strings.Contains(name, "proxy_") && line[0] != '#' {
			for _, label := range matches(`(\w+)="[^"]*"`, labels) {
				l.add("%s label %s", name, label)
			}
		}
	}
}
