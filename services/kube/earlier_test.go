package kube

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"stillproxy/services"
)

func TestAnEarlierReadSavesDecodingAndChangesNoResult(t *testing.T) {
	read := func(earlier *Objects, ports ...int) *Objects {
		objects, err := ReadValues(t.Context(), Request{File: "a.db", Earlier: earlier}, func(add AddValue) (err error) {
			for i, port := range ports {
				value := fmt.Sprintf(`{"apiVersion": "v1", "kind": "Service", "spec": {"clusterIP": "10.0.0.1", "ports": [{"port": 1, "name": "a"}, {"port": %d, "name": "b"}]}}`, port)
				err = add(fmt.Sprint("/registry/services/specs/shop/s", i), len(value), func() ([]byte, error) { return []byte(value), nil })
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
		return objects
	}
	earlier := read(nil, 80, 80, 99999)
	got, want := read(earlier, 80, 81, 99999, 80), read(nil, 80, 81, 99999, 80)
	if !reflect.DeepEqual(got, want) || len(got.content.Warnings) == 0 {
		t.Errorf("got %+v, want %+v", got.content, want.content)
	}
	if got.content.Services[0] != earlier.content.Services[0] {
		t.Error("an unchanged value was decoded again")
	}
}

func TestAnyRunOfRejoinsEqualsAFreshJoin(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	values := [2]map[string]string{{}, {}}
	exports, earlier, reused := []*Objects{{}, {}}, map[*Objects]*services.Document{}, 0
	for range 2000 {
		file, n := random.IntN(2), random.IntN(5)
		key, value := fmt.Sprint("/registry/services/specs/shop/s", n), fmt.Sprintf(
			`{"kind": "Service", "spec": {"clusterIP": "10.0.0.%d", "externalIPs": [%s], "ports": [{"port": 80}]}}`, 1+n, []string{"", "", `"192.0.2.1"`}[random.IntN(3)])
		if random.IntN(3) > 0 {
			key, value = fmt.Sprint("/registry/services/endpoints/shop/s", n), fmt.Sprintf(
				`{"kind": "Endpoints", "subsets": [{"addresses": [{"ip": "10.1.0.%d"}], "ports": [{"port": 80, "name": %q}]}]}`, 1+random.IntN(3), []string{"", "", "misfit"}[random.IntN(3)])
		}
		if values[file][key] = value; random.IntN(4) == 0 {
			delete(values[file], key)
		}
		var err error
		exports[file], err = ReadValues(t.Context(), Request{File: fmt.Sprint(file, ".db"), Earlier: exports[file]}, func(add AddValue) (err error) {
			for _, key := range slices.Sorted(maps.Keys(values[file])) {
				err = add(key, 0, func() ([]byte, error) { return []byte(values[file][key]), nil })
			}
			return err
		})
		documents := Rejoin(exports, earlier)
		if want := Join(exports); err != nil || !reflect.DeepEqual(documents, want) {
			t.Fatalf("after %s: %v\n got %+v\nwant %+v", key, err, documents[file], want[file])
		}
		for _, before := range earlier {
			if before != documents[file] && slices.ContainsFunc(before.Services, func(s *services.Service) bool { return slices.Contains(documents[file].Services, s) }) {
				reused++
			}
		}
		earlier = map[*Objects]*services.Document{exports[0]: documents[0], exports[1]: documents[1]}
	}
	if reused == 0 {
		t.Error("every service was joined again")
	}
}
