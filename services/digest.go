package services

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"
)

// digest is a hash of what a service means. Order, repeats, spelt-out defaults
// and the way a target port was given do not count.
//
// Nodes compare revisions across releases during an upgrade, so the encoding
// must not change: a new key adds bytes only where it is set.
type digest [sha256.Size]byte

func (s *Service) digest() digest {
	r := make(record, 0, 512).text(s.Name.Namespace).text(s.Name.Name)
	name := strings.ToLower(strings.TrimSuffix(s.ExternalName, "."))
	r = r.addresses(s.ClusterIPs).flag(s.Headless).text(name).addresses(s.ExternalIPs).addresses(s.LoadBalancerIPs)
	ports := sortedPorts(s)
	r = r.ports(s, ports).number(int(s.HealthCheckNodePort)).endpoints(s, ports)
	r = r.number(int(s.ExternalPolicy)).number(int(s.InternalPolicy))
	r = r.ranges(s.LoadBalancerSourceRanges).ranges(s.AllowFrom)
	r = r.number(int(s.StickyFor().Seconds())).healthCheck(s)
	for i, p := range ports {
		if p.NotAt != (AddressSet{}) {
			r = r.number(i).text(p.NotAt.packed)
		}
	}
	if s.PassiveCheck == Off {
		r = r.text("no passive check")
	}
	if s.Balance != BalanceRandom {
		r = r.text("balance").number(int(s.Balance))
	}
	if !s.SourceAddress.IsNode() {
		r = r.text("source address").text(s.SourceAddress.String())
	}
	return sha256.Sum256(r)
}

func sortedPorts(s *Service) []Port {
	if slices.IsSortedFunc(s.Ports, comparePorts) {
		return s.Ports
	}
	return slices.SortedFunc(slices.Values(s.Ports), comparePorts)
}

// record is an encoding in which no two values share their bytes.
type record []byte

func (r record) ports(s *Service, ports []Port) record {
	r = r.number(len(s.Ports))
	for _, p := range ports {
		r = r.text(p.Name).number(int(p.Protocol)).number(int(p.Port)).number(int(p.Last())).number(int(p.NodePort))
		// Where endpoints serve the port, their own numbers say it all.
		served := slices.ContainsFunc(s.Endpoints, func(e Endpoint) bool { _, ok := e.Serves(p); return ok })
		r = r.flag(served)
		if !served {
			r = r.number(int(p.Target()))
		}
	}
	return r
}

func (r record) endpoints(s *Service, ports []Port) record {
	all := make(record, 0, 32*len(s.Endpoints))
	each := make([][]byte, len(s.Endpoints))
	for i := range s.Endpoints {
		start := len(all)
		all = all.endpoint(&s.Endpoints[i], ports)
		each[i] = all[start:]
	}
	slices.SortFunc(each, bytes.Compare)
	each = slices.CompactFunc(each, bytes.Equal)
	r = r.number(len(each))
	for _, one := range each {
		r = append(r, one...)
	}
	return r
}

func (r record) endpoint(e *Endpoint, ports []Port) record {
	// These marks begin with the unspecified address, which no endpoint has.
	if e.Host != "" {
		r = r.address(netip.Addr{}).text(e.Host)
	}
	if e.Maintenance {
		r = r.address(netip.Addr{}).text("")
	}
	if e.HealthCheck == Off {
		r = r.address(netip.Addr{}).text("no health check")
	}
	r = r.address(e.Address).text(strings.ToLower(e.Node)).text(e.Hostname).number(e.Share()).flag(e.Backup).number(int(e.State))
	for _, p := range ports {
		number, _ := e.Serves(p)
		r = r.number(int(number))
	}
	return r
}

func (r record) healthCheck(s *Service) record {
	h := s.HealthCheck
	r = r.flag(h != nil)
	if h == nil {
		return r
	}
	r = r.number(int(h.Type)).number(int(h.Port)).text(strings.TrimPrefix(h.Path, "/"))
	r = r.number(int(h.Interval)).number(int(h.Timeout)).number(h.Fall).number(h.Rise)
	// Here alone the order of the ports has a meaning.
	if i := slices.IndexFunc(s.Ports, h.suits); h.Port == 0 && i >= 0 {
		r = r.number(int(s.Ports[i].Port))
	}
	if h.Host != "" || h.ExpectStatus != "" {
		r = r.text("request").text(h.Host).text(h.ExpectStatus)
	}
	if h.WhenAllFail != "" {
		r = r.text("when all fail").text(string(h.WhenAllFail))
	}
	if h.Send != "" || h.Expect != "" {
		r = r.text("dialogue").text(string(h.Send)).text(h.Expect)
	}
	if h.CloseConnections {
		r = r.text("close connections")
	}
	return r
}

func (r record) number(n int) record { return binary.AppendUvarint(r, uint64(n)) }

func (r record) text(t string) record { return append(r.number(len(t)), t...) }

func (r record) flag(set bool) record {
	if set {
		return append(r, 1)
	}
	return append(r, 0)
}

func (r record) address(a netip.Addr) record {
	raw := a.As16()
	return append(r, raw[:]...)
}

func (r record) addresses(list []netip.Addr) record {
	if len(list) > 1 {
		list = slices.Compact(slices.SortedFunc(slices.Values(list), netip.Addr.Compare))
	}
	r = r.number(len(list))
	for _, a := range list {
		r = r.address(a)
	}
	return r
}

func (r record) ranges(list []netip.Prefix) record {
	list = SortedRanges(list)
	r = r.number(len(list))
	for _, p := range list {
		r = r.address(p.Addr()).number(p.Bits())
	}
	return r
}

// SortedRanges returns the ranges without host bits or repeats, in order.
func SortedRanges(ranges []netip.Prefix) []netip.Prefix {
	var sorted []netip.Prefix
	for _, r := range ranges {
		sorted = append(sorted, r.Masked())
	}
	slices.SortFunc(sorted, netip.Prefix.Compare)
	return slices.Compact(sorted)
}
