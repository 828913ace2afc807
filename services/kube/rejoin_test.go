package kube

import (
	"fmt"
	"strings"
	"testing"

	"stillproxy/services"
)

func TestRejoinKeepsTheDocumentsThatNoChangeReaches(t *testing.T) {
	read := func(format string, args ...any) *Objects {
		o, err := ReadJSON(t.Context(), "a.json", strings.NewReader(fmt.Sprintf(format, args...)))
		if err != nil {
			t.Fatal(err)
		}
		return o
	}
	const (
		service   = `{"apiVersion":"v1","kind":"Service","metadata":{"name":%q},"spec":{"clusterIP":%q,"ports":[{"port":80}]}}`
		endpoints = `{"apiVersion":"v1","kind":"Endpoints","metadata":{"name":"x"},"subsets":[{"addresses":[{"ip":%q}],"ports":[{"port":80}]}]}`
	)
	exports := []*Objects{read(service, "x", "172.21.0.1"), read(service, "y", "172.21.0.2"), read(endpoints, "10.0.0.1")}
	earlier := map[*Objects]*services.Document{}
	for i, document := range Join(exports) {
		earlier[exports[i]] = document
	}
	for want, next := range map[string][]*Objects{"10.0.0.2": {exports[0], exports[1], read(endpoints, "10.0.0.2")}, "": exports[:2]} {
		documents, got := Rejoin(next, earlier), ""
		for _, e := range documents[0].Services[0].Endpoints {
			got += e.String()
		}
		if got != want || documents[1] != earlier[exports[1]] {
			t.Errorf("x has %q, want %q; y was joined again: %v", got, want, documents[1] != earlier[exports[1]])
		}
	}
}
