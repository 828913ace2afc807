package tomlfile

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"stillproxy/services"
)

// Write prints valid services as TOML, sorted by name, that Parse reads back to
// the same revision and cluster. Hints and zones are written only where they
// steer traffic. With a source revision, they are all written, as the
// nodes that read it have settings and services of their own.
func Write(w io.Writer, list []*services.Service, cluster services.Cluster) error {
	// The library's encoder cannot write a table inside a list on one line,
	// which is how people write ports and endpoints.
	const chunk = 64 << 10
	out := make(text, 0, chunk).cluster(cluster, slices.ContainsFunc(list, steersByZone))
	started := len(out) > 0
	for _, s := range slices.SortedFunc(slices.Values(list), func(a, b *services.Service) int { return a.Name.Compare(b.Name) }) {
		if len(out) > chunk {
			if _, err := w.Write(out); err != nil {
				return err
			}
			out = out[:0]
		}
		if started {
			out = out.raw("\n")
		}
		out, started = out.service(s, cluster.SourceRevision > 0), true
	}
	_, err := w.Write(out)
	return err
}

// AppendInvalid adds a service that its publisher could not read to a published file.
func AppendInvalid(file []byte, name services.Name, reason string) []byte {
	return text(file).raw("\n[services.").quoted(name.String()).raw("]\n").word("invalid", reason)
}

// text is TOML in the making.
type text []byte

func steersByZone(s *services.Service) bool {
	_, byZone := s.Steering()
	return byZone
}

func (t text) cluster(c services.Cluster, withZones bool) text {
	var nodes []services.Node
	published := c.SourceRevision > 0
	for _, n := range c.Nodes {
		if !withZones && !published {
			n.Zone = ""
		}
		if n.Address.IsValid() || n.Zone != "" {
			nodes = append(nodes, n)
		}
	}
	if len(c.ServiceCIDRs)+len(nodes) == 0 && !published {
		return t
	}
	if t = t.raw("[cluster]\n"); published {
		t = t.key("source_revision").raw(strconv.FormatInt(c.SourceRevision, 10)).raw("\n")
	}
	t = inline(t, "service_cidr", c.ServiceCIDRs, text.prefix)
	if published || !slices.Equal(c.AddedCIDRs, c.ServiceCIDRs) {
		t = inline(t, "added_service_cidr", c.AddedCIDRs, text.prefix)
	}
	return column(t, "nodes", nodes, text.node)
}

func (t text) node(n services.Node) text {
	if n == (services.Node{Address: n.Address}) {
		return t.address(n.Address)
	}
	t = t.raw("{ name = ").quoted(n.Name)
	if n.SecondAddress.IsValid() {
		t = listField(t, "address", []netip.Addr{n.Address, n.SecondAddress}, text.address)
	} else if n.Address.IsValid() {
		t = t.raw(", address = ").address(n.Address)
	}
	return t.textField("zone", n.Zone, "").raw(" }")
}

func (t text) service(s *services.Service, allHints bool) text {
	t = t.raw("[services.").quoted(s.Name.String()).raw("]\n")
	switch {
	case s.Headless:
		t = t.word(services.KeyClusterIP, "None")
	case len(s.ClusterIPs) == 1:
		t = t.key(services.KeyClusterIP).address(s.ClusterIPs[0]).raw("\n")
	default:
		t = inline(t, services.KeyClusterIP, s.ClusterIPs, text.address)
	}
	if s.ExternalName != "" {
		t = t.word(services.KeyExternalName, s.ExternalName)
	}
	t = column(t, services.KeyPorts, s.Ports, text.port)
	byNode, byZone := s.Steering()
	t = column(t, services.KeyEndpoints, sortedEndpoints(s.Endpoints), func(t text, e services.Endpoint) text {
		var hints services.Hints
		if e.Hints != nil && (byNode || allHints) {
			hints.Nodes = e.Hints.Nodes
		}
		if e.Hints != nil && (byZone || allHints) {
			hints.Zones = e.Hints.Zones
		}
		return t.endpoint(e, hints)
	})
	t = inline(t, services.KeyExternalIPs, s.ExternalIPs, text.address)
	t = inline(t, services.KeyLoadBalancerIPs, s.LoadBalancerIPs, text.address)
	t = inline(t, services.KeyLoadBalancerSourceRanges, s.LoadBalancerSourceRanges, text.prefix)
	t = inline(t, services.KeyAllowFrom, s.AllowFrom, text.prefix)
	if s.HealthCheckNodePort != 0 {
		t = t.key(services.KeyHealthCheckNodePort).number(int(s.HealthCheckNodePort)).raw("\n")
	}
	if s.ExternalPolicy != services.PolicyCluster {
		t = t.word(services.KeyExternalPolicy, s.ExternalPolicy.String())
	}
	if s.InternalPolicy != services.PolicyCluster {
		t = t.word(services.KeyInternalPolicy, s.InternalPolicy.String())
	}
	if s.SourceAddress.Client {
		t = t.word(services.KeySourceAddress, s.SourceAddress.String())
	}
	t = inline(t, services.KeySourceAddress, s.SourceAddress.Pool, text.address)
	if s.Balance != services.BalanceRandom {
		t = t.word(services.KeyBalance, s.Balance.String())
	}
	if s.Affinity != services.AffinityNone {
		t = t.word(services.KeyAffinity, s.Affinity.String())
	}
	if s.AffinityTimeout != 0 {
		t = t.word(services.KeyAffinityTimeout, duration(s.AffinityTimeout))
	}
	if s.PassiveCheck == services.Off {
		t = t.key(services.KeyPassiveCheck).raw("false\n")
	}
	return t.healthCheck(s.HealthCheck)
}

func sortedEndpoints(list []services.Endpoint) []services.Endpoint {
	compare := func(a, b services.Endpoint) int {
		return cmp.Or(a.Address.Compare(b.Address), cmp.Compare(a.Host, b.Host), cmp.Compare(a.Port, b.Port))
	}
	if !slices.IsSortedFunc(list, compare) {
		list = slices.Clone(list)
		slices.SortStableFunc(list, compare)
	}
	return list
}

func (t text) port(p services.Port) text {
	if p.Name == "" && p.Target() == p.Port && p.NodePort == 0 && p.NotAt == (services.AddressSet{}) {
		if p.Protocol == services.TCP && !p.IsRange() {
			return t.number(int(p.Port))
		}
		return t.quoted(p.String())
	}
	t = t.raw("{ ")
	if p.Name != "" {
		t = t.raw("name = ").quoted(p.Name).raw(", ")
	}
	if p.Protocol != services.TCP {
		t = t.raw("protocol = ").quoted(p.Protocol.String()).raw(", ")
	}
	if t = t.raw("port = "); p.IsRange() {
		t = t.raw(`"`).number(int(p.Port)).raw("-").number(int(p.EndPort)).raw(`"`)
	} else {
		t = t.number(int(p.Port))
	}
	t = t.numberField("target_port", int(p.Target()), int(p.Port)).numberField("node_port", int(p.NodePort), 0)
	return listField(t, "not_at", p.NotAt.List(), text.address).raw(" }")
}

func (t text) endpoint(e services.Endpoint, hints services.Hints) text {
	if len(hints.Zones)+len(hints.Nodes) == 0 && e.Ports == nil && e.Node == "" && e.Hostname == "" &&
		e.Share() == 1 && !e.Backup && e.State == services.Ready && e.HealthCheck == services.On {
		if e.Port == 0 && e.Host == "" {
			return t.address(e.Address)
		}
		return t.quoted(e.String())
	}
	if t = t.raw("{ address = "); e.Host == "" {
		t = t.address(e.Address)
	} else {
		t = t.quoted(e.Host)
	}
	if t = t.numberField("port", int(e.Port), 0); e.Ports != nil {
		t = t.raw(", ports = ").namedPorts(e.Ports)
	}
	t = t.textField("node", e.Node, "").textField("hostname", e.Hostname, "").numberField("weight", e.Share(), 1)
	if e.Backup {
		t = t.raw(", backup = true")
	}
	if e.HealthCheck == services.Off {
		t = t.raw(", health_check = false")
	}
	t = listField(t, "for_zones", hints.Zones, text.quoted)
	t = listField(t, "for_nodes", hints.Nodes, text.quoted)
	return t.textField("state", e.State.String(), services.Ready.String()).raw(" }")
}

func (t text) namedPorts(ports map[string]uint16) text {
	if len(ports) == 0 {
		return t.raw("{}")
	}
	separator := "{ "
	for _, name := range slices.Sorted(maps.Keys(ports)) {
		// The name of a valid port needs no quotes, unless it has none.
		t = t.raw(separator).raw(cmp.Or(name, `""`)).raw(" = ").number(int(ports[name]))
		separator = ", "
	}
	return t.raw(" }")
}

func (t text) healthCheck(h *services.HealthCheck) text {
	if h == nil {
		return t
	}
	usual := services.DefaultHealthCheck(h.Type)
	t = t.key(services.KeyHealthCheck).raw("{ type = ").quoted(h.Type.String())
	t = t.numberField("port", int(h.Port), 0).textField("path", h.Path, "").textField("host", h.Host, "")
	if h.ExpectStatus != "" {
		t = t.raw(", expect_status = [").raw(h.ExpectStatus).raw("]")
	}
	t = t.textField("send", string(h.Send), "").textField("expect", h.Expect, "")
	if h.CloseConnections {
		t = t.raw(", close_connections = true")
	}
	t = t.textField("interval", duration(h.Interval), duration(usual.Interval))
	t = t.textField("timeout", duration(h.Timeout), duration(usual.Timeout))
	t = t.numberField("fall", h.Fall, usual.Fall).numberField("rise", h.Rise, usual.Rise)
	return t.textField("when_all_fail", string(h.WhenAllFail), "").raw(" }\n")
}

// duration gives "3h" for "3h0m0s".
func duration(d time.Duration) string {
	return strings.Replace(strings.Replace(d.String(), "m0s", "m", 1), "h0m", "h", 1)
}

// inline writes a list on one line, unless it is empty.
func inline[T any](t text, key services.Key, items []T, write func(text, T) text) text {
	if len(items) == 0 {
		return t
	}
	return bracketed(t.key(key), items, write).raw("\n")
}

// listField writes a list within a table, unless it is empty.
func listField[T any](t text, key services.Key, items []T, write func(text, T) text) text {
	if len(items) == 0 {
		return t
	}
	return bracketed(t.raw(", ").key(key), items, write)
}

func bracketed[T any](t text, items []T, write func(text, T) text) text {
	t = write(t.raw("["), items[0])
	for _, item := range items[1:] {
		t = write(t.raw(", "), item)
	}
	return t.raw("]")
}

// column writes a list with a line for each item, so that changes diff well.
func column[T any](t text, key services.Key, items []T, write func(text, T) text) text {
	if len(items) < 2 {
		return inline(t, key, items, write)
	}
	t = t.key(key).raw("[\n")
	for _, item := range items {
		t = write(t.raw("  "), item).raw(",\n")
	}
	return t.raw("]\n")
}

func (t text) numberField(key string, value, usual int) text {
	if value == usual {
		return t
	}
	return t.raw(", ").raw(key).raw(" = ").number(value)
}

func (t text) textField(key, value, usual string) text {
	if value == usual {
		return t
	}
	return t.raw(", ").raw(key).raw(" = ").quoted(value)
}

func (t text) word(key services.Key, value string) text { return t.key(key).quoted(value).raw("\n") }

func (t text) key(key services.Key) text { return t.raw(string(key)).raw(" = ") }

func (t text) raw(s string) text { return append(t, s...) }

func (t text) number(n int) text { return strconv.AppendInt(t, int64(n), 10) }

func (t text) address(a netip.Addr) text {
	if a.Zone() != "" {
		return t.quoted(a.String())
	}
	return append(a.AppendTo(t.raw(`"`)), '"')
}

func (t text) prefix(p netip.Prefix) text { return append(p.AppendTo(t.raw(`"`)), '"') }

// quoted is not strconv.Quote, as TOML lacks some of Go's escapes.
func (t text) quoted(s string) text {
	t = append(t, '"')
	for _, r := range s {
		switch {
		case r == '"' || r == '\\':
			t = append(t, '\\', byte(r))
		case ' ' <= r && r <= '~':
			t = append(t, byte(r))
		default:
			t = fmt.Appendf(t, `\U%08X`, r)
		}
	}
	return append(t, '"')
}
