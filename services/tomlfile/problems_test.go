package tomlfile

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"stillproxy/services"
)

func wantOneProblem(t *testing.T, text string, line int, service, words string) {
	t.Helper()
	document, problems := Parse("a.toml", []byte(text))
	if len(problems) != 1 {
		t.Errorf("%.200q: %d problems, want one: %.500v", text, len(problems), problems)
		return
	}
	p := problems[0]
	if p.File != "a.toml" || line >= 0 && p.Line != line || p.Service != service || !strings.Contains(p.Message, words) || len(p.Message) > 400 {
		t.Errorf("%.200q:\ngot  %.500v\nwant line %d, service %q, %q", text, p, line, service, words)
	}
	if slices.ContainsFunc(document.Services, func(s *services.Service) bool { return s.Name.String() == service && s.Origin.Line <= line && line < 5 }) {
		t.Errorf("%.200q: the unsound service is in the document", text)
	}
}

func TestOneSlipInAServiceGivesOneProblem(t *testing.T) {
	for lines, words := range map[string]string{
		`clusterIP = "10.0.0.1"`:                          `did you mean "cluster_ip"?`,
		`source_address = "clients"`:                      `use "node", "client", or a list of addresses`,
		`source_address = []`:                             `use "node", "client", or a list of addresses`,
		`source_address = "10.2.0.0/24"`:                  `is a range`,
		`cluster-ip = 7`:                                  `did you mean "cluster_ip"?`,
		"clusterip = '10.0.0.2'\ncluster_ip = '10.0.0.1'": `did you mean "cluster_ip"?`,
		`port = 80`:                                       `did you mean "ports"?`,
		`backends = ["10.1.0.1"]`:                         `did you mean "endpoints"?`,
		`colour = "red"`:                                  "use one of cluster_ip, ports",
		`target_port = 8080`:                              "belongs in an entry of ports",
		`selector = { app = "web" }`:                      "list them in endpoints",
		`sync_period = 5`:                                 "settings file",
		`cluster_ip = "10.0.0.256"`:                       `"10.0.0.256" is not an IP address`,
		`cluster_ip = "10.0.0.01"`:                        "leading zeros",
		`cluster_ip = "10.0.0.1, fd00::1"`:                "several as a list",
		`cluster_ip = []`:                                 "cluster_ip is missing",
		`cluster_ip = "127.0.0.1"`:                        "loopback",
		`ports = [0]`:                                     "1 to 65535",
		`ports = [65616]`:                                 "1 to 65535",
		`ports = [80.5]`:                                  "80.5 is not a port",
		`ports = [[80]]`:                                  "a list is not a port",
		`ports = "80:8080"`:                               "target_port = 8080",
		`ports = "53/udb"`:                                `use "tcp", "udp" or "sctp"`,
		`ports = "9-1"`:                                   "backwards",
		`ports = { name = "a" }`:                          "has no port",
		`ports = { port = 1, targetPort = 2 }`:            `did you mean "target_port"?`,
		`ports = { port = 1, target_port = "http" }`:      `"http" is not a port`,
		`ports = { port = "1/udp", protocol = "tcp" }`:    "keep one",
		"ports = { name = 'a', port = -1 }\nendpoints = { address = '10.1.0.1', ports = { a = 1 } }\nhealth_check.type = 'dns'": "-1 is not a port",
		`endpoints = "db.example.org:http"`:                             "host name with a port",
		`endpoints = "10.1.0.l"`:                                        "not an IP address",
		`endpoints = "1O.1.0.1"`:                                        "not an IP address",
		`endpoints = "10.1.0.300"`:                                      "not an IP address",
		`endpoints = "10.1.0:80"`:                                       "not an IP address",
		`endpoints = "10.1.0.1x"`:                                       "not an IP address",
		`endpoints = "fd00::g"`:                                         "not an IP address",
		`endpoints = "-db.lan"`:                                         "not a host name",
		`endpoints = "LocalHost"`:                                       "loopback",
		`endpoints = ["db.lan", { address = "DB.lan", backup = true }]`: "listed twice",
		`health_check = { type = "tcp", host = "a.org" }`:               "has no host",
		`health_check = { expect_status = 200 }`:                        "has no expect_status",
		`health_check = { type = "http", host = "a.org\r\nX: y" }`:      "is not valid",
		`health_check = { type = "http", host = "http://a.org" }`:       "is not valid",
		`health_check = { type = "http", expect_status = [200, 99] }`:   "200 to 599",
		`endpoints = "10.1.0.1:0"`:                                      "port from 1 to 65535",
		`endpoints = "fe80::1%eth0"`:                                    "zone",
		`endpoints = { node = "a" }`:                                    "has no address",
		`endpoints = { ip = "10.1.0.1" }`:                               `did you mean "address"?`,
		`endpoints = { address = "10.1.0.1:1", port = 2 }`:              "keep one",
		`endpoints = { address = "10.1.0.1", weight = 0 }`:              `state = "down"`,
		`endpoints = { address = "10.1.0.1", weight = 1001 }`:           "1 to 1000",
		`endpoints = { address = "10.1.0.1", backup = 1 }`:              "neither true nor false",
		`endpoints = { address = "10.1.0.1", state = "up" }`:            `"ready", "draining" or "down"`,
		`endpoints = { address = "10.1.0.1", ports = [1] }`:             "ports = { http = 8080 }",
		`endpoints = { address = "10.1.0.1", node = 1 }`:                "is not text",
		`allow_from = ""`:                                               "not an address range",
		`allow_from = "10.0.0.0/33"`:                                    "not an address range",
		`allow_from = "fe80::1%eth0"`:                                   "not an address range",
		`session_affinity = true`:                                       `"None" or "ClientIP"`,
		`session_affinity_timeout = 0`:                                  "1s to 24h",
		`session_affinity_timeout = "1d"`:                               "not a duration",
		`session_affinity_timeout = 9223372036854775807`:                "not a duration",
		`session_affinity_timeout = nan`:                                "not a duration",
		`health_check = true`:                                           "false for none",
		`health_check = { type = "htp", path = "/" }`:                   `"htp" is not known`,
		"health_check = { path = \"/caf\xe9\" }":                        "not UTF-8",
		`health_check = { fall = 0 }`:                                   "from 1 to",
		`cluster_ip = 10.0.0.1`:                                         "in quotes",
		`cluster_ip = None`:                                             "in quotes",
		`ports = 1000-2000`:                                             "in quotes",
		`ports = [53/udp]`:                                              "in quotes",
		`session_affinity_timeout = 90s`:                                "in quotes",
		`cluster_ip = “10.0.0.1”`:                                       "typographic",
		"cluster_ip\u00a0= \"10.0.0.1\"":                                "no-break space",
		`cluster_ip = "10.0.0.1`:                                        "close every quote",
		`cluster_ip: 10.0.0.1`:                                          "YAML",
		`cluster_ip = {{ vip }}`:                                        "placeholder",
		`health_check = False`:                                          "lower case",
		`; note`:                                                        "start it with #",
		"<<<<<<< HEAD":                                                  "merge conflict",
		"\x00\x00":                                                      "NUL bytes",
		`external_name = "a\qb"`:                                        "backslash",
	} {
		wantOneProblem(t, web(lines), 2, "default/web", words)
	}
}

func TestProblemsOfTheWholeFile(t *testing.T) {
	const body = "\ncluster_ip = '10.0.0.1'\nports = 80\n"
	for _, c := range []struct {
		text           string
		line           int
		service, words string
	}{
		{"[services.shop.web]" + body, 1, "", `write [services."shop/web"]`},
		{"[services.shop/web]" + body, 1, "", "needs quotes"},
		{"[services.web" + body, 1, "", "bracket"},
		{"```toml", 1, "", "Markdown"},
		{"[service.web]" + body, 1, "", `did you mean "services"?`},
		{"[[services]]" + body, 1, "", "its own header"},
		{"[[services.web]]" + body, 1, "", "single brackets"},
		{"[services]\nports = 80", 2, "", "belongs to no service"},
		{"cluster_ip = '10.0.0.1'", 1, "", "below a header"},
		{"masquerade_all = true", 1, "", "settings file"},
		{"[dns]\naddress = '10.0.0.10'", 1, "", "settings file"},
		{"[overrides.web]", 1, "", "settings file"},
		{"[services.Web]" + body, 1, "default/Web", "lower-case"},
		{"[services.web]\nports = 80", 1, "default/web", "cluster_ip is missing"},
		{"[services.web]\nexternal_name = 1", 2, "default/web", "not text"},
		{"[services.web]" + body + "Ports = 81", 4, "default/web", "given twice"},
		{"[services.web]" + body + "ports = 81", 4, "default/web", "once"},
		{"[services.web]" + body + "health_check.fall = 1\nhealth_check = false", 5, "default/web", "given twice"},
		{"[services.web]" + body + "\n[services.web]" + body, 5, "default/web", "already defined on line 1"},
		{"[services.web]" + body + "\n[services.'default/web']" + body, 5, "default/web", "also defined on line 1"},
		{"[services.web]" + body + "endpoints = [\n'10.1.0.1',\n{ address = '10.1.0.2', wieght = 2 },\n]", 6, "default/web", `"weight"`},
		{"[services.web]" + body + "endpoints = [\n'10.1.0.1',\n'10.1.0.x',\n]", 4, "default/web", `"10.1.0.x"`},
		{"[services.web]" + body + "endpoints = [\n'10.1.0.1'\n'10.1.0.2',\n]", 6, "default/web", "missing comma"},
		{"[services.web]" + body + "[[services.web.endpoints]]\naddress = '10.1.0.1'\n[[services.web.endpoints]]\naddress = '10.x.1'", 7, "default/web", `"10.x.1"`},
		{"[cluster]\nnodes = 'node-a'", 2, "", "with a name"},
		{"[cluster]\nnodes = { name = 'node-a' }", 2, "", "no address"},
		{"# a\r[services.web]\r", 1, "", "carriage return"},
		{"[\x00s\x00e\x00", 1, "", "UTF-16"},
		{"\ufeff# caf\xe9\n", 1, "", "UTF-8"},
		{"# a\n\ufeff[cluster]", 2, "", "byte order mark"},
		{`{"kind": "List"}`, 1, "", "JSON"},
	} {
		wantOneProblem(t, c.text, c.line, c.service, c.words)
	}
}

func TestOneRunReportsEverythingInOrder(t *testing.T) {
	document, problems := Parse("a.toml", []byte(`[services.a]
endpoints = ["127.0.0.1"]
cluster_ip = "x"
ports = [0, 80]
[services.b]
cluster_ip = "10.0.0.2."
[services.sound]
cluster_ip = "None"
[services.c]
ports = [80]
[services.d]
cluster_ip = "None"
endpoint = []
[services.a.health_check]
rise = 0
`))
	var got []string
	for _, p := range problems {
		got = append(got, fmt.Sprint(p.Line, " ", strings.TrimPrefix(p.Service, "default/")))
	}
	if want := []string{"2 a", "3 a", "4 a", "5 b", "6 b", "9 c", "13 d", "15 a"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q: %v", got, want, problems)
	}
	if len(document.Services) != 1 || document.Services[0].Name.Name != "sound" {
		t.Errorf("services %v, want the sound one", document.Services)
	}
}

func TestTheFirstSyntaxErrorIsTheOnlyProblem(t *testing.T) {
	wantOneProblem(t, "odd = 1\n[services.a]\nports = 0\n[services.b]\ncluster_ip = 10.0.0.2\n[services.c\n", 5, "default/b", "in quotes")
}

func TestEveryProblemOfALargeFileHasItsLine(t *testing.T) {
	const count = 500
	for _, slip := range []string{"clusterIP = 'None'", "external_name = 9"} {
		_, problems := Parse("a.toml", []byte(repeat(count, "[services.s%d]\n"+slip+"\n")))
		if len(problems) != count {
			t.Fatalf("%s: %d problems", slip, len(problems))
		}
		for i, p := range problems {
			if p.Line != 2*i+2 || p.Service != fmt.Sprintf("default/s%d", i) {
				t.Fatalf("problem %d is %v", i, p)
			}
		}
	}
}

func repeat(count int, format string) string {
	var text []byte
	for i := range count {
		text = fmt.Appendf(text, format, i)
	}
	return string(text)
}

func TestInputPastALimitIsRefused(t *testing.T) {
	deep := strings.Repeat("a.", 90)
	for _, c := range []struct{ text, words string }{
		{strings.Repeat("#", MaxSize+1), "32 MiB"},
		{"a = " + strings.Repeat("[", 1<<16), "100 levels"},
		{"a = " + strings.Repeat("{a=", 1<<16), "100 levels"},
		{strings.Repeat("a.", 20_000) + "a = 1", "100 levels"},
		{"[" + strings.Repeat("'a' . ", 20_000) + "a]", "100 levels"},
		{"[" + deep + "a]\n" + deep + "a = 1", "100 levels"},
		{"a = \"\"\"x\"\"\"\"\"\nb = '\\'\nc = " + strings.Repeat("[", 1<<16), "100 levels"},
		{"[" + strings.Repeat("a", 1<<16) + "]\nb = 1", "1024 bytes"},
		{"a = [" + strings.Repeat("1,", 8_000_000) + "]", "8000000 commas"},
		{repeat(11, "[services.s%d]\ncluster_ip = 'None'\nendpoints = ["+strings.Repeat("'a',", 90_910)+"]\n"), "1000000 endpoints"},
		{repeat(100_001, "[services.s%d]\n"), "100000 services"},
	} {
		wantOneProblem(t, c.text, -1, "", c.words)
	}
}

func TestASyntaxErrorDoesNotLetDeepNestingThrough(t *testing.T) {
	wantOneProblem(t, "a\n[b]\nc = "+strings.Repeat("[", 1<<16), 1, "", "key = value")
}

func TestFileCutShortSaysSo(t *testing.T) {
	for _, text := range []string{"[broken", "[[broken]", `a = "\`} {
		wantOneProblem(t, text, 1, "", "the end of the file")
	}
}
