package kube

import (
	"strings"
	"testing"

	"stillproxy/services"
	"stillproxy/services/internal/jsonstream"
)

// The counters start just below their limits, to keep the input short.
func TestAnExportIsRefusedAtTheFirstObjectPastALimit(t *testing.T) {
	for object, want := range map[string]string{
		`{"kind":"Service","metadata":{"name":"a"},"spec":{"clusterIP":"None"}}`:                                                               "limit of 100000 services",
		`{"kind":"Endpoints","metadata":{"name":"a"},"subsets":[{"addresses":[{"ip":"10.0.0.1"}]}]}`:                                           "limit of 1000000 endpoints",
		`{"kind":"EndpointSlice","metadata":{"name":"a","labels":{"kubernetes.io/service-name":"a"}},"endpoints":[{"addresses":["fd00::1"]}]}`: "limit of 1000000 endpoints",
	} {
		read := func(times int) error {
			text := strings.NewReader(strings.Repeat(object, times))
			j := &jsonReader{collector: newCollector(t.Context(), "a.json"), stream: jsonstream.New("a.json", text)}
			j.services.Store(services.MaxServices - 1)
			j.sliced.Store(services.MaxEndpoints - 1)
			j.unsliced.Store(services.MaxEndpoints - 1)
			_, err := j.finish(j.stream.Documents(j.document))
			return err
		}
		if at, past := read(1), read(2); at != nil || past == nil || !strings.Contains(past.Error(), want) {
			t.Errorf("at the limit %v, past it %v, want %q", at, past, want)
		}
	}
}
