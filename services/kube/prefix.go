package kube

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// ReadCluster is ReadValues for an etcd that several clusters may share. It
// reads the one whose API server has the prefix or, given "", the only one.
// Service files belong to no cluster, and are always read.
func ReadCluster(ctx context.Context, file, prefix string, scan func(AddValue) error) (*Objects, error) {
	picked := strings.Trim(prefix, "/")
	return ReadValues(ctx, file, func(add AddValue) error {
		found := prefixes{}
		err := scan(func(key string, size int, load func() ([]byte, error)) error {
			if id, ok := identify([]byte(key)); ok && id.Kind != kindServiceFile {
				own := prefixOf(key, id.Kind)
				// Keys of the other kinds also fit a Secret in a namespace such as "minions".
				if id.Namespace != "" {
					found[own] = found[own] || id.Kind == kindService
				}
				if prefix != "" && own != picked {
					return nil
				}
			}
			return add(key, size, load)
		})
		_, has := found[picked]
		switch clusters := found.clusters(); {
		case err != nil:
			return err
		case prefix == "" && len(clusters) > 1:
			return place{file: file}.problem(fmt.Sprintf("it holds %d clusters, under %s: pick one with the setting etcd_prefix (convert needs --config to see it)", len(clusters), listPrefixes(clusters)))
		case prefix != "" && !has && len(clusters) > 0:
			return place{file: file}.problem(fmt.Sprintf("it holds no cluster under %q, only under %s: correct etcd_prefix", "/"+picked, listPrefixes(clusters)))
		}
		return nil
	})
}

// prefixOf returns what stands before an object's own part of its key, without outer slashes.
func prefixOf(key string, k kind) string {
	own := 2
	switch k {
	case kindService, kindEndpoints:
		own = 4
	case kindSlice:
		own = 3
	default:
	}
	for range own {
		key = key[:max(0, strings.LastIndexByte(key, '/'))]
	}
	return strings.Trim(key, "/")
}

// prefixes tells for each prefix whether it has a Service.
type prefixes map[string]bool

// clusters leaves out a cluster's custom resources, which lie one level below its prefix.
func (p prefixes) clusters() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(p)), func(prefix string) bool {
		_, nested := p[prefix[:max(0, strings.LastIndexByte(prefix, '/'))]]
		return !p[prefix] && nested && prefix != ""
	})
}

func listPrefixes(prefixes []string) string {
	const shown = 10
	var quoted []string
	for _, prefix := range prefixes[:min(len(prefixes), shown)] {
		quoted = append(quoted, fmt.Sprintf("%.100q", "/"+prefix))
	}
	if len(prefixes) > shown {
		quoted = append(quoted, "more")
	}
	return strings.Join(quoted, " and ")
}
