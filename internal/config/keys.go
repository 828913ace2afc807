package config

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"stillproxy/internal/tomlvalue"
)

// reader fills in settings.
type reader struct {
	*Settings
	dir string // that relative paths count from
}

func (r reader) fields() tomlvalue.Fields {
	return tomlvalue.Fields{
		"sources", func(v tomlvalue.Value) {
			tomlvalue.List(&r.Sources, r.path)(v)
			r.DefaultSources = false
		},
		"proxy_mode", tomlvalue.One(&r.ProxyMode, proxyMode),
		"etcd_prefix", tomlvalue.One(&r.EtcdPrefix, etcdPrefix),
		"service_cidr", &r.ServiceCIDRs,
		"cluster_cidr", &r.ClusterCIDRs,
		"flannel_env", tomlvalue.One(&r.FlannelEnv, r.path),
		"bridge", tomlvalue.One(&r.Bridge, bridge),
		"masquerade_all", &r.MasqueradeAll,
		"masquerade_bit", tomlvalue.One(&r.MasqueradeBit, tomlvalue.Between[uint8](0, 31)),
		"node_name", tomlvalue.One(&r.NodeName, r.nodeName),
		"zone", &r.Zone,
		"nodeport_addresses", r.setNodePortAddresses,
		"protected_ports", tomlvalue.List(&r.ProtectedPorts, tomlvalue.Port),
		"maintenance", tomlvalue.List(&r.Maintenance, machine),
		"watch", &r.Watch,
		"sync_period", tomlvalue.One(&r.SyncPeriod, syncPeriod),
		"max_removal", tomlvalue.One(&r.MaxRemoval, fraction),
		"stale_after", tomlvalue.One(&r.StaleAfter, durationOrOff),
		"nodes", r.setNodes,
		"healthz_address", tomlvalue.One(&r.HealthzAddress, listenAddress(defaultHealthzAddress)),
		"metrics_address", tomlvalue.One(&r.MetricsAddress, listenAddress(defaultMetricsAddress)),
		"connection_metrics", &r.ConnectionMetrics,
		"state_dir", tomlvalue.One(&r.StateDir, r.path),
		"run_dir", tomlvalue.One(&r.RunDir, r.path),
		"announce", r.setAnnounce,
		"dns", r.DNS.set,
	}
}

func (r reader) setNodes(v tomlvalue.Value) {
	tomlvalue.List(&r.Nodes, node)(v)
	// A part of the list would pass for all of the cluster.
	if len(r.Nodes) != len(v.Items()) {
		r.Nodes = nil
	}
}

// loopbackRanges is what "localhost" stands for. Node ports never answer there, but
// as with kube-proxy, a family that has no other range then answers nowhere.
var loopbackRanges = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}

// setNodePortAddresses takes ranges and kube-proxy's three words, in any mix.
func (r reader) setNodePortAddresses(v tomlvalue.Value) {
	r.NodePortAddresses, r.NodePortPrimary = nil, false
	all := false
	for _, list := range v.Items() {
		for _, item := range list.SplitAtCommas().Items() {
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
		}
	}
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

var dnsAdvice = tomlvalue.Advice{
	Aliases: map[string]string{"ip": "address", "listen": "address", "clusterdomain": "domain", "forward": "upstream", "nameservers": "upstream"},
	Example: `a [dns] header, and below it address = "172.21.0.10"`,
}

func (d *DNS) set(table tomlvalue.Value) {
	var seen [2]bool
	table.Read(&dnsAdvice, tomlvalue.Fields{
		"address", tomlvalue.List(&d.Addresses, func(v tomlvalue.Value) (netip.Addr, error) { return dnsAddress(v, &seen) }),
		"domain", tomlvalue.One(&d.Domain, domain),
		"upstream", tomlvalue.List(&d.Upstreams, upstream),
		"ttl", tomlvalue.One(&d.TTL, ttl),
	})
}
