package kube

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
)

// Wanted reports whether the etcd key may hold something that is read. No
// other key's value need be looked at.
func Wanted(key string) bool {
	id, _ := identify(key)
	return id.Kind != ""
}

// identify goes by the end of the key, as the prefix is the cluster's choice. It
// returns that without outer slashes, and no kind for a key that is not read.
func identify(key string) (id identity, prefix string) {
	// last[i] is the i-th part from the end, and before[i] what precedes it.
	var last, before [4]string
	rest := key
	for i := range last {
		slash := strings.LastIndexByte(rest, '/')
		last[i], rest = rest[slash+1:], rest[:max(0, slash)]
		before[i] = strings.Trim(rest, "/")
	}
	switch name := last[0]; {
	case last[3] == "services" && last[2] == "specs":
		return identity{kindService, last[1], name}, before[3]
	case last[3] == "services" && last[2] == "endpoints":
		return identity{kindEndpoints, last[1], name}, before[3]
	case last[2] == "endpointslices":
		return identity{kindSlice, last[1], name}, before[2]
	case strings.EqualFold(path.Ext(name), ".toml"):
		id = identity{Kind: kindServiceFile, Name: key}
	case last[1] == "minions":
		id = identity{Kind: kindNode, Name: name}
	case last[1] == "servicecidrs":
		id = identity{Kind: kindServiceCIDR, Name: name}
	case last[1] == "ranges" && strings.HasSuffix(name, "serviceips"):
		id = identity{Kind: kindAllocation, Name: name}
	}
	return id, before[1]
}

// prefixes tells for each prefix whether it has a Service.
type prefixes map[string]bool

// check refuses an etcd in which the setting, or the lack of one, does not pick one cluster.
func (p prefixes) check(setting string) error {
	var clusters []string
	for _, prefix := range slices.Sorted(maps.Keys(p)) {
		// A cluster's custom resources lie one level below its prefix.
		_, nested := p[prefix[:max(0, strings.LastIndexByte(prefix, '/'))]]
		if p[prefix] || !nested || prefix == "" {
			clusters = append(clusters, fmt.Sprintf("%.100q", "/"+prefix))
		}
	}
	picked, list := strings.Trim(setting, "/"), strings.Join(clusters, " and ")
	_, found := p[picked]
	switch {
	case setting == "" && len(clusters) > 1:
		return fmt.Errorf("it holds %d clusters, under %.500s: pick one with the setting etcd_prefix (convert needs --config to see it)", len(clusters), list)
	case setting != "" && !found && len(clusters) > 0:
		return fmt.Errorf("it holds no cluster under %q, only under %.500s: correct etcd_prefix", "/"+picked, list)
	}
	return nil
}
