package history

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"stillproxy/internal/config"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

const (
	// A list of up to wholeList items is given whole. Of a longer one, shortList of those that differ are.
	wholeList = 3
	shortList = 6
	none      = "none"
)

// Change is one value of a service or, without one, of the settings.
type Change struct {
	Service string `json:"service,omitempty"`
	// Key is as in the files, or else "added" or "removed" for the whole service.
	Key string `json:"key"`
	Old string `json:"old,omitempty"`
	New string `json:"new,omitempty"`
}

// String gives "target_port 8080 → 8008".
func (c Change) String() string {
	if c.Old == "" || c.New == "" {
		return fmt.Sprintf("%s (%s)", c.Key, c.Old+c.New)
	}
	return fmt.Sprintf("%s %s → %s", c.Key, c.Old, c.New)
}

// Line also names the service.
func (c Change) Line() string { return cmp.Or(c.Service, "setting") + ": " + c.String() }

// CompareSettings leaves out overrides, which show in the services that they change.
func CompareSettings(before, after *config.Settings) []Change {
	var c comparison
	if before != nil && before != after {
		c.values("", reflect.ValueOf(before), reflect.ValueOf(after))
	}
	return c.changes
}

// CompareAnswers tells of the host names that had addresses, and now have others.
func CompareAnswers(before, after map[string][]netip.Addr) []Change {
	var c comparison
	for _, name := range slices.Sorted(maps.Keys(after)) {
		if was := before[name]; len(was) > 0 && !slices.Equal(was, after[name]) {
			c.values(name, reflect.ValueOf(was), reflect.ValueOf(after[name]))
		}
	}
	return c.changes
}

// CompareService gives the old and new values of a service that has changed.
func CompareService(change services.Change) []Change {
	c, before, after := comparison{service: change.Name.String()}, change.Before, change.After
	switch {
	case before == nil:
		return []Change{{Service: c.service, Key: "added", New: outline(after)}}
	case after == nil:
		return []Change{{Service: c.service, Key: "removed", Old: outline(before)}}
	}
	c.values("", reflect.ValueOf(withDefaults(before)), reflect.ValueOf(withDefaults(after)))
	compareItems(&c, "port", portsOf(before), portsOf(after))
	compareItems(&c, "endpoint", endpointsOf(before), endpointsOf(after))
	if len(c.changes) == 0 { // their order alone picks the port that is probed
		c.values("ports", reflect.ValueOf(before.Ports), reflect.ValueOf(after.Ports))
	}
	return c.changes
}

func outline(s *services.Service) string {
	where := cmp.Or(s.ExternalName, list(texts(reflect.ValueOf(slices.Concat(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs)))))
	return fmt.Sprintf("address %s; ports %s; endpoints %s", where, list(texts(reflect.ValueOf(s.Ports))), list(slices.Sorted(maps.Keys(endpointsOf(s)))))
}

func withDefaults(s *services.Service) services.Service {
	filled := *s
	filled.Ports, filled.Endpoints, filled.AffinityTimeout = nil, nil, cmp.Or(s.AffinityTimeout, services.DefaultAffinityTimeout)
	return filled
}

func portsOf(s *services.Service) map[string]services.Port {
	ports := map[string]services.Port{}
	for _, p := range s.Ports {
		p.TargetPort = p.Target()
		ports[p.String()] = p
	}
	return ports
}

func endpointsOf(s *services.Service) map[string]services.Endpoint {
	endpoints := make(map[string]services.Endpoint, len(s.Endpoints))
	for _, e := range s.Endpoints {
		// An export may list an address twice, with other ports.
		if twin := endpoints[e.String()]; twin.Ports != nil && e.Ports != nil {
			e.Ports = maps.Clone(e.Ports)
			maps.Copy(e.Ports, twin.Ports)
		}
		e.Weight = uint16(e.Share())
		endpoints[e.String()] = e
	}
	return endpoints
}

// compareItems tells which ports or endpoints came and went, and how the others changed.
func compareItems[T any](c *comparison, noun string, before, after map[string]T) {
	was, now := slices.Sorted(maps.Keys(before)), slices.Sorted(maps.Keys(after))
	c.lists(noun+"s", was, now)
	if noun == "port" && len(was) == 1 && len(now) == 1 {
		// The only port needs no name, and is the same port under another number.
		c.fields("", reflect.ValueOf(before[was[0]]), reflect.ValueOf(after[now[0]]), "Port", "EndPort", "Protocol")
		return
	}
	for _, name := range now {
		if old, stays := before[name]; stays && !reflect.DeepEqual(old, after[name]) {
			c.fields(noun+" "+name+" ", reflect.ValueOf(old), reflect.ValueOf(after[name]))
		}
	}
}

// comparison goes by reflection, so that a new key cannot be forgotten.
type comparison struct {
	service string
	changes []Change
}

// keys holds the fields whose key is not their name in snake case. An empty one is not compared.
var keys = map[string]string{
	"Origin": "", "Overrides": "", "DefaultSources": "",
	"ClusterIPs": "cluster_ip", "ExternalIPs": "external_ips", "LoadBalancerIPs": "load_balancer_ips",
	"ExternalPolicy": "external_traffic_policy", "InternalPolicy": "internal_traffic_policy",
	"Affinity": "session_affinity", "AffinityTimeout": "session_affinity_timeout",
	"ServiceCIDRs": "service_cidr", "ClusterCIDRs": "cluster_cidr", "NodePortAddresses": "nodeport_addresses",
	"NodePortPrimary": `nodeport_addresses is "primary"`, "Upstreams": "upstream",
}

var wordStart = regexp.MustCompile(`([a-z])([A-Z])`)

func keyOf(field string) string {
	if key, special := keys[field]; special {
		return key
	}
	return strings.ToLower(wordStart.ReplaceAllString(field, "${1}_$2"))
}

func (c *comparison) fields(prefix string, before, after reflect.Value, except ...string) {
	for i := range before.NumField() {
		name, a, b := before.Type().Field(i).Name, before.Field(i), after.Field(i)
		if a.CanInterface() && !slices.Contains(except, name) && !reflect.DeepEqual(a.Interface(), b.Interface()) && keyOf(name) != "" {
			c.values(strings.Replace(prefix+keyOf(name), "dns.addresses", "dns.address", 1), a, b)
		}
	}
}

func (c *comparison) values(key string, before, after reflect.Value) {
	if a, b := reflect.Indirect(before), reflect.Indirect(after); isTable(a) && isTable(b) {
		c.fields(strings.TrimPrefix(key+".", "."), a, b)
	} else {
		c.lists(key, texts(a), texts(b))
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
			return list(own)
		case len(only) == 0:
			return screen.Count(same, "other")
		default:
			return list(only) + " and " + screen.Count(same, "other")
		}
	}
	c.changes = append(c.changes, Change{c.service, key, side(before, after), side(after, before)})
}

func list(items []string) string { return cmp.Or(screen.Some(items, shortList), none) }

func isTable(v reflect.Value) bool {
	return v.Kind() == reflect.Struct && v.Type().Field(0).IsExported() && !v.Type().Implements(reflect.TypeFor[fmt.Stringer]())
}

// texts spells out a value as a list, which is empty for one that is not set.
func texts(v reflect.Value) (items []string) {
	switch {
	case !v.IsValid(), v.IsZero() && slices.Contains([]reflect.Kind{reflect.String, reflect.Uint16, reflect.Struct}, v.Kind()):
	case v.Type() == reflect.TypeFor[services.AddressSet]():
		return texts(reflect.ValueOf(v.Interface().(services.AddressSet).List()))
	case v.Kind() == reflect.Slice:
		for i := range v.Len() {
			items = append(items, texts(v.Index(i))...)
		}
	case v.Kind() == reflect.Map:
		for key, value := range v.Seq2() {
			items = append(items, strings.TrimPrefix(fmt.Sprintf("%v=%v", key, value), "="))
		}
		slices.Sort(items)
	case isTable(v):
		for i := range v.NumField() {
			if field := v.Type().Field(i); field.IsExported() && len(texts(v.Field(i))) > 0 {
				items = append(items, keyOf(field.Name)+" = "+list(texts(v.Field(i))))
			}
		}
		return []string{"{ " + strings.Join(items, ", ") + " }"}
	default:
		return []string{fmt.Sprint(v)}
	}
	return items
}
