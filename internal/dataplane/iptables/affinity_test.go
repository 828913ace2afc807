package iptables

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"stillproxy/render"
	"stillproxy/services"
)

func TestOnlyCurrentClientsFillAnAffinityList(t *testing.T) {
	s := &services.Service{
		Name: services.Name{Namespace: "shop", Name: "web"}, Affinity: services.AffinityClientIP, AffinityTimeout: time.Minute,
		Ports: []services.Port{{Port: 80}}, Endpoints: []services.Endpoint{{Address: netip.MustParseAddr("172.20.0.2")}},
	}
	catalog := services.NewCatalog([]*services.Service{s}, services.Cluster{})
	now, tick := jiffies()
	for _, c := range []struct {
		ages []time.Duration
		full int
	}{
		{[]time.Duration{0, time.Second, 2 * time.Second}, 1},
		{[]time.Duration{0, time.Second}, 0},
		{[]time.Duration{0, time.Second, time.Hour}, 0},
		{[]time.Duration{0, time.Second, 30 * 24 * time.Hour}, 0},
	} {
		var list []byte
		for i, age := range c.ages {
			list = fmt.Appendf(list, "src=10.0.0.%d ttl: 64 last_seen: %d oldest_pkt: 1 %[2]d\n", i, now-uint32(age/tick))
		}
		problems := fullAffinityLists(fstest.MapFS{
			"sys/module/xt_recent/parameters/ip_list_tot":      {Data: []byte("3\n")},
			"proc/net/xt_recent/" + render.AffinityLists(s)[0]: {Data: list},
		}, catalog)
		if len(problems) != c.full || c.full > 0 && !strings.Contains(problems[0].Error(), "shop/web: a session affinity list is full") {
			t.Errorf("clients seen %v ago: %v", c.ages, problems)
		}
	}
}
