package config

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"stillproxy/internal/tomlvalue"
	"stillproxy/services"
)

// reader fills in settings, one key at a time.
type reader struct {
	*Settings
	dir string // that relative paths count from
}

func (r reader) set(v tomlvalue.Value) {
	switch v.Key {
	case "sources":
		tomlvalue.SetList(&r.Sources, v, r.path)
		r.DefaultSources = false
	case "etcd_prefix":
		tomlvalue.Set(&r.EtcdPrefix, v, etcdPrefix)
	case "service_cidr":
		tomlvalue.SetList(&r.ServiceCIDRs, v, tomlvalue.Range)
	case "cluster_cidr":
		tomlvalue.SetList(&r.ClusterCIDRs, v, tomlvalue.Range)
	case "nodeport_addresses":
		r.setNodePortAddresses(v)
	case "proxy_mode":
		tomlvalue.Set(&r.ProxyMode, v, proxyMode)
	case "flannel_env":
		tomlvalue.Set(&r.FlannelEnv, v, r.path)
	case "bridge":
		tomlvalue.Set(&r.Bridge, v, bridge)
	case "masquerade_all":
		tomlvalue.Set(&r.MasqueradeAll, v, tomlvalue.Bool)
	case "masquerade_bit":
		tomlvalue.Set(&r.MasqueradeBit, v, tomlvalue.Between[uint8](0, 31))
	case "node_name":
		tomlvalue.Set(&r.NodeName, v, r.nodeName)
	case "zone":
		tomlvalue.Set(&r.Zone, v, tomlvalue.Text)
	case "protected_ports":
		tomlvalue.SetList(&r.ProtectedPorts, v, tomlvalue.Port)
	case "maintenance":
		tomlvalue.SetList(&r.Maintenance, v, machine)
	case "watch":
		tomlvalue.Set(&r.Watch, v, tomlvalue.Bool)
	case "sync_period":
		tomlvalue.Set(&r.SyncPeriod, v, syncPeriod)
	case "max_removal":
		tomlvalue.Set(&r.MaxRemoval, v, fraction)
	case "stale_after":
		tomlvalue.Set(&r.StaleAfter, v, durationOrOff)
	case "nodes":
		// A part of the list would pass for all of the cluster.
		if !tomlvalue.SetList(&r.Nodes, v, node) {
			r.Nodes = nil
		}
	case "healthz_address":
		tomlvalue.Set(&r.HealthzAddress, v, listenAddress(defaultHealthzAddress))
	case "metrics_address":
		tomlvalue.Set(&r.MetricsAddress, v, listenAddress(defaultMetricsAddress))
	case "connection_metrics":
		tomlvalue.Set(&r.ConnectionMetrics, v, tomlvalue.Bool)
	case "state_dir":
		tomlvalue.Set(&r.StateDir, v, r.path)
	case "run_dir":
		tomlvalue.Set(&r.RunDir, v, r.path)
	case "announce":
		r.Announce = r.announce(v)
	case "dns":
		v.Fields(&dnsKeys, r.DNS.set)
	default:
		v.Fail("%s is not a setting: remove it", tomlvalue.Quote(v.Key))
	}
}

// loopbackRanges is what "localhost" stands for. Node ports never answer there, but
// as with kube-proxy, a family that has no other range then answers nowhere.
var loopbackRanges = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}

// setNodePortAddresses takes ranges and kube-proxy's three words, in any mix.
func (r reader) setNodePortAddresses(v tomlvalue.Value) {
	r.NodePortAddresses, r.NodePortPrimary = nil, false
	all := false
	v.Items(func(list tomlvalue.Value) {
		list.SplitAtCommas().Items(func(item tomlvalue.Value) {
			switch strings.ToLower(item.Peek()) {
			case "all":
				all = true
			case "primary":
				r.NodePortPrimary = true
			case "localhost":
				r.NodePortAddresses = append(r.NodePortAddresses, loopbackRanges...)
			default:
				if cidr, err := tomlvalue.Range(item); err != nil {
					item.Fail(`%s: %v; or use "primary" or "all"`, v.Key, err)
				} else {
					r.NodePortAddresses = append(r.NodePortAddresses, cidr)
				}
			}
		})
	})
	r.nodePortLocalhost = slices.ContainsFunc(r.NodePortAddresses, func(p netip.Prefix) bool { return p.Addr().IsLoopback() })
	if all {
		r.NodePortAddresses, r.NodePortPrimary = nil, false
	}
}

// etcdPrefix adds the first slash and drops the last, as the API server does.
func etcdPrefix(v tomlvalue.Value) (string, error) {
	prefix, err := tomlvalue.Text(v)
	if err != nil || strings.ContainsFunc(prefix, unicode.IsControl) {
		return "", fmt.Errorf(`%s is not a key prefix: write the API server's --etcd-prefix, such as "/registry"`, v)
	}
	if prefix == "" {
		return "", nil
	}
	return filepath.Join("/", prefix), nil
}

var dnsKeys = tomlvalue.Keys{
	Known:   []string{"address", "domain", "upstream", "ttl"},
	Aliases: map[string]string{"ip": "address", "listen": "address", "clusterdomain": "domain", "forward": "upstream", "nameservers": "upstream"},
	Example: `a [dns] header, and below it address = "172.21.0.10"`,
}

func (d *DNS) set(v tomlvalue.Value) {
	switch v.Key {
	case "address":
		var seen [2]bool
		tomlvalue.SetList(&d.Addresses, v, func(item tomlvalue.Value) (netip.Addr, error) {
			address, err := dnsAddress(item, seen)
			if err == nil {
				seen[services.FamilyOf(address)] = true
			}
			return address, err
		})
	case "domain":
		tomlvalue.Set(&d.Domain, v, domain)
	case "upstream":
		tomlvalue.SetList(&d.Upstreams, v, upstream)
	case "ttl":
		tomlvalue.Set(&d.TTL, v, ttl)
	}
}
