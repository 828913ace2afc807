package services

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"stillproxy/internal/screen"
)

const (
	// A list of up to wholeList items is given whole. Of a longer one, shortList of those that differ are.
	wholeList = 3
	shortList = 6
)

// Difference is one value that differs: of a service or, without one, of the
// settings. Its JSON field names are a promise to scripts.
type Difference struct {
	Service string `json:"service,omitempty"`
	// Key is as in the files, or else "added" or "removed" for the whole service.
	Key string `json:"key"`
	Old string `json:"old,omitempty"`
	New string `json:"new,omitempty"`
}

// String gives "target_port 8080 → 8008".
func (d Difference) String() string {
	if d.Old == "" || d.New == "" {
		return fmt.Sprintf("%s (%s)", d.Key, d.Old+d.New)
	}
	return fmt.Sprintf("%s %s → %s", d.Key, d.Old, d.New)
}

// Line also names the service.
func (d Difference) Line() string { return cmp.Or(d.Service, "setting") + ": " + d.String() }

// Differences gives the old and new values of the service.
func (change Change) Differences() []Difference {
	c := comparison{service: change.Name.String(), keys: serviceKeys}
	before, after := change.Before, change.After
	switch {
	case before == nil:
		return []Difference{{Service: c.service, Key: "added", New: c.outline(after)}}
	case after == nil:
		return []Difference{{Service: c.service, Key: "removed", Old: c.outline(before)}}
	}
	c.values("", withDefaults(before), withDefaults(after))
	c.items("port", portsOf(before), portsOf(after))
	c.items("endpoint", endpointsOf(before), endpointsOf(after))
	if len(c.found) == 0 { // their order alone picks the port that is probed
		c.values("ports", before.Ports, after.Ports)
	}
	return c.found
}

// Compare gives the differences between any two values of one type, such as the
// settings, under a key that may be empty. keys is like serviceKeys.
func Compare(key string, before, after any, keys map[string]string) []Difference {
	c := comparison{keys: keys}
	c.values(key, before, after)
	return c.found
}

// serviceKeys holds the fields whose key is not their name in snake case. An empty one is not compared.
var serviceKeys = map[string]string{
	"Origin":          "",
	"ClusterIPs":      "cluster_ip",
	"ExternalIPs":     "external_ips",
	"LoadBalancerIPs": "load_balancer_ips",
	"ExternalPolicy":  "external_traffic_policy",
	"InternalPolicy":  "internal_traffic_policy",
	"Affinity":        "session_affinity",
	"AffinityTimeout": "session_affinity_timeout",
}

// comparison goes by reflection, so that a new key needs no code here.
type comparison struct {
	service string
	keys    map[string]string
	found   []Difference
}

func (c *comparison) outline(s *Service) string {
	addresses := c.texts(slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs))
	return fmt.Sprintf("address %s; ports %s; endpoints %s",
		cmp.Or(s.ExternalName, shortened(addresses)),
		shortened(c.texts(s.Ports)),
		shortened(slices.Sorted(maps.Keys(endpointsOf(s)))))
}

// withDefaults leaves out the ports and endpoints, which are compared one by one.
func withDefaults(s *Service) Service {
	filled := *s
	filled.Ports, filled.Endpoints = nil, nil
	filled.AffinityTimeout = cmp.Or(s.AffinityTimeout, DefaultAffinityTimeout)
	return filled
}

func portsOf(s *Service) map[string]any {
	ports := map[string]any{}
	for _, p := range s.Ports {
		p.TargetPort = p.Target()
		ports[p.String()] = p
	}
	return ports
}

func endpointsOf(s *Service) map[string]any {
	endpoints := map[string]any{}
	for _, e := range s.Endpoints {
		// An export may list an address twice, with other ports.
		if twin, _ := endpoints[e.String()].(Endpoint); twin.Ports != nil && e.Ports != nil {
			e.Ports = maps.Clone(e.Ports)
			maps.Copy(e.Ports, twin.Ports)
		}
		e.Weight = uint16(e.Share())
		endpoints[e.String()] = e
	}
	return endpoints
}

// items tells which ports or endpoints came and went, and how the others changed.
func (c *comparison) items(noun string, before, after map[string]any) {
	was, now := slices.Sorted(maps.Keys(before)), slices.Sorted(maps.Keys(after))
	c.lists(noun+"s", was, now)
	if noun == "port" && len(was) == 1 && len(now) == 1 {
		// The only port needs no name, and is the same port under another number.
		c.fields("", before[was[0]], after[now[0]], "Port", "EndPort", "Protocol")
		return
	}
	for _, name := range now {
		if old, stays := before[name]; stays && !reflect.DeepEqual(old, after[name]) {
			c.fields(noun+" "+name+" ", old, after[name])
		}
	}
}

var wordStart = regexp.MustCompile(`([a-z])([A-Z])`)

func (c *comparison) keyOf(field string) string {
	if key, special := c.keys[field]; special {
		return key
	}
	return strings.ToLower(wordStart.ReplaceAllString(field, "${1}_$2"))
}

func (c *comparison) fields(prefix string, before, after any, except ...string) {
	was, now := valueOf(before), valueOf(after)
	for i := range was.NumField() {
		field := was.Type().Field(i)
		if !field.IsExported() || slices.Contains(except, field.Name) {
			continue
		}
		a, b := was.Field(i).Interface(), now.Field(i).Interface()
		if !reflect.DeepEqual(a, b) && c.keyOf(field.Name) != "" {
			c.values(prefix+c.keyOf(field.Name), a, b)
		}
	}
}

func (c *comparison) values(key string, before, after any) {
	if _, secret := before.(Secret); secret {
		c.found = append(c.found, Difference{Service: c.service, Key: key, New: "changed"})
	} else if isTable(valueOf(before)) && isTable(valueOf(after)) {
		c.fields(strings.TrimPrefix(key+".", "."), before, after)
	} else {
		c.lists(key, c.texts(before), c.texts(after))
	}
}

// lists gives both in full if they are short, and otherwise what differs.
func (c *comparison) lists(key string, before, after []string) {
	if slices.Equal(before, after) {
		return
	}
	side := func(own, other []string) string {
		in := make(map[string]bool, len(other))
		for _, item := range other {
			in[item] = true
		}
		only := slices.DeleteFunc(slices.Clone(own), func(item string) bool { return in[item] })
		switch same := len(own) - len(only); {
		case same == 0 || max(len(before), len(after)) <= wholeList:
			return shortened(own)
		case len(only) == 0:
			return screen.Count(same, "other")
		default:
			return shortened(only) + " and " + screen.Count(same, "other")
		}
	}
	c.found = append(c.found, Difference{c.service, key, side(before, after), side(after, before)})
}

func shortened(items []string) string { return cmp.Or(screen.Some(items, shortList), "none") }

func isTable(v reflect.Value) bool {
	return v.Kind() == reflect.Struct && v.Type().Field(0).IsExported() && !v.Type().Implements(reflect.TypeFor[fmt.Stringer]())
}

func valueOf(value any) reflect.Value { return reflect.Indirect(reflect.ValueOf(value)) }

// texts spells out a value as a list, which is empty for one that is not set.
func (c *comparison) texts(value any) (items []string) {
	if set, isSet := value.(AddressSet); isSet {
		value = set.List()
	}
	switch v := valueOf(value); {
	case !v.IsValid():
	case v.IsZero() && slices.Contains([]reflect.Kind{reflect.String, reflect.Uint16, reflect.Struct}, v.Kind()):
	case v.Kind() == reflect.Slice:
		for _, item := range v.Seq2() {
			items = append(items, c.texts(item.Interface())...)
		}
	case v.Kind() == reflect.Map:
		for key, item := range v.Seq2() {
			items = append(items, strings.TrimPrefix(fmt.Sprintf("%v=%v", key, item), "="))
		}
		slices.Sort(items)
	case isTable(v):
		for i := range v.NumField() {
			if field := v.Type().Field(i); field.IsExported() {
				if texts := c.texts(v.Field(i).Interface()); len(texts) > 0 {
					items = append(items, c.keyOf(field.Name)+" = "+shortened(texts))
				}
			}
		}
		return []string{"{ " + strings.Join(items, ", ") + " }"}
	default:
		return []string{fmt.Sprint(v)}
	}
	return items
}
