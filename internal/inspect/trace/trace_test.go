package trace

import (
	"testing"

	"stillproxy/internal/netfilter"
)

func TestWhichKernelsGiveEvents(t *testing.T) {
	for release, want := range map[netfilter.Release]bool{
		"3.10.0-229.el7.x86_64":       false,
		"3.10.0-327.36.3.el7.x86_64":  false,
		"3.10.0-514.el7.x86_64":       true,
		"3.10.0-1160.el7.x86_64":      true,
		"4.4.248-1.el7.elrepo.x86_64": false,
		"4.18.0-348.el8.x86_64":       true,
		"6.1":                         true,
		"":                            true, // unknown, so it is tried
	} {
		if got := hasEvents(release); got != want {
			t.Errorf("%q: got %v", release, got)
		}
	}
}
