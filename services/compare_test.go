package services

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"
)

// full has something in every list, map and pointer, so that each field can be reached.
func full() *Service {
	s := web(everything)
	s.Ports[0].NotAt = NewAddressSet(ip("192.0.2.1"))
	s.Ports = append(s.Ports[:1], Port{Name: "other", Port: 100, EndPort: 200})
	s.Endpoints[0].Hints = &Hints{Zones: []string{"east"}, Nodes: []string{"node-a"}}
	s.Endpoints[1] = Endpoint{
		Address: ip("10.1.0.2"),
		Ports:   map[string]uint16{"http": 81},
		Hints:   &Hints{Zones: []string{"west"}, Nodes: []string{"node-b"}},
	}
	s.SourceAddress.Pool = []netip.Addr{ip("192.0.2.9")}
	return s
}

// eachField hands over a way to change each field at every depth. Of a list it takes the first item.
func eachField(t *testing.T, path string, v reflect.Value, visit func(path string, change func())) {
	set := func(value any) { visit(path, func() { v.Set(reflect.ValueOf(value).Convert(v.Type())) }) }
	switch value := v.Interface().(type) {
	case Origin:
		return
	case netip.Addr:
		set(ip("203.0.113.9"))
		return
	case netip.Prefix:
		set(netip.MustParsePrefix("203.0.113.0/24"))
		return
	case AddressSet:
		set(NewAddressSet(ip("192.0.2.2")))
		return
	case time.Duration:
		set(value + time.Minute)
		return
	case map[string]uint16:
		set(map[string]uint16{"http": 9})
		return
	}
	switch {
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			eachField(t, path+"."+v.Type().Field(i).Name, v.Field(i), visit)
		}
	case v.Kind() == reflect.Pointer && !v.IsNil():
		eachField(t, path, v.Elem(), visit)
	case v.Kind() == reflect.Slice && v.Len() > 0:
		eachField(t, path, v.Index(0), visit)
	case v.Kind() == reflect.Bool:
		set(!v.Bool())
	case v.Kind() == reflect.String:
		set(v.String() + "x")
	case v.CanInt():
		set(v.Int() ^ 1)
	case v.CanUint() && strings.HasSuffix(path, ".EndPort"):
		set(90)
	case v.CanUint():
		set(v.Uint() ^ 1)
	default:
		t.Fatalf("%s cannot be changed: give it a value in full, or teach its type to this test", path)
	}
}

func TestEveryFieldOfAServiceIsCompared(t *testing.T) {
	var paths []string
	eachField(t, "Service", reflect.ValueOf(full()), func(path string, _ func()) { paths = append(paths, path) })
	if !full().Equal(full()) || len(paths) < 40 {
		t.Fatalf("a service differs from its copy, or has only the fields %v", paths)
	}
	for _, path := range paths {
		before, after := full(), full()
		eachField(t, "Service", reflect.ValueOf(after), func(at string, change func()) {
			if at == path {
				change()
			}
		})
		if before.Equal(after) || after.Equal(before) {
			t.Errorf("%s is missing from Equal", path)
		}
		if isHint := strings.Contains(path, ".Hints."); (before.digest() == after.digest()) != isHint {
			t.Errorf("%s is missing from the digest, or is a hint and in it", path)
		}
		changes := catalog(after).ChangesSince(catalog(before))
		if len(changes) == 0 || len(changes[0].Differences()) == 0 {
			t.Errorf("%s is not reported as a change", path)
		}
	}
}

func TestAnEndpointWithNoPortsDiffersFromOneWithAll(t *testing.T) {
	none := web(firstEndpoint(func(e *Endpoint) { e.Ports = map[string]uint16{} }))
	if web().Equal(none) {
		t.Error("they are equal")
	}
}
