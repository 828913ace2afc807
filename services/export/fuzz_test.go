package export_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/services"
	"stillproxy/services/etcd"
	"stillproxy/services/export"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

// sound checks what holds for any input: it is refused with a problem, or its
// services are valid and keep their revision when stored or converted.
func sound(t *testing.T, objects *kube.Objects, err error) {
	t.Helper()
	if err != nil {
		if _, ok := errors.AsType[conditions.Condition](err); !ok || strings.Contains(err.Error(), "too damaged to decode") {
			t.Fatalf("not refused cleanly: %v", err)
		}
		return
	}
	d := kube.Join([]*kube.Objects{objects})[0]
	names := map[services.Name]bool{}
	for _, s := range d.Services {
		if problems, _ := s.Validate(); len(problems) > 0 {
			t.Fatal(problems)
		}
		names[s.Name] = true
	}
	stored, err := json.Marshal(objects)
	var restored kube.Objects
	if err := errors.Join(err, json.Unmarshal(stored, &restored)); err != nil {
		t.Fatal(err)
	}
	if revision(kube.Join([]*kube.Objects{&restored})[0]) != revision(d) {
		t.Fatalf("another revision once stored as %s", stored)
	}
	if len(names) < len(d.Services) {
		return // two service files claim one name, which is for the caller to settle
	}
	text := asTOML(t, d)
	if converted, problems := tomlfile.Parse("a.toml", []byte(text)); len(problems) > 0 || revision(converted) != revision(d) {
		t.Fatalf("another revision, or problems %v, once converted to:\n%s", problems, text)
	}
}

var manifests = []string{
	`{"kind":"List","items":[{"kind":"Service","metadata":{"name":"a"},"spec":{"clusterIPs":["10.0.0.1","fd00::1"],"type":"LoadBalancer",` +
		`"externalTrafficPolicy":"Local","healthCheckNodePort":32000,"externalIPs":["192.0.2.1"],"loadBalancerSourceRanges":["10.0.0.0/8"],"sessionAffinity":"ClientIP",` +
		`"ports":[{"name":"a","port":80,"targetPort":"x","nodePort":30080},{"name":"b","port":53,"protocol":"UDP"}]},"status":{"loadBalancer":{"ingress":[{"ip":"192.0.2.2"}]}}},` +
		`{"kind":"EndpointSlice","metadata":{"name":"x","labels":{"kubernetes.io/service-name":"a"}},"ports":[{"name":"a","port":81}],` +
		`"endpoints":[{"addresses":["10.1.0.1"],"nodeName":"n","hostname":"h","conditions":{"ready":false,"terminating":true}}]}]}`,
	`{"kind":"Service","metadata":{"name":"a"},"spec":{"clusterIP":"None","ports":[{"port":80}]}}` +
		"\n" + `{"kind":"Endpoints","metadata":{"name":"a"},"subsets":[{"addresses":[{"ip":"10.1.0.1"}],"ports":[{"port":81}]},{"notReadyAddresses":[{"ip":"fd00::2"}]}]}`,
	`[{"kind":"Node","metadata":{"name":"n"},"status":{"addresses":[{"type":"InternalIP","address":"10.2.0.1"}]}},` +
		`{"kind":"ServiceCIDR","spec":{"cidrs":["10.0.0.0/16"]}},{"kind":"RangeAllocation","range":"fd00::/112"}]`,
	`{"items":[{"metadata":{"name":"a"},"spec":{"type":"ExternalName","externalName":"example.org"}}],"kind":"ServiceList"}`,
}

func FuzzJSON(f *testing.F) {
	for _, text := range manifests {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		objects, err := kube.ReadJSON(t.Context(), "a.json", strings.NewReader(text))
		sound(t, objects, err)
	})
}

func FuzzYAML(f *testing.F) {
	f.Add(manifests[0])
	f.Add("# a\n---\nkind: Service\nmetadata: &m\n  name: a\nspec:\n  clusterIP: 10.0.0.1\n  ports:\n  - &p {port: 80}\n---\n" +
		"kind: Endpoints\nmetadata: *m\nsubsets:\n- ports:\n  - <<: *p\n  addresses:\n  - ip: !!str 10.1.0.1\n    hostname: >-\n      h\n")
	f.Fuzz(func(t *testing.T, text string) {
		objects, err := kube.ReadYAML(t.Context(), "a.yaml", strings.NewReader(text))
		sound(t, objects, err)
	})
}

func FuzzDump(f *testing.F) {
	f.Add(fixture(f, "etcd2/kubernetes-1.1.json"))
	f.Add([]byte(`{"header":{},"kvs":[{"key":"L2EudG9tbA==","value":"c2VydmljZXMuZGIuY2x1c3Rlcl9pcD0nTm9uZSc="}],"count":1,"more":false}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		objects, err := etcd.ReadDump(t.Context(), bytes.NewReader(data), kube.Request{File: "a.json"})
		sound(t, objects, err)
	})
}

// FuzzValue changes one protobuf value among those of a real service.
func FuzzValue(f *testing.F) {
	var dump struct{ Kvs []struct{ Key, Value []byte } }
	if err := json.Unmarshal(fixture(f, "shop/etcdctl-get.json"), &dump); err != nil {
		f.Fatal(err)
	}
	var keys []string
	var values [][]byte
	for _, kv := range dump.Kvs {
		key := string(kv.Key)
		if kube.Wanted(key) && (strings.Contains(key, "/front") || strings.HasSuffix(key, "/kubernetes") || strings.HasSuffix(key, "/master")) {
			f.Add(uint8(len(keys)), kv.Value)
			keys, values = append(keys, key), append(values, kv.Value)
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, changed []byte) {
		objects, err := kube.ReadValues(t.Context(), kube.Request{File: "a.db"}, func(add kube.AddValue) (err error) {
			for i, value := range values {
				if i == int(which)%len(values) {
					value = changed
				}
				err = errors.Join(err, add(keys[i], len(value), func() ([]byte, error) { return value, nil }))
			}
			return err
		})
		sound(t, objects, err)
	})
}

// FuzzDatabase overwrites two places in a member's database, which has no checksum.
func FuzzDatabase(f *testing.F) {
	whole := fixture(f, "shop/member.db")
	f.Add(uint8(2), uint8(8), []byte{1, 0, 1, 0}, uint32(70000), []byte("k8s"))
	path := filepath.Join(f.TempDir(), "db")
	f.Fuzz(func(t *testing.T, page, offset uint8, header []byte, at uint32, anywhere []byte) {
		damaged := bytes.Clone(whole)
		copy(damaged[int(page)*4096%len(whole)+int(offset):], header)
		copy(damaged[int(at)%len(whole):], anywhere)
		if err := os.WriteFile(path, damaged, 0o600); err != nil {
			t.Fatal(err)
		}
		file, err := os.Open(path)
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		objects, _, err := export.Read(t.Context(), file, kube.Request{File: "a.db"})
		sound(t, objects, err)
	})
}
