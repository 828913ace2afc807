// Package tomlfile reads and writes service files.
package tomlfile

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/conditions"
	"stillproxy/internal/tomlvalue"
	"stillproxy/services"
)

// MaxSize is the size in bytes of the largest file that Parse reads.
const MaxSize = tomlvalue.MaxSize

// Parse reads a service file; file is only for origins and messages. It reports
// every error of form and those of Service.Validate, sorted by line. With
// problems, the document holds only the services that are sound by themselves,
// and must not become active.
//
// A published file, which has a source revision, is read as exports are: an
// invalid service or node is left out with a warning. Broken TOML is still a problem.
func Parse(file string, data []byte) (*services.Document, []conditions.Condition) {
	f := tomlvalue.Parse(file, data)
	document, _ := Decode(f, nil)
	return document, f.Problems()
}

// Decode reads the services, cluster and overrides of a settings file, and hands
// each of its other keys to setting. Without setting, f is a service file.
// Problems are reported to f. Outside this module, use Parse.
func Decode(f *tomlvalue.File, setting func(tomlvalue.Value)) (*services.Document, []services.Override) {
	d := decoder{file: f, document: &services.Document{}, lines: map[services.Name]int{}}
	keys := &serviceFileKeys
	f.Hints = serviceFileHints
	if setting != nil {
		keys, f.Hints = &settingsFileKeys, settingsFileHints
	}
	d.faults()
	d.published = setting == nil && isPublished(f.Root())
	f.Root().Fields(keys, func(v tomlvalue.Value) {
		switch v.Key {
		case "services":
			eachTable(v, `[services."shop/web"]`, func(v tomlvalue.Value) { d.alone(func() { d.service(v) }) })
		case "overrides":
			eachTable(v, `[overrides."shop/*"]`, d.override)
		case "cluster":
			d.cluster(v)
		default:
			setting(v)
		}
	})
	d.document.Warnings = append(d.document.Warnings, f.Warnings...)
	return d.document, d.overrides
}

type decoder struct {
	file      *tomlvalue.File
	document  *services.Document
	overrides []services.Override
	lines     map[services.Name]int // where each service was defined
	patterns  map[string]int        // and each override
	cutShort  map[[2]string]bool    // tables that lost keys to a syntax error
	published bool
}

func isPublished(root tomlvalue.Value) (published bool) {
	root.Entries(func(v tomlvalue.Value) {
		published = published || strings.EqualFold(v.Key, "cluster") && v.Has("source_revision")
	})
	return published
}

// alone turns the problems that read reports into warnings, in a published file
// that is valid so far.
func (d *decoder) alone(read func()) {
	before := *d.file
	if read(); !d.published || before.Count() > 0 || d.file.Count() == 0 {
		return
	}
	for _, p := range d.file.Problems() {
		p.Message += "; until then it is skipped"
		d.document.Warnings = append(d.document.Warnings, p)
	}
	*d.file = before
}

func (d *decoder) faults() {
	d.cutShort = map[[2]string]bool{}
	for _, fault := range d.file.Faults {
		problem := conditions.Condition{File: d.file.Name, Line: fault.Line, Message: fault.Message}
		if len(fault.Table) > 1 {
			section := strings.ToLower(fault.Table[0])
			d.cutShort[[2]string{section, fault.Table[1]}] = true
			if name, err := services.ParseName(fault.Table[1]); err == nil && section == "services" {
				problem.Service = name.String()
			}
		}
		d.file.Report(problem)
	}
}

// eachTable visits the tables below [services] or [overrides].
func eachTable(section tomlvalue.Value, example string, visit func(tomlvalue.Value)) {
	if !section.IsTable() {
		section.Fail("%s is %s: give each its own header, such as %s", section.Key, section, example)
		return
	}
	section.Entries(func(v tomlvalue.Value) {
		switch {
		// No service can be called health_check, but one can be called ports.
		case (!v.IsTable() || strings.Contains(v.Key, "_")) && slices.Contains(serviceKeys.Known, v.Key):
			v.Fail("%s belongs to no service: put it below a header with a name, such as %s", v.Key, example)
		case !v.IsTable():
			v.Fail("%s is %s, not a table: write a header with single brackets, such as %s", tomlvalue.Quote(v.Key), v, example)
		case !splitName(section.Key, v):
			visit(v)
		}
	})
}

// splitName reports [services.shop.web], written for [services."shop/web"].
func splitName(section string, v tomlvalue.Value) bool {
	var inner []tomlvalue.Value
	only := true
	v.Entries(func(field tomlvalue.Value) {
		if only = only && isNestedService(field); only {
			inner = append(inner, field)
		}
	})
	if !only {
		return false
	}
	for _, field := range inner {
		field.Fail("a dot does not join a namespace and a name: write [%s.%s]", section, tomlvalue.Quote(v.Key+"/"+field.Key))
	}
	return len(inner) > 0
}

func isNestedService(v tomlvalue.Value) bool {
	return v.IsTable() && !slices.Contains(serviceKeys.Known, strings.ToLower(v.Key)) && slices.ContainsFunc(serviceKeys.Known, v.Has)
}

func (d *decoder) service(v tomlvalue.Value) {
	before := d.file.Count()
	name, err := services.ParseName(strings.Clone(strings.TrimSpace(v.Key)))
	v.Service = name.String()
	if err != nil {
		v.Fail("%v", err)
	} else if line, repeated := d.lines[name]; repeated {
		v.Fail("it is also defined on line %d: remove one, or rename it", line)
	} else {
		d.lines[name] = v.Line
	}
	if d.published && v.Has("invalid") {
		// This replaces a service that its publisher could not read.
		v.Entries(func(reason tomlvalue.Value) { v.Fail("it was invalid when it was published: %.500s", reason.Peek()) })
		return
	}
	s, unread := readService(d.file.Name, v)
	if d.cutShort[[2]string{"services", v.Key}] {
		return
	}
	if s.Name = name; err != nil {
		s.Name = services.Name{Namespace: services.DefaultNamespace, Name: "invalid"}
	}
	standIn(s, unread)
	problems, warnings := s.Validate()
	for _, p := range problems {
		p.Service = v.Service
		d.file.Report(p)
	}
	if d.file.Count() == before {
		d.document.Services = append(d.document.Services, s)
		d.document.Warnings = append(d.document.Warnings, warnings...)
	}
}

// standIn makes up for values that could not be read, so that validation finds
// the service's other errors and none that merely follow from these.
func standIn(s *services.Service, unread []services.Key) {
	for _, key := range unread {
		switch {
		case key == services.KeyClusterIP && len(s.ClusterIPs) == 0 && !s.Headless:
			s.ClusterIPs = []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, 1})}
		case (key == services.KeyExternalIPs || key == services.KeyLoadBalancerIPs) && !s.Proxied() && !s.Headless && s.ExternalName == "":
			s.ExternalIPs = []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, 1})}
		case key == services.KeyExternalName && len(s.ClusterIPs) == 0 && !s.Headless:
			s.ExternalName = "example.org"
		case key == services.KeyPorts:
			if len(s.Ports) == 0 {
				s.Ports = []services.Port{{Port: 1}}
			}
			if !s.Proxied() && !s.Headless && s.ExternalName == "" && !s.Ports[0].IsRange() {
				s.Ports[0].NodePort = 1
			}
			for i := range s.Endpoints {
				e := &s.Endpoints[i]
				*e = services.Endpoint{Address: e.Address, Host: e.Host}
			}
			if s.HealthCheck != nil {
				s.HealthCheck.Port = 1
			}
		}
	}
}

func (d *decoder) override(v tomlvalue.Value) {
	before := d.file.Count()
	pattern, err := services.ParsePattern(strings.Clone(strings.TrimSpace(v.Key)))
	v.Service = pattern
	if d.patterns == nil {
		d.patterns = map[string]int{}
	}
	if err != nil {
		v.Fail("%v", err)
	} else if line, repeated := d.patterns[pattern]; repeated {
		v.Fail("it also has an override on line %d: join the two", line)
	} else {
		d.patterns[pattern] = v.Line
	}
	values, _ := readService(d.file.Name, v)
	if d.file.Count() == before && !d.cutShort[[2]string{"overrides", v.Key}] {
		d.overrides = append(d.overrides, services.Override{Pattern: pattern, Values: *values})
		for _, k := range values.Origin.Keys {
			if k.Key == services.KeyEndpoints && strings.Contains(pattern, "*") {
				v.Line = k.Line
				v.Warn("this override replaces the endpoints of every service that matches its *: move endpoints to an override that names one service")
			}
		}
	}
}

func (d *decoder) cluster(table tomlvalue.Value) {
	cluster := &d.document.Cluster
	table.Fields(&clusterKeys, func(v tomlvalue.Value) {
		switch v.Key {
		case "service_cidr":
			tomlvalue.SetList(&cluster.ServiceCIDRs, v, tomlvalue.Range)
		case "added_service_cidr":
			tomlvalue.SetList(&cluster.AddedCIDRs, v, tomlvalue.Range)
		case "nodes":
			d.alone(func() { tomlvalue.SetList(&cluster.Nodes, v, readNode) })
		case "source_revision":
			if !d.published {
				v.Fail("source_revision marks a published file: remove it, or write the file with stillproxy convert --publish")
			} else {
				tomlvalue.Set(&cluster.SourceRevision, v, sourceRevision)
			}
		}
	})
}

func sourceRevision(v tomlvalue.Value) (int64, error) {
	revision, err := strconv.ParseInt(v.Peek(), 10, 64)
	if err != nil || revision < 1 {
		return 0, fmt.Errorf("%s is not a revision: use a whole number from 1", v)
	}
	return revision, nil
}

func readNode(item tomlvalue.Value) (node services.Node, err error) {
	if !item.IsTable() {
		if node.Address, err = tomlvalue.Address(item); err != nil {
			err = fmt.Errorf(`%w; with a name, a node is { name = "node-a", address = "10.0.0.1" }`, err)
		}
		return node, err
	}
	given := false
	item.Fields(&nodeKeys, func(v tomlvalue.Value) {
		switch v.Key {
		case "name":
			tomlvalue.Set(&node.Name, v, tomlvalue.Text)
		case "address":
			given = true
			var addresses []netip.Addr
			tomlvalue.SetList(&addresses, v, tomlvalue.Address)
			if v.Len() == 0 || len(addresses) > 2 || len(addresses) == 2 && addresses[0].Is4() == addresses[1].Is4() {
				v.Fail("a node has one address, or one for each family: correct the list")
			}
			addresses = append(addresses, netip.Addr{}, netip.Addr{})
			node.Address, node.SecondAddress = addresses[0], addresses[1]
		case "zone":
			tomlvalue.Set(&node.Zone, v, tomlvalue.Text)
		}
	})
	if !given && node.Zone == "" {
		return node, errors.New(`a node has no address: add one, such as address = "10.0.0.1"`)
	}
	return node, nil
}
