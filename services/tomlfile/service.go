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

// readService reads the table of a service or an override. It also returns the
// keys whose values could not be read in full.
func readService(file string, table tomlvalue.Value) (s *services.Service, unread []services.Key) {
	s = &services.Service{Origin: services.Origin{File: file, Line: table.Line, Keys: make([]services.KeyLine, 0, 3)}}
	table.Fields(&serviceKeys, func(v tomlvalue.Value) {
		key := services.Key(v.Key)
		s.Origin.Keys = append(s.Origin.Keys, services.KeyLine{Key: key, Line: v.Line})
		if !readKey(s, v) {
			unread = append(unread, key)
		}
	})
	return s, unread
}

func readKey(s *services.Service, v tomlvalue.Value) bool {
	switch services.Key(v.Key) {
	case services.KeyClusterIP:
		return readClusterIPs(s, v)
	case services.KeyExternalName:
		return tomlvalue.Set(&s.ExternalName, v, tomlvalue.Text)
	case services.KeyPorts:
		return readEntries(&s.Ports, v, readPort)
	case services.KeyEndpoints:
		return readEntries(&s.Endpoints, v, readEndpoint)
	case services.KeyExternalIPs:
		return tomlvalue.SetList(&s.ExternalIPs, v, tomlvalue.Address)
	case services.KeyLoadBalancerIPs:
		return tomlvalue.SetList(&s.LoadBalancerIPs, v, tomlvalue.Address)
	case services.KeyLoadBalancerSourceRanges:
		return tomlvalue.SetList(&s.LoadBalancerSourceRanges, v, tomlvalue.Range)
	case services.KeyAllowFrom:
		return tomlvalue.SetList(&s.AllowFrom, v, tomlvalue.Range)
	case services.KeyHealthCheckNodePort:
		return tomlvalue.Set(&s.HealthCheckNodePort, v, tomlvalue.Between[uint16](0, math.MaxUint16))
	case services.KeyExternalPolicy:
		return tomlvalue.Set(&s.ExternalPolicy, v, tomlvalue.Word(services.ParsePolicy))
	case services.KeyInternalPolicy:
		return tomlvalue.Set(&s.InternalPolicy, v, tomlvalue.Word(services.ParsePolicy))
	case services.KeyAffinity:
		return tomlvalue.Set(&s.Affinity, v, tomlvalue.Word(services.ParseAffinity))
	case services.KeyAffinityTimeout:
		return tomlvalue.Set(&s.AffinityTimeout, v, affinityTimeout)
	case services.KeyHealthCheck:
		s.HealthCheck = readHealthCheck(v)
	}
	return true
}

func readClusterIPs(s *services.Service, v tomlvalue.Value) bool {
	ok := true
	v.Items(func(item tomlvalue.Value) {
		if strings.EqualFold(item.Peek(), "None") {
			s.Headless = true
		} else if ip, err := tomlvalue.Address(item); err == nil {
			s.ClusterIPs = append(s.ClusterIPs, ip)
		} else {
			item.Fail("%s: %v", v.Key, err)
			ok = false
		}
	})
	return ok
}

// readEntries reads a list whose items report their own errors.
func readEntries[T any](target *[]T, v tomlvalue.Value, read func(tomlvalue.Value) (T, bool)) bool {
	if v.Len() > 0 {
		*target = make([]T, 0, v.Len())
	}
	v.Items(func(item tomlvalue.Value) {
		if entry, ok := read(item); ok {
			*target = append(*target, entry)
		}
	})
	return len(*target) == v.Len()
}

func affinityTimeout(v tomlvalue.Value) (time.Duration, error) {
	d, err := tomlvalue.Duration(v)
	if err == nil && d == 0 {
		err = errors.New(`zero keeps no client: use 1s to 24h, or set session_affinity = "None"`)
	}
	return d, err
}

func readPort(item tomlvalue.Value) (p services.Port, ok bool) {
	if !item.IsTable() {
		ok = tomlvalue.Set(&p, item, shortPort)
		return p, ok
	}
	var short services.Port
	var hasPort, hasProtocol, shortHasProtocol bool
	ok = true
	item.Fields(&portKeys, func(v tomlvalue.Value) {
		read := false
		switch v.Key {
		case "name":
			read = tomlvalue.Set(&p.Name, v, tomlvalue.Text)
		case "protocol":
			hasProtocol = true
			read = tomlvalue.Set(&p.Protocol, v, tomlvalue.Word(services.ParseProtocol))
		case "port":
			hasPort, shortHasProtocol = true, strings.Contains(v.Peek(), "/")
			read = tomlvalue.Set(&short, v, shortPort)
		case "target_port":
			read = tomlvalue.Set(&p.TargetPort, v, tomlvalue.Port)
		case "node_port":
			read = tomlvalue.Set(&p.NodePort, v, tomlvalue.Port)
		case "not_at":
			var addresses []netip.Addr
			read = tomlvalue.SetList(&addresses, v, tomlvalue.Address)
			p.NotAt = services.NewAddressSet(addresses...)
		}
		ok = ok && read
	})
	p.Port, p.EndPort = short.Port, short.EndPort
	switch {
	case !hasPort:
		item.Fail("an entry of ports has no port: add one, such as port = 80")
		return p, false
	case !hasProtocol:
		p.Protocol = short.Protocol
	case ok && shortHasProtocol && short.Protocol != p.Protocol:
		item.Fail("port %s also has protocol %s: keep one of the two", short, p.Protocol)
		return p, false
	}
	return p, ok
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

func readEndpoint(item tomlvalue.Value) (services.Endpoint, bool) {
	if item.IsTable() {
		return readEndpointTable(item)
	}
	return shortEndpoint(item)
}

// shortEndpoint reads an address or a host name, with or without a port.
func shortEndpoint(v tomlvalue.Value) (services.Endpoint, bool) {
	at, err := tomlvalue.AddressPort(v)
	if err == nil {
		return services.Endpoint{Address: at.Addr(), Port: at.Port()}, true
	}
	if host, number, hasPort := strings.Cut(v.Peek(), ":"); tomlvalue.IsHostName(host) && !strings.Contains(number, ":") {
		port, ok := tomlvalue.ParsePort(number)
		if ok || !hasPort {
			return services.Endpoint{Host: strings.Clone(strings.ToLower(host)), Port: port}, true
		}
		err = fmt.Errorf(`%s is not a host name with a port from 1 to 65535: write one such as "db.example.org:5432"`, v)
	}
	v.Fail("%s: %s", v.Key, strings.TrimSuffix(err.Error(), "; host names are not looked up"))
	return services.Endpoint{}, false
}

func readEndpointTable(item tomlvalue.Value) (e services.Endpoint, ok bool) {
	var short services.Endpoint
	var hints services.Hints
	hasAddress := false
	item.Fields(&endpointKeys, func(v tomlvalue.Value) {
		switch v.Key {
		case "address":
			hasAddress = true
			short, ok = shortEndpoint(v)
		case "port":
			tomlvalue.Set(&e.Port, v, tomlvalue.Port)
		case "ports":
			tomlvalue.Set(&e.Ports, v, namedPorts)
		case "node":
			tomlvalue.Set(&e.Node, v, tomlvalue.Text)
		case "hostname":
			tomlvalue.Set(&e.Hostname, v, tomlvalue.Text)
		case "weight":
			tomlvalue.Set(&e.Weight, v, weight)
		case "backup":
			tomlvalue.Set(&e.Backup, v, tomlvalue.Bool)
		case "state":
			tomlvalue.Set(&e.State, v, tomlvalue.Word(services.ParseState))
		case "for_zones":
			tomlvalue.SetList(&hints.Zones, v, hint)
		case "for_nodes":
			tomlvalue.SetList(&hints.Nodes, v, hint)
		}
	})
	if len(hints.Zones)+len(hints.Nodes) > 0 {
		e.Hints = new(hints)
	}
	e.Address, e.Host = short.Address, short.Host
	switch {
	case !hasAddress:
		item.Fail(`an entry of endpoints has no address: add one, such as address = "10.0.0.1"`)
	case e.Port == 0:
		e.Port = short.Port
	case short.Port != 0 && short.Port != e.Port:
		item.Fail("endpoint %s also has port %d: keep one of the two", short.String(), e.Port)
	}
	return e, ok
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
	table.Entries(func(v tomlvalue.Value) {
		if number, err := tomlvalue.Port(v); err == nil {
			ports[strings.Clone(v.Key)] = number
		} else {
			v.Fail("port %s: %v", tomlvalue.Quote(v.Key), err)
		}
	})
	return ports, nil
}

func readHealthCheck(table tomlvalue.Value) *services.HealthCheck {
	if strings.EqualFold(table.Peek(), "false") {
		return nil
	}
	h := services.DefaultHealthCheck(services.ProbeTCP)
	known := table.IsTable()
	table.Fields(&healthCheckKeys, func(v tomlvalue.Value) {
		switch v.Key {
		case "type":
			known = tomlvalue.Set(&h.Type, v, tomlvalue.Word(services.ParseProbeType)) && known
		case "port":
			known = tomlvalue.Set(&h.Port, v, tomlvalue.Port) && known
		case "path":
			tomlvalue.Set(&h.Path, v, tomlvalue.Text)
		case "host":
			tomlvalue.Set(&h.Host, v, tomlvalue.Text)
		case "expect_status":
			var codes []int
			tomlvalue.SetList(&codes, v, tomlvalue.Between(200, 599))
			slices.Sort(codes)
			h.ExpectStatus = strings.ReplaceAll(strings.Trim(fmt.Sprint(slices.Compact(codes)), "[]"), " ", ", ")
		case "interval":
			tomlvalue.Set(&h.Interval, v, tomlvalue.ShortDuration)
		case "timeout":
			tomlvalue.Set(&h.Timeout, v, tomlvalue.ShortDuration)
		case "fall":
			tomlvalue.Set(&h.Fall, v, tomlvalue.Between(1, math.MaxUint16))
		case "rise":
			tomlvalue.Set(&h.Rise, v, tomlvalue.Between(1, math.MaxUint16))
		case "when_all_fail":
			tomlvalue.Set(&h.WhenAllFail, v, tomlvalue.Word(services.ParseFallback))
		}
	})
	if !known {
		// What else is wrong with a check depends on its type and port.
		return nil
	}
	return &h
}
