package kube

import (
	"context"
	"fmt"
	"reflect"
	"testing"
)

func TestAnEarlierReadSavesDecodingAndChangesNoResult(t *testing.T) {
	read := func(ctx context.Context, ports ...int) *Objects {
		objects, err := ReadValues(ctx, "a.db", func(add AddValue) (err error) {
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
	earlier := read(t.Context(), 80, 80, 99999)
	got, want := read(WithEarlier(t.Context(), earlier), 80, 81, 99999, 80), read(t.Context(), 80, 81, 99999, 80)
	if !reflect.DeepEqual(got, want) || len(got.content.Warnings) == 0 {
		t.Errorf("got %+v, want %+v", got.content, want.content)
	}
	if got.content.Services[0] != earlier.content.Services[0] {
		t.Error("an unchanged value was decoded again")
	}
}
