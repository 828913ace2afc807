package kube_test

import (
	"fmt"
	"testing"
)

func TestAMisspeltKindIsReported(t *testing.T) {
	for typed, meant := range map[string]string{
		"Service.": "Service", "Ｓｅｒｖｉｃｅ": "Service", "Ｅｎｄｐｏｉｎｔｓ": "Endpoints", "“Service”": "Service", "v1/Service": "Service",
		"\u0405\u0435rvi\u0441\u0435": "Service", "EndpointSlice\u200b": "EndpointSlice",
	} {
		t.Run(typed, func(t *testing.T) {
			object := fmt.Sprintf("---\napiVersion: v1\nkind: %s\nmetadata: {name: other}\n", typed)
			expect(t, joined(readYAML(t, web+object)), webTOML, "is not known: write kind: "+meant+" ")
		})
	}
	expect(t, joined(readYAML(t, web+"---\napiVersion: v1\nkind: ServiceAccount\nmetadata: {name: other}\n")), webTOML)
}
