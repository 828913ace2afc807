// Package config reads the settings file and the flags that beat it.
package config

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/tomlvalue"
	"stillproxy/services"
	"stillproxy/services/tomlfile"
)

// DefaultPath is the settings file that is read without --config.
const DefaultPath = "/etc/stillproxy/stillproxy.toml"

// Settings are a host's settings, with the defaults filled in.
type Settings struct {
	Sources        []string // absolute
	DefaultSources bool     // sources was not given
	// EtcdPrefix picks one cluster of an etcd that holds several. It has no
	// final slash, unless it is "/". Empty: not given.
	EtcdPrefix string

	// Ranges are empty where they were not given.
	ServiceCIDRs, ClusterCIDRs, NodePortAddresses []netip.Prefix
	// NodePortPrimary means that nodeport_addresses has "primary", beside any ranges.
	NodePortPrimary bool
	// nodePortLocalhost means that it asks for loopback addresses, which are not served.
	nodePortLocalhost bool

	ProxyMode      ProxyMode
	FlannelEnv     string
	Bridge         string // "auto", "none" or a device name
	NodeName       string
	Zone           string // empty: that of this host's Node
	MasqueradeAll  bool
	MasqueradeBit  uint8
	ProtectedPorts []uint16
	Maintenance    []Machine

	Watch      bool
	SyncPeriod time.Duration
	StaleAfter time.Duration // zero: off
	MaxRemoval float64

	Nodes                          []string // "host" or "host:port"
	HealthzAddress, MetricsAddress string   // empty: off
	ConnectionMetrics              bool
	StateDir, RunDir               string

	DNS       DNS
	Announce  Announce
	Overrides []services.Override
}

// DNS are the settings of the built-in DNS server.
type DNS struct {
	Addresses []netip.Addr     // one per family; none: off
	Domain    string           // in lower case, without a final dot
	Upstreams []netip.AddrPort // none: those of resolv.conf
	TTL       time.Duration
}

// Flags gives, by settings key, text from the command line. Lists are
// comma-separated.
type Flags map[string]string

const (
	defaultHealthzAddress = ":10256"
	defaultMetricsAddress = "127.0.0.1:10249"
)

func defaults(dir string) *Settings {
	// A host without a name has no endpoints of its own by name.
	host, _ := os.Hostname()
	return &Settings{
		Sources:        []string{filepath.Join(dir, "services.d")},
		DefaultSources: true,
		FlannelEnv:     "/run/flannel/subnet.env",
		Bridge:         "auto",
		NodeName:       strings.ToLower(host),
		MasqueradeBit:  14,
		ProtectedPorts: []uint16{22},
		Watch:          true,
		SyncPeriod:     30 * time.Second,
		MaxRemoval:     0.5,
		HealthzAddress: defaultHealthzAddress,
		MetricsAddress: defaultMetricsAddress,
		StateDir:       "/var/lib/stillproxy",
		RunDir:         "/run/stillproxy",
		DNS:            DNS{Domain: "cluster.local", TTL: 5 * time.Second},
	}
}

// Parse reads a settings file's bytes; nil gives the defaults. Relative paths
// count from path's directory. The document holds the file's own services and
// cluster. With problems, the settings still hold every value that could be
// read, and defaults for the rest.
func Parse(path string, data []byte, flags Flags) (*Settings, *services.Document, []conditions.Condition) {
	file := tomlvalue.Parse(path, data)
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		file.Report(services.Invalid.In(path, "%v: name the settings file by its absolute path", err))
	}
	r := reader{defaults(dir), dir}
	document, overrides := tomlfile.Decode(file, r.fields())
	r.Overrides = overrides
	problems := append(flags.apply(r), file.Problems()...)
	if r.nodePortLocalhost {
		document.Warnings = append(document.Warnings, services.Suspicious.In(path,
			"nodeport_addresses: localhost is not served, as node ports never answer at a loopback address: dial another address of this host"))
	}
	return r.Settings, document, problems
}

// Check reports the flags whose values are not valid.
func (f Flags) Check() error {
	var errs []error
	for _, p := range f.apply(reader{Settings: &Settings{}}) {
		errs = append(errs, p)
	}
	return errors.Join(errs...)
}

func (f Flags) apply(r reader) []conditions.Condition {
	line := tomlvalue.FromFlags(f)
	line.Root().Read(&tomlvalue.Advice{}, r.fields())
	return line.Problems()
}
