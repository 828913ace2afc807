package export

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"stillproxy/services/export"
	"stillproxy/services/kube"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

const (
	serviceValue = `{"kind":"Service","metadata":{"uid":"u"},"spec":{"type":"NodePort","clusterIP":"172.21.%d.%d","ports":[{"port":80,"nodePort":%d}]}}`
	sliceValue   = `{"kind":"EndpointSlice","metadata":{"labels":{"kubernetes.io/service-name":%q}},"ports":[{"port":80}],"endpoints":[{"addresses":["172.20.0.%d"]}]}`
)

func randomKeyValue(r *rand.Rand) (key, value string) {
	pick := func() string { return []string{"a", "b", "kubernetes"}[r.IntN(3)] }
	name, n := pick(), []int{1, 2, 3, 4, 666}[r.IntN(5)]
	switch r.IntN(5) {
	case 0:
		return "/r/services/specs/default/" + name, fmt.Sprintf(serviceValue, 0, n, 30000*r.IntN(2))
	case 1:
		return "/r/endpointslices/default/" + name, fmt.Sprintf(sliceValue, pick(), n)
	case 2:
		return "/r/services/endpoints/default/" + name,
			fmt.Sprintf(`{"kind":"Endpoints","subsets":[{"addresses":[{"ip":"172.20.1.%d"}],"ports":[{"port":80}]}]}`, n)
	case 3:
		return "/r/minions/" + name,
			fmt.Sprintf(`{"kind":"Node","metadata":{"name":%q},"status":{"addresses":[{"type":"InternalIP","address":"10.0.0.%d"}]}}`, name, n)
	}
	return "/s/" + name + ".toml", fmt.Sprintf("[services.%s]\ncluster_ip = '172.21.9.%d'\nports = [80]\n", []string{"a", "x", "y"}[r.IntN(3)], n)
}

func TestFollowingChangesGivesWhatAWholeExportDoes(t *testing.T) {
	t.Chdir(t.TempDir())
	r, store, values := rand.New(rand.NewPCG(1, 2)), kube.NewStore("etcd"), map[string]string{}
	var followed edition
	var shown edition // the last that was said to differ
	checked := time.Unix(1e9, 0)
	for step := range 400 {
		key, value := randomKeyValue(r)
		var changed bool
		if r.IntN(4) == 0 {
			delete(values, key)
			changed = store.Delete(key)
		} else {
			values[key] = value
			changed = store.Put(key, []byte(value))
		}
		if changed && followed.advance(must(store.Objects(t.Context())), "etcd") {
			shown = followed
		}

		kvs := []*mvccpb.KeyValue{}
		for _, key := range slices.Sorted(maps.Keys(values)) {
			kvs = append(kvs, &mvccpb.KeyValue{Key: []byte(key), Value: []byte(values[key])})
		}
		dump := fmt.Appendf(nil, `{"header":{"revision":7},"kvs":%s%s`, must(json.Marshal(kvs)), export.WholeMark)
		if err := os.WriteFile("etcd", dump, 0o600); err != nil {
			t.Fatal(err)
		}
		must(0, os.Chtimes("etcd", checked, checked))
		want, _, err := Convert(t.Context(), []string{"etcd"}, Options{LastGood: "last-good", Revision: 7})
		if got := must(shown.text(7, checked)); err != nil || shown.objects != nil && string(got) != string(want) {
			t.Fatalf("step %d, %s (%v): got\n%s\nwant\n%s", step, key, err, got, want)
		}
	}
}

func BenchmarkOneChangeAmong5000(b *testing.B) {
	store := kube.NewStore("etcd")
	for i := range 5000 {
		name := fmt.Sprint("s", i)
		store.Put("/r/services/specs/default/"+name, fmt.Appendf(nil, serviceValue, i/250, i%250+1, 0))
		store.Put("/r/endpointslices/default/"+name, fmt.Appendf(nil, sliceValue, name, 1))
	}
	var e edition
	for i := 0; b.Loop(); i++ {
		store.Put("/r/endpointslices/default/s1", fmt.Appendf(nil, sliceValue, "s1", i%2+1))
		e.advance(must(store.Objects(b.Context())), "etcd")
		must(e.text(1, time.Now()))
	}
}
