package iptables

import (
	"fmt"
	"maps"
	"testing"
)

func TestCountersAreReadInEverySpelling(t *testing.T) {
	const chain = "STILL-SVC-362XK5X6TGXLXGID"
	got := parseCounters(fmt.Sprintf(`-N %[1]s
-A %[1]s -p tcp -c 99 9 -j DNAT --to-destination 10.0.0.1:80
-N %[1]s
-A %[1]s -c 50 9 -j STILL-ALW-AAAA
-A %[1]s -p tcp -m recent --update --name X -c 2 120 -j DNAT --to-destination 10.0.0.1:80
-A %[1]s -p tcp -g STILL-SEP-AAAA -c 4 240
[3:180] -A %[1]s -p tcp -j DNAT --to-destination 10.0.0.1:80
[7:420] -A DOCKER -p tcp -j DNAT --to-destination 10.0.0.1:80
`, chain))
	if want := (map[string]uint64{"10.0.0.1:80": 5, "STILL-SEP-AAAA": 4}); len(got) != 1 || !maps.Equal(got[chain], want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
