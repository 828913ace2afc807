package etcd_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"stillproxy/services/export"
	"stillproxy/services/kube"
)

// eachFormat gives the same keys in every format of etcd.
func eachFormat(t *testing.T, values map[string][]byte, test func(t *testing.T, read func(string) (string, error))) {
	t.Helper()
	var v3, v2 []any
	snapshot := load(t, seal(t, build(t, func(put put) {
		for key, value := range values {
			put(key, value)
			v3, v2 = append(v3, map[string][]byte{"key": []byte(key), "value": value}), append(v2, map[string]string{"key": key, "value": string(value)})
		}
	})))
	dump3, err3 := json.Marshal(map[string]any{"kvs": v3})
	dump2, err2 := json.Marshal(map[string]any{"node": map[string]any{"dir": true, "nodes": v2}})
	check(t, err3, err2)
	for name, data := range map[string][]byte{"snapshot": snapshot, "zip": zipped(t, snapshot), "v3": dump3, "v2": dump2} {
		t.Run(name, func(t *testing.T) {
			f, err := os.Open(save(t, data))
			check(t, err)
			defer f.Close()
			test(t, func(prefix string) (string, error) {
				objects, _, err := export.Read(t.Context(), f, kube.Request{File: "a", Prefix: prefix})
				if err != nil {
					return "", err
				}
				var got bytes.Buffer
				for _, s := range kube.Join([]*kube.Objects{objects})[0].Services {
					fmt.Fprint(&got, s.Name.Name, s.ClusterIPs, len(s.Endpoints), ";")
				}
				return got.String(), nil
			})
		})
	}
}

func TestTwoClustersAreRefusedUntilOneIsPicked(t *testing.T) {
	eachFormat(t, map[string][]byte{
		"/prod/services/specs/default/web":     serviceJSON(1),
		"/prod/old/services/specs/default/web": serviceJSON(2),
		"/test/services/specs/default/web":     serviceJSON(3),
		"/test/services/endpoints/default/web": []byte(`{"kind":"Endpoints","subsets":[{"addresses":[{"ip":"10.1.0.1"}],"ports":[{"port":80}]}]}`),
	}, func(t *testing.T, read func(string) (string, error)) {
		_, err := read("")
		refused(t, err, `under "/prod" and "/prod/old" and "/test": pick one with the setting etcd_prefix`)
		_, err = read("/pro")
		refused(t, err, `no cluster under "/pro", only under "/prod"`)
		for prefix, want := range map[string]string{"/prod": "web[10.0.0.1] 0;", "/prod/old/": "web[10.0.0.2] 0;", "test": "web[10.0.0.3] 1;"} {
			if got, err := read(prefix); got != want {
				t.Errorf("%s: got %q (%v), want %q", prefix, got, err, want)
			}
		}
	})
}

func TestKeysThatOnlyLookLikeASecondCluster(t *testing.T) {
	eachFormat(t, map[string][]byte{
		specs + "web":                                    serviceJSON(1),
		"/registry/secrets/minions/key":                  []byte(`{"kind":"Secret"}`),
		"/registry/example.com/endpointslices/default/x": []byte(`{"kind":"Other"}`),
		"/salt/minions/a":                                []byte("up"),
		"/stillproxy/own.toml":                           []byte("[services.own]\ncluster_ip = '10.0.0.2'\nports = [80]\nendpoints = []\n"),
	}, func(t *testing.T, read func(string) (string, error)) {
		for _, prefix := range []string{"", "/registry"} {
			if got, err := read(prefix); got != "web[10.0.0.1] 0;own[10.0.0.2] 0;" && got != "own[10.0.0.2] 0;web[10.0.0.1] 0;" {
				t.Errorf("%q: got %q (%v)", prefix, got, err)
			}
		}
	})
}
