package shipped

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

type dashboard struct {
	Templating struct {
		List []struct{ Type, Name, Query string }
	}
	Panels []struct {
		Type, Title string
		Panels      []any
		Targets     []struct{ Expr, LegendFormat string }
	}
}

// These give every panel something to show: a floating address, a peer that is away, a feed,
// a service with no endpoint, and a dead endpoint (a2) with and without a health check.
const (
	troubledSettings = lab.Ranges + `sync_period = "500ms"
[announce]
addresses = ["10.62.66.100"]
peers = ["10.62.66.223", "10.62.66.224"]
key_file = "announce.key"
`
	troubledFeed = `[cluster]
source_revision = 7
[services.empty]
cluster_ip = "172.21.1.1"
ports = [80]
[services.checked]
external_ips = ["10.62.66.100"]
ports = [8080]
endpoints = ["172.20.10.66", "172.20.10.67"]
health_check = { type = "tcp" }
[services.unchecked]
cluster_ip = "172.21.1.2"
ports = [9000]
endpoints = ["172.20.10.66", "172.20.10.67"]
`
	scrapeConfig = `scrape_configs:
  - job_name: proxies
    scrape_interval: 1s
    static_configs: [{ targets: ["127.0.0.1:10249"] }]
`
)

func TestEveryQueryOfTheDashboardGivesSeries(t *testing.T) {
	labtest.NeedTools(t, "prometheus")
	var board dashboard
	labtest.Check(t, json.Unmarshal([]byte(packaged(t, "dashboard.json")), &board))

	l := labtest.New(t, lab.Options{Backend: lab.NFT})
	node := l.NodeA
	server := startPrometheus(t, node)
	labtest.Check(t, node.WriteKey("a secret that nobody shares"), node.WriteSettings(troubledSettings))
	labtest.Check(t, node.WriteSource("feed.toml", troubledFeed), node.WriteSource("typo.toml", "[servces.a]"))
	lastYear := time.Now().AddDate(-1, 0, 0)
	labtest.Check(t, node.WriteSource("old.toml", "services.old.cluster_ip = 'None'"))
	labtest.Check(t, os.Chtimes(node.Path("services.d", "old.toml"), lastYear, lastYear))
	l.A2.Echo.Stop()
	daemon := labtest.Start(t, node)
	labtest.Await(t, node, lab.TCP("172.21.1.2:9000"), "a1")

	// Grafana fills in a variable with the first value of its query.
	variables := map[string]string{"__rate_interval": "1m"}
	expand := func(query string) string {
		return os.Expand(query, func(name string) string { return variables[name] })
	}
	for _, variable := range board.Templating.List {
		if variable.Type == "query" {
			labtest.Eventually(t, func() (err error) {
				variables[variable.Name], err = server.firstLabelValue(expand(variable.Query))
				return err
			})
		}
	}
	labtest.Eventually(t, func() error {
		var failures []error
		for _, panel := range board.Panels {
			if len(panel.Panels) > 0 || (panel.Type == "row") != (len(panel.Targets) == 0) {
				t.Fatalf("%s has no query, or queries that this test does not see", panel.Title)
			}
			for _, target := range panel.Targets {
				if err := server.givesSeries(expand(target.Expr), target.LegendFormat); err != nil {
					failures = append(failures, fmt.Errorf("%s: %w", panel.Title, err))
				}
			}
		}
		return errors.Join(failures...)
	})

	awaitValue := func(title, comparison string) {
		labtest.Eventually(t, func() error {
			for _, panel := range board.Panels {
				if panel.Title == title {
					return server.givesSeries("("+expand(panel.Targets[0].Expr)+") "+comparison, "{{instance}}")
				}
			}
			return errors.New("no panel is called " + title)
		})
	}
	awaitValue("Age of the export", "< 86400") // a file written by hand is no feed
	awaitValue("State of each node", "== 2")   // degraded
	labtest.Check(t, daemon.Stop())
	awaitValue("State of each node", "== 0") // a node that is down stays in the picture
}

type prometheus struct{ *http.Client }

func startPrometheus(t *testing.T, h *lab.Host) prometheus {
	labtest.Check(t, os.WriteFile(h.Path("prometheus.yml"), []byte(scrapeConfig), 0o644))
	cmd := h.Command("prometheus", "--config.file", h.Path("prometheus.yml"), "--storage.tsdb.path", h.Path("tsdb"),
		"--web.listen-address", "127.0.0.1:9090")
	labtest.Check(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return prometheus{&http.Client{Transport: &http.Transport{DialContext: h.DialContext}}}
}

func (p prometheus) get(path string, query url.Values, data any) error {
	response, err := p.Get("http://127.0.0.1:9090/api/v1/" + path + "?" + query.Encode())
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer := struct {
		Error string
		Data  any
	}{Data: data}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil {
		return err
	}
	if answer.Error != "" {
		return fmt.Errorf("%v: %s", query, answer.Error)
	}
	return nil
}

// firstLabelValue does what Grafana does for "label_values(SELECTOR, LABEL)".
func (p prometheus) firstLabelValue(query string) (string, error) {
	parts := regexp.MustCompile(`^label_values\((.+), (\w+)\)$`).FindStringSubmatch(query)
	if parts == nil {
		return "", fmt.Errorf("%s is no label_values query", query)
	}
	var values []string
	if err := p.get("label/"+parts[2]+"/values", url.Values{"match[]": {parts[1]}}, &values); err != nil {
		return "", err
	}
	if len(values) == 0 {
		return "", fmt.Errorf("%s gives no value", query)
	}
	return values[0], nil
}

// givesSeries requires a number, and each label that the legend or a "by" in front names.
func (p prometheus) givesSeries(query, legend string) error {
	var data struct {
		Result []struct {
			Metric map[string]string
			Value  [2]any
		}
	}
	if err := p.get("query", url.Values{"query": {query}}, &data); err != nil {
		return err
	}
	if len(data.Result) == 0 || data.Result[0].Value[1] == "NaN" {
		return fmt.Errorf("%s gives no series", query)
	}
	for _, named := range regexp.MustCompile(`^\w+ by \((.+?)\)|\{\{(\w+)\}\}`).FindAllStringSubmatch(query+legend, -1) {
		for label := range strings.SplitSeq(named[1]+named[2], ", ") {
			if data.Result[0].Metric[label] == "" {
				return fmt.Errorf("%s gives no label %s", query, label)
			}
		}
	}
	return nil
}
