package tomlfile

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/tomlvalue"
	"stillproxy/services"
)

func serviceFields(s *services.Service) tomlvalue.Fields {
	return tomlvalue.Fields{
		"cluster_ip", tomlvalue.List(&s.ClusterIPs, func(v tomlvalue.Value) (netip.Addr, error) {
			if strings.EqualFold(v.Peek(), "None") {
				s.Headless = true
				return netip.Addr{}, tomlvalue.ErrSkip
			}
			return tomlvalue.Address(v)
		}),
		"ports", tomlvalue.List(&s.Ports, portReader()),
		"endpoints", tomlvalue.List(&s.Endpoints, readEndpoint),
		"external_name", &s.ExternalName,
		"external_ips", &s.ExternalIPs,
		"load_balancer_ips", &s.LoadBalancerIPs,
		"load_balancer_source_ranges", &s.LoadBalancerSourceRanges,
		"allow_from", &s.AllowFrom,
		"health_check_node_port", tomlvalue.One(&s.HealthCheckNodePort, tomlvalue.Between[uint16](0, math.MaxUint16)),
		"external_traffic_policy", tomlvalue.Word(&s.ExternalPolicy, services.ParsePolicy),
		"internal_traffic_policy", tomlvalue.Word(&s.InternalPolicy, services.ParsePolicy),
		"source_address", tomlvalue.One(&s.SourceAddress, readSourceAddress),
		"balance", tomlvalue.Word(&s.Balance, services.ParseBalance),
		"session_affinity", tomlvalue.Word(&s.Affinity, services.ParseAffinity),
		"session_affinity_timeout", tomlvalue.One(&s.AffinityTimeout, affinityTimeout),
		"health_check", tomlvalue.One(&s.HealthCheck, readHealthCheck),
		"passive_check", tomlvalue.One(&s.PassiveCheck, readSwitch),
	}
}

func readSwitch(v tomlvalue.Value) (services.Switch, error) {
	on, err := tomlvalue.Bool(v)
	if on {
		return services.On, nil
	}
	return services.Off, err
}

func readSourceAddress(v tomlvalue.Value) (a services.SourceAddress, err error) {
	switch word := strings.ToLower(v.Peek()); {
	case word == "node" || word == "client":
		a.Client = word == "client"
	case len(v.Items()) == 0 || word != "" && !strings.ContainsAny(word, ".:"):
		err = fmt.Errorf(`%s is not known: use "node", "client", or a list of addresses`, v)
	default:
		tomlvalue.List(&a.Pool, tomlvalue.Address)(v)
		slices.SortFunc(a.Pool, netip.Addr.Compare)
		a.Pool = slices.Compact(a.Pool)
	}
	return a, err
}

// readService reads the table of a service or an override.
func (d *decoder) readService(table tomlvalue.Value) (*services.Service, tomlvalue.Given) {
	d.draft = services.Service{Origin: services.Origin{File: d.file.Name, Line: table.Line}}
	given := table.Read(&serviceAdvice, d.draftFields)
	s := new(d.draft)
	s.Origin.Keys = make([]services.KeyLine, len(given))
	for i, k := range given {
		s.Origin.Keys[i] = services.KeyLine{Key: services.Key(k.Key), Line: k.Line}
	}
	return s, given
}

func affinityTimeout(v tomlvalue.Value) (time.Duration, error) {
	d, err := tomlvalue.Duration(v)
	if err == nil && d == 0 {
		err = errors.New(`zero keeps no client: use 1s to 24h, or set session_affinity = "None"`)
	}
	return d, err
}

// portReader lists a port's fields once, for all the ports that it reads.
func portReader() func(tomlvalue.Value) (services.Port, error) {
	var p, short services.Port
	var shortHasProtocol bool
	var notAt []netip.Addr
	fields := tomlvalue.Fields{
		"name", &p.Name,
		"protocol", tomlvalue.Word(&p.Protocol, services.ParseProtocol),
		"port", tomlvalue.One(&short, func(v tomlvalue.Value) (services.Port, error) {
			shortHasProtocol = strings.Contains(v.Peek(), "/")
			return shortPort(v)
		}),
		"target_port", &p.TargetPort,
		"node_port", &p.NodePort,
		"not_at", &notAt,
	}
	return func(item tomlvalue.Value) (_ services.Port, err error) {
		if !item.IsTable() {
			return shortPort(item)
		}
		p, short, notAt = services.Port{}, services.Port{}, nil
		given := item.Read(&portAdvice, fields)
		p.Port, p.EndPort, p.NotAt = short.Port, short.EndPort, services.NewAddressSet(notAt...)
		switch {
		case !given.Has("port"):
			err = errors.New("an entry has no port: add one, such as port = 80")
		case given.Failed():
			err = tomlvalue.ErrSkip
		case !given.Has("protocol"):
			p.Protocol = short.Protocol
		case shortHasProtocol && short.Protocol != p.Protocol:
			err = fmt.Errorf("port %s also has protocol %s: keep one of the two", short, p.Protocol)
		}
		return p, err
	}
}

// shortPort reads 80, "53/udp" or "10000-10100/udp".
func shortPort(v tomlvalue.Value) (p services.Port, err error) {
	numbers, protocol, hasProtocol := strings.Cut(v.Peek(), "/")
	first, last, isRange := strings.Cut(numbers, "-")
	var ok bool
	if p.Port, ok = tomlvalue.ParsePort(first); ok && isRange {
		p.EndPort, ok = tomlvalue.ParsePort(last)
	}
	switch {
	case !ok && strings.Contains(numbers, ":"):
		err = fmt.Errorf(`%s is not a port: write a range as "10000-10100", and a mapping as { port = 80, target_port = 8080 }`, v)
	case !ok:
		err = fmt.Errorf(`%s is not a port: use a number from 1 to 65535, as in 80, "53/udp" or "10000-10100/udp"`, v)
	case hasProtocol:
		if p.Protocol, err = services.ParseProtocol(protocol); err != nil {
			err = fmt.Errorf("protocol %w", err)
		}
	}
	return p, err
}

// shortEndpoint reads an address or a host name, with or without a port.
func shortEndpoint(v tomlvalue.Value) (services.Endpoint, error) {
	at, err := tomlvalue.AddressPort(v)
	if err == nil {
		return services.Endpoint{Address: at.Addr(), Port: at.Port()}, nil
	}
	host, number, hasPort := strings.Cut(v.Peek(), ":")
	port, ok := tomlvalue.ParsePort(number)
	switch {
	case !tomlvalue.IsHostName(host) || strings.Contains(number, ":"):
		err = errors.New(strings.TrimSuffix(err.Error(), "; host names are not looked up"))
	case hasPort && !ok:
		err = fmt.Errorf(`%s is not a host name with a port from 1 to 65535: write one such as "db.example.org:5432"`, v)
	default:
		return services.Endpoint{Host: strings.ToLower(host), Port: port}, nil
	}
	return services.Endpoint{}, err
}

func readEndpoint(item tomlvalue.Value) (_ services.Endpoint, err error) {
	if !item.IsTable() {
		return shortEndpoint(item)
	}
	var e, short services.Endpoint
	var hints services.Hints
	given := item.Read(&endpointAdvice, tomlvalue.Fields{
		"address", tomlvalue.One(&short, shortEndpoint),
		"port", &e.Port,
		"ports", tomlvalue.One(&e.Ports, namedPorts),
		"node", &e.Node,
		"hostname", &e.Hostname,
		"weight", tomlvalue.One(&e.Weight, weight),
		"backup", &e.Backup,
		"state", tomlvalue.Word(&e.State, services.ParseState),
		"health_check", tomlvalue.One(&e.HealthCheck, readSwitch),
		"for_zones", tomlvalue.List(&hints.Zones, hint),
		"for_nodes", tomlvalue.List(&hints.Nodes, hint),
	})
	if len(hints.Zones)+len(hints.Nodes) > 0 {
		e.Hints = &hints
	}
	e.Address, e.Host = short.Address, short.Host
	switch {
	case !given.Has("address"):
		err = errors.New(`an entry has no address: add one, such as address = "10.0.0.1"`)
	case given.Failed("address"):
		err = tomlvalue.ErrSkip
	case e.Port == 0:
		e.Port = short.Port
	case short.Port != 0 && short.Port != e.Port:
		err = fmt.Errorf("endpoint %s also has port %d: keep one of the two", short.String(), e.Port)
	}
	return e, err
}

func hint(v tomlvalue.Value) (string, error) {
	name, err := tomlvalue.Text(v)
	if err == nil && name == "" {
		err = errors.New("the name is empty: give one, or remove the key")
	}
	return name, err
}

func weight(v tomlvalue.Value) (uint16, error) {
	if v.Peek() == "0" {
		return 0, errors.New(`0 is not valid: use 1 to 1000, or state = "down" to send it no new connections`)
	}
	return tomlvalue.Between[uint16](1, 1000)(v)
}

func namedPorts(table tomlvalue.Value) (map[string]uint16, error) {
	if !table.IsTable() {
		return nil, fmt.Errorf("%s is not a table of port names: write ports = { http = 8080 }, or port = 8080", table)
	}
	ports := map[string]uint16{}
	for _, v := range table.Entries() {
		if number, err := tomlvalue.Port(v); err == nil {
			ports[v.Key] = number
		} else {
			v.Fail("port %s: %v", tomlvalue.Quote(v.Key), err)
		}
	}
	return ports, nil
}

func readHealthCheck(table tomlvalue.Value) (*services.HealthCheck, error) {
	if strings.EqualFold(table.Peek(), "false") {
		return nil, nil
	}
	h := services.DefaultHealthCheck(services.ProbeTCP)
	var statuses []int
	count := tomlvalue.Between(1, math.MaxUint16)
	given := table.Read(&healthCheckAdvice, tomlvalue.Fields{
		"type", tomlvalue.Word(&h.Type, services.ParseProbeType),
		"port", &h.Port,
		"path", &h.Path,
		"host", &h.Host,
		"expect_status", tomlvalue.List(&statuses, tomlvalue.Between(200, 599)),
		"send", tomlvalue.One((*string)(&h.Send), tomlvalue.Verbatim),
		"expect", tomlvalue.One(&h.Expect, tomlvalue.Verbatim),
		"interval", tomlvalue.One(&h.Interval, tomlvalue.ShortDuration),
		"timeout", tomlvalue.One(&h.Timeout, tomlvalue.ShortDuration),
		"fall", tomlvalue.One(&h.Fall, count),
		"rise", tomlvalue.One(&h.Rise, count),
		"when_all_fail", tomlvalue.Word(&h.WhenAllFail, services.ParseFallback),
		"close_connections", &h.CloseConnections,
	})
	// What else is wrong with a check depends on its type and port.
	if !table.IsTable() || given.Failed("type", "port") {
		return nil, tomlvalue.ErrSkip
	}
	slices.Sort(statuses)
	h.ExpectStatus = strings.ReplaceAll(strings.Trim(fmt.Sprint(slices.Compact(statuses)), "[]"), " ", ", ")
	return &h, nil
}
