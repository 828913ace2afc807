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
// the first syntax error, or else every error of form and those of Service.Validate. With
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

// maxOverrides is low, as all of them may match every service.
const maxOverrides = 10_000

// Decode reads the services, cluster and overrides of a settings file, and its
// settings. Without those, f is a service file. Problems are reported to f.
func Decode(f *tomlvalue.File, settings tomlvalue.Fields) (*services.Document, []services.Override) {
	d := decoder{file: f, document: &services.Document{}, lines: map[[2]string]int{}}
	d.draftFields = serviceFields(&d.draft)
	fields := tomlvalue.Fields{
		"services", eachTable(services.MaxServices, `[services."shop/web"]`, d.alone(d.service)),
		"cluster", d.cluster,
	}
	if settings == nil {
		f.Hints = serviceFileHints
		d.published = slices.ContainsFunc(f.Root().Entries(), func(v tomlvalue.Value) bool {
			return strings.EqualFold(v.Key, "cluster") && v.Has("source_revision")
		})
		f.Root().Read(&tomlvalue.Advice{}, fields)
	} else {
		f.Hints = settingsFileHints
		overrides := tomlvalue.Fields{"overrides", eachTable(maxOverrides, `[overrides."shop/*"]`, d.override)}
		f.Root().Read(&settingsAdvice, slices.Concat(settings, overrides, fields))
	}
	if fault := f.Fault; fault != nil && len(fault.Table) == 2 && strings.EqualFold(fault.Table[0], "services") {
		if name, err := services.ParseName(fault.Table[1]); err == nil {
			fault.Service = name.String()
		}
	}
	if d.endpoints > services.MaxEndpoints {
		f.Root().Fail("the file is past the limit of %d endpoints: remove some", services.MaxEndpoints)
	}
	d.document.Warnings = append(d.document.Warnings, f.Warnings...)
	return d.document, d.overrides
}

type decoder struct {
	file      *tomlvalue.File
	document  *services.Document
	overrides []services.Override
	lines     map[[2]string]int // where each service and override was defined
	endpoints int
	published bool

	// Each service is read into the same draft, as to list its fields costs as much as to read it.
	draft       services.Service
	draftFields tomlvalue.Fields
}

// alone returns a reader whose problems are only warnings, in a published file that is valid so far.
func (d *decoder) alone(read tomlvalue.Reader) tomlvalue.Reader {
	return func(v tomlvalue.Value) {
		before := *d.file
		read(v)
		if !d.published || before.Count() > 0 {
			return
		}
		for _, p := range services.Skipped.Of(d.file.Problems()...) {
			p.Message += "; until then it is skipped"
			d.document.Warnings = append(d.document.Warnings, p)
			*d.file = before
		}
	}
}

// eachTable returns a reader for [services] or [overrides].
func eachTable(limit int, example string, read tomlvalue.Reader) tomlvalue.Reader {
	return func(section tomlvalue.Value) {
		tables := section.Entries()
		if !section.IsTable() {
			section.Fail("%s is %s: give each its own header, such as %s", section.Key, section, example)
		} else if len(tables) > limit {
			section.Fail("the file is past the limit of %d %s: remove some", limit, section.Key)
			return
		}
		for _, v := range tables {
			inner := v.Entries()
			switch {
			// No service can be called health_check, but one can be called ports.
			case (!v.IsTable() || strings.Contains(v.Key, "_")) && slices.Contains(serviceKeys, v.Key):
				v.Fail("%s belongs to no service: put it below a header with a name, such as %s", v.Key, example)
			case !v.IsTable():
				v.Fail("%s is %s, not a table: write a header with single brackets, such as %s", tomlvalue.Quote(v.Key), v, example)
			case len(inner) == 0 || slices.ContainsFunc(inner, isOwnKey):
				read(v)
			default:
				for _, field := range inner {
					field.Fail("a dot does not join a namespace and a name: write [%s.%s]", section.Key, tomlvalue.Quote(v.Key+"/"+field.Key))
				}
			}
		}
	}
}

// isOwnKey is false for the web of [services.shop.web], which is meant as a service.
func isOwnKey(v tomlvalue.Value) bool {
	return !v.IsTable() || slices.Contains(serviceKeys, strings.ToLower(v.Key)) || !slices.ContainsFunc(serviceKeys, v.Has)
}

// checkName reports a table whose name is not valid, or is another spelling of an earlier one.
func (d *decoder) checkName(v tomlvalue.Value, invalid error, repeated string) {
	key := [2]string{repeated, v.Service}
	if invalid != nil {
		v.Fail("%v", invalid)
	} else if line := d.lines[key]; line != 0 {
		v.Fail(repeated, line)
	} else {
		d.lines[key] = v.Line
	}
}

func (d *decoder) service(v tomlvalue.Value) {
	before := d.file.Count()
	name, err := services.ParseName(strings.Clone(strings.TrimSpace(v.Key)))
	v.Service = name.String()
	d.checkName(v, err, "it is also defined on line %d: remove one, or rename it")
	if d.published && v.Has("invalid") {
		// This replaces a service that its publisher could not read.
		v.Fail("it was invalid when it was published: %.500s", v.Entries()[0].Peek())
		return
	}
	s, given := d.readService(v)
	s.Name = name
	if err != nil {
		s.Name = services.Name{Namespace: services.DefaultNamespace, Name: "invalid"}
	}
	d.endpoints += len(s.Endpoints)
	standIn(s, given)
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
func standIn(s *services.Service, given tomlvalue.Given) {
	address := []netip.Addr{netip.AddrFrom4([4]byte{192, 0, 2, 1})}
	unreachable := func() bool { return !s.Proxied() && !s.Headless && s.ExternalName == "" }
	switch {
	case len(s.ClusterIPs) > 0 || s.Headless:
	case given.Failed("cluster_ip"):
		s.ClusterIPs = address
	case given.Failed("external_name"):
		s.ExternalName = "example.org"
	case given.Failed("external_ips", "load_balancer_ips") && unreachable():
		s.ExternalIPs = address
	}
	if !given.Failed("ports") {
		return
	}
	if len(s.Ports) == 0 {
		s.Ports = []services.Port{{Port: 1}}
	}
	if unreachable() {
		s.ExternalIPs = address
	}
	for i, e := range s.Endpoints {
		s.Endpoints[i] = services.Endpoint{Address: e.Address, Host: e.Host}
	}
	if s.HealthCheck != nil {
		s.HealthCheck.Port = 1
	}
}

func (d *decoder) override(v tomlvalue.Value) {
	before := d.file.Count()
	pattern, err := services.ParsePattern(strings.TrimSpace(v.Key))
	v.Service = pattern
	d.checkName(v, err, "it also has an override on line %d: join the two")
	values, given := d.readService(v)
	if d.file.Count() > before {
		return
	}
	d.overrides = append(d.overrides, services.Override{Pattern: pattern, Values: *values})
	d.endpoints += len(values.Endpoints)
	if given.Has("endpoints") && strings.Contains(pattern, "*") {
		_, v.Line = values.Origin.At(services.KeyEndpoints)
		v.Warn("this override replaces the endpoints of every service that matches its *: move endpoints to an override that names one service")
	}
}

func (d *decoder) cluster(table tomlvalue.Value) {
	cluster := &d.document.Cluster
	table.Read(&tomlvalue.Advice{Example: "a [cluster] header"}, tomlvalue.Fields{
		"service_cidr", &cluster.ServiceCIDRs,
		"added_service_cidr", &cluster.AddedCIDRs,
		"nodes", d.alone(tomlvalue.List(&cluster.Nodes, readNode)),
		"source_revision", tomlvalue.One(&cluster.SourceRevision, d.sourceRevision),
	})
}

func (d *decoder) sourceRevision(v tomlvalue.Value) (int64, error) {
	if !d.published {
		v.Fail("source_revision marks a published file: remove it, or write the file with stillproxy convert --publish")
		return 0, tomlvalue.ErrSkip
	}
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
	var addresses []netip.Addr
	given := item.Read(&nodeAdvice, tomlvalue.Fields{
		"name", &node.Name,
		"address", &addresses,
		"zone", &node.Zone,
	})
	switch {
	case given.Failed("address"):
		err = tomlvalue.ErrSkip
	case len(addresses) == 2 && addresses[0].Is4() != addresses[1].Is4():
		node.Address, node.SecondAddress = addresses[0], addresses[1]
	case len(addresses) == 1:
		node.Address = addresses[0]
	case given.Has("address"):
		err = errors.New("a node has one address, or one for each family: correct the list")
	case node.Zone == "":
		err = errors.New(`a node has no address: add one, such as address = "10.0.0.1"`)
	}
	return node, err
}
