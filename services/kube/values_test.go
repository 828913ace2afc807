package kube_test

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1beta1 "k8s.io/api/discovery/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"stillproxy/services/kube"
)

// stored encodes an object as the API server does.
func stored(t *testing.T, apiVersion, kind string, object interface{ Marshal() ([]byte, error) }) string {
	t.Helper()
	raw, err := object.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	envelope, err := (&runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: apiVersion, Kind: kind}, Raw: raw}).Marshal()
	if err != nil {
		t.Fatal(err)
	}
	return "k8s\x00" + string(envelope)
}

func readValues(t *testing.T, values map[string]string) *kube.Objects {
	t.Helper()
	objects, err := kube.ReadValues(t.Context(), kube.Request{File: "a.db"}, func(add kube.AddValue) error {
		for _, key := range slices.Sorted(maps.Keys(values)) {
			err := add(key, len(values[key]), func() ([]byte, error) {
				if values[key] == "needless" {
					t.Errorf("%s was loaded", key)
				}
				return []byte(values[key]), nil
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return objects
}

const webJSON = `{"kind":"Service","apiVersion":"v1","spec":{"clusterIP":"10.0.0.1","ports":[{"port":80}]}}`

func TestAnOldSliceUnderAnyPrefix(t *testing.T) {
	slice := &discoveryv1beta1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Labels: map[string]string{"kubernetes.io/service-name": "web"}},
		AddressType: "IPv4",
		Ports:       []discoveryv1beta1.EndpointPort{{Port: new(int32(80))}},
		Endpoints: []discoveryv1beta1.Endpoint{
			{Addresses: []string{"10.1.0.1"}, Topology: map[string]string{"kubernetes.io/hostname": "a"}},
			{Addresses: []string{"10.1.0.2"}, NodeName: new("b"), Hostname: new("h"), Conditions: discoveryv1beta1.EndpointConditions{Ready: new(false)}},
		},
	}
	for _, prefix := range []string{"/registry/", "/kubernetes.io/", "/a/b/", "/", ""} {
		expect(t, joined(readValues(t, map[string]string{
			prefix + "services/specs/default/web":     webJSON,
			prefix + "endpointslices/default/x":       stored(t, "discovery.k8s.io/v1beta1", "EndpointSlice", slice),
			prefix + "services/endpoints/default/web": "needless",
			prefix + "masterleases/10.2.0.1":          "needless",
			prefix + "secrets/services/specs":         "needless",
		})), webTOML+`endpoints = [{address = "10.1.0.1", node = "a"}, {address = "10.1.0.2", node = "b", hostname = "h", state = "down"}]`)
	}
}

func TestNoOtherValueShows(t *testing.T) {
	const canary = "CANARY"
	secret := stored(t, "v1", "Secret", &corev1.Secret{Data: map[string][]byte{"a": []byte("[services." + canary)}})
	objects := readValues(t, map[string]string{
		"/registry/services/specs/default/web": webJSON,

		"/registry/secrets/default/a.toml":   secret,
		"/registry/secrets/default/b.toml":   "k8s:enc:aescbc:v1:" + canary,
		"/registry/secrets/default/c.toml":   `{"kind":"Secret","data":{"a":"` + canary + `"}}`,
		"/registry/secrets/minions/a":        secret,
		"/registry/secrets/minions/b":        "k8s:enc:aescbc:v1:" + canary,
		"/registry/secrets/servicecidrs/a":   canary,
		"/registry/x.io/endpointslices/a/b":  `{"kind":"EndpointSlice","apiVersion":"x.io/v1","ports":"` + canary + `"}`,
		"/registry/services/specs/default/a": secret,

		"/app/settings.toml":                 canary + " = 1\npassword = " + canary,
		"/registry/services/specs/default/b": canary,
		"/registry/services/specs/default/c": "k8s\x00" + canary,
		"/registry/services/specs/default/d": `{"kind":"Service",` + canary,
	})
	d := joined(objects)
	expect(t, d, webTOML, "/app/settings.toml: it has no [services.NAME] table", "default/b: its value is damaged", "default/c: its value is damaged", "default/d: its value is damaged")
	if kept, err := json.Marshal(objects); err != nil || strings.Contains(string(kept), canary) || strings.Contains(string(kept), "service_files") {
		t.Errorf("kept %s (%v)", kept, err)
	}
}

func TestServiceFilesKeptInEtcd(t *testing.T) {
	good := readValues(t, map[string]string{"/s/web.TOML": "\ufeffcluster.service_cidr = '10.0.0.0/16'\r\n" + webTOML})
	want := "cluster.service_cidr = '10.0.0.0/16'\n" + webTOML
	expect(t, joined(good), want)
	if got := joined(good).Services[0].Origin.String(); got != "a.db:/s/web.TOML:2" {
		t.Errorf("origin %s", got)
	}
	for text, warning := range map[string]string{
		webTOML + "endpoint = []": "a.db:/s/web.TOML:4: service default/web: ",
		"":                        "the value is empty",
	} {
		broken := readValues(t, map[string]string{"/s/web.TOML": text})
		broken.KeepLastGood(good)
		expect(t, joined(broken), want, warning)
	}
	expect(t, joined(readValues(t, map[string]string{"/s/web.TOML": "# retired"})), "")
	expect(t, joined(readValues(t, nil)), "", "check the prefix")
}

func TestAnOversizedObjectIsNotDecoded(t *testing.T) {
	expect(t, joined(readValues(t, map[string]string{
		"/registry/endpointslices/default/a": `{"kind":"EndpointSlice","endpoints":[` + strings.Repeat("0,", 3_000_001) + `0]}`,
		"/registry/endpointslices/default/b": "k8s\x00" + strings.Repeat("\x12\x00", 5<<20),
	})), "", "default/a: it is past the limit", "default/b: it is past the limit")
}
