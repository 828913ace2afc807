package config

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"unicode"

	"stillproxy/internal/config/tomlvalue"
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

func (r reader) setNodePortAddresses(v tomlvalue.Value) {
	primary, count := false, 0
	v.Items(func(item tomlvalue.Value) {
		primary, count = primary || strings.EqualFold(item.Peek(), "primary"), count+1
	})
	switch {
	case primary && count > 1:
		v.Fail(`%s has "primary" beside other values: give either it or ranges`, v.Key)
	case primary:
		r.NodePortAddresses, r.NodePortPrimary = nil, true
	default:
		r.NodePortPrimary = false
		tomlvalue.SetList(&r.NodePortAddresses, v, tomlvalue.Range)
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
