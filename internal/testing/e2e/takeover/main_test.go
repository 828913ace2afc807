// Package takeover tests stillproxy in kube-proxy's place: its rules, ports and
// flags, the notices to systemd, and the iptables of CentOS 7.
package takeover

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// shopLab returns a cluster in which node-a has the shop's export, and no daemon yet.
func shopLab(t *testing.T, backend lab.Backend) *lab.Lab {
	l := labtest.New(t, lab.Options{Backend: backend})
	labtest.Check(t, l.NodeA.CopySource(fixtures.Path("shop/kubectl.json")))
	return l
}

// extra is a service that the shop lacks.
func extra(endpoint string) string {
	return fmt.Sprintf(`[services.extra]
cluster_ip = "172.21.9.9"
ports = [{ port = 80, target_port = 8080 }]
endpoints = [%q]
`, endpoint)
}

var extraFlow = lab.TCP("172.21.9.9:80")

// answers returns an error unless a GET from the host has the status, and each piece in its
// header or body.
func answers(from *lab.Host, url string, status int, pieces ...string) error {
	client := http.Client{Timeout: lab.Patience, Transport: &http.Transport{DialContext: from.DialContext, DisableKeepAlives: true}}
	response, err := client.Get("http://" + url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	var text strings.Builder
	_ = response.Header.Write(&text) // a Builder takes everything
	if _, err := io.Copy(&text, response.Body); err != nil {
		return err
	}
	if response.StatusCode != status {
		return fmt.Errorf("%s: got status %d, want %d:\n%s", url, response.StatusCode, status, &text)
	}
	return contains(text.String(), pieces...)
}

func contains(text string, pieces ...string) error {
	for _, piece := range pieces {
		if !strings.Contains(text, piece) {
			return fmt.Errorf("want %q in:\n%s", piece, text)
		}
	}
	return nil
}

// rulesWith returns the host's chains and rules that hold a text, without their counters.
func rulesWith(t *testing.T, h *lab.Host, text string) string {
	var found strings.Builder
	for line := range strings.Lines(labtest.Shell(t, h, "iptables-save; ip6tables-save; nft list tables | sed 's/stillproxy/STILL-table/'")) {
		if strings.HasPrefix(line, ":") {
			line = strings.Fields(line)[0] + "\n"
		}
		if strings.Contains(line, text) {
			found.WriteString(line)
		}
	}
	return found.String()
}
