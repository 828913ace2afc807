package tomlvalue

import (
	"strings"
	"testing"

	"stillproxy/services"
)

func TestTheLastOneBelowALimitPassesAndTheNextDoesNot(t *testing.T) {
	for _, c := range []struct {
		used             usage
		last, next, want string
	}{
		{usage{services: services.MaxServices - 1}, "[services.a]\n[services.a.health_check]\n", "[Services.b]", "100000 services"},
		{usage{endpoints: services.MaxEndpoints - 2}, "a.endpoints = ['', {}]\n", "[[b.endpoints]]", "1000000 endpoints"},
		{usage{items: maxItems - 2}, "a = [[1]]\n", "b = [1]", "2000000 items"},
		{usage{}, "a = [{}]\n", "b = [" + strings.Repeat("{},", 20) + "]", "too many keys"},
	} {
		c.used.allowance = 10_000
		below, past := c.used, c.used
		if _, err := scan(c.last, &below); err != nil {
			t.Errorf("%q: %v", c.last, err)
		}
		if _, err := scan(c.last+c.next, &past); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q: got %v, want %q", c.next, err, c.want)
		}
	}
}
