package tomlfile

import (
	"strings"
	"testing"
)

func TestTheWordsOfKeepalivedAndHAProxyLeadToOurs(t *testing.T) {
	for line, want := range map[string]string{
		`lb_algo = "wrr"`:                   `did you mean "balance"?`,
		`lvs_sched = "sh"`:                  `did you mean "balance"?`,
		`balance = "wrr"`:                   `wrr are "round_robin"`,
		`balance = "sh"`:                    `sh and mh are "source"`,
		`balance = "roundrobin"`:            `use "random", "round_robin" or`,
		`balance = "leastconn"`:             `no least connections`,
		`usesrc = "clientip"`:               `did you mean "source_address"?`,
		`real_server = "10.0.0.2"`:          `did you mean "endpoints"?`,
		`sorry_server = "10.0.0.9"`:         `backup = true, health_check = false`,
		`persistence_timeout = 600`:         `session_affinity = "ClientIP"`,
		`lb_kind = "DR"`:                    `only NAT`,
		`vrrp_sync_group = "a"`:             `together = [[`,
		`health_check = { delay_loop = 6 }`: `did you mean "interval"?`,
		`health_check = { on-marked-down = "shutdown-sessions" }`: `did you mean "close_connections"?`,
	} {
		_, problems := Parse("a.toml", []byte("[services.a]\nexternal_ips = ['10.0.0.100']\nports = [80]\n"+line))
		if len(problems) == 0 || !strings.Contains(problems[0].Message, want) {
			t.Errorf("%s gives %v, without %s", line, problems, want)
		}
	}
}
