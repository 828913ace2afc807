package kube

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode/utf8"

	"stillproxy/internal/conditions"

	corev1 "k8s.io/api/core/v1"

	discoveryv1 "k8s.io/api/discovery/v1"

	netutils "k8s.io/utils/net"

	"stillproxy/services"
	"stillproxy/services/internal/slip"
)

const (
	proxyNameLabel = "service.kubernetes.io/service-proxy-name"
	keptAsBefore   = "it is skipped, or keeps its last good definition"
)

// Two bytes of input can ask for a list element of a hundred, so one object
// is bounded well below a file. etcd takes 1.5 MiB by default.
const (
	maxCommas   = 3_000_000
	maxProtobuf = 10 << 20
)

var errOversized = fmt.Errorf("it is past the limit for one object, %d values or %d MiB of protobuf: split it", maxCommas, maxProtobuf>>20)

// errNothingLeft is for an object that is of no use without what was skipped.
// It is invalid, and so keeps its last good definition.
var errNothingLeft = errors.New("nothing is left of it")

// object has the fields of every kind that is read, so that JSON is decoded
// in one pass wherever its kind stands. Protobuf is copied into it.
type object struct {
	header
	Spec struct {
		corev1.ServiceSpec
		// Kubernetes 1.1 and earlier wrote these three.
		PortalIP            string   `json:"portalIP"`
		PublicIPs           []string `json:"publicIPs"`
		DeprecatedPublicIPs []string `json:"deprecatedPublicIPs"`

		CIDRs []string `json:"cidrs"`
	} `json:"spec"`
	Status struct {
		LoadBalancer corev1.LoadBalancerStatus `json:"loadBalancer"`
		Addresses    []corev1.NodeAddress      `json:"addresses"`
	} `json:"status"`
	AddressType discoveryv1.AddressType    `json:"addressType"`
	Endpoints   []sliceEndpoint            `json:"endpoints"`
	Ports       []discoveryv1.EndpointPort `json:"ports"`
	Subsets     []corev1.EndpointSubset    `json:"subsets"` //nolint:staticcheck // older clusters have nothing else
	Range       string                     `json:"range"`

	// skipped says why each bad address or port was left out.
	skipped []error
}

// skip notes the cause, if any, for leaving out one address or port, and reports whether there is one.
func (o *object) skip(cause error) bool {
	if cause != nil {
		o.skipped = append(o.skipped, cause)
	}
	return cause != nil
}

// objectFields are object's keys, in lower case.
var objectFields = []string{"apiversion", "kind", "metadata", "spec", "status", "addresstype", "endpoints", "ports", "subsets", "range"}

type sliceEndpoint struct {
	discoveryv1.Endpoint
	Topology map[string]string `json:"topology"` // v1beta1's name for deprecatedTopology
}

type header struct {
	typeName
	Metadata metadata `json:"metadata"`
}

type typeName struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
}

// metadata names single labels, so that a slip in any other does no harm.
type metadata struct {
	Name            string          `json:"name"`
	Namespace       string          `json:"namespace"`
	Continue        string          `json:"continue"`
	UID             any             `json:"uid"`
	ResourceVersion json.RawMessage `json:"resourceVersion"`
	Labels          struct {
		ServiceName string  `json:"kubernetes.io/service-name"`
		ProxyName   *string `json:"service.kubernetes.io/service-proxy-name"`
		Headless    *string `json:"service.kubernetes.io/headless"`
		Zone        string  `json:"topology.kubernetes.io/zone"`
	} `json:"labels"`
	Annotations struct {
		SourceRanges string `json:"service.beta.kubernetes.io/load-balancer-source-ranges"`
	} `json:"annotations"`
}

var groups = [...]struct {
	kind  kind
	group string
}{
	{kindService, ""}, {kindEndpoints, ""}, {kindNode, ""}, {kindAllocation, ""},
	{kindSlice, discoveryv1.GroupName}, {kindServiceCIDR, "networking.k8s.io"},
}

// known returns the kind, unless it is not read or is another group's kind of
// the same name, such as Knative's Service.
func (t typeName) known() (kind, bool) {
	group, _, grouped := strings.Cut(strings.TrimSpace(t.APIVersion), "/")
	for _, g := range groups {
		if strings.EqualFold(strings.TrimSpace(t.Kind), string(g.kind)) {
			return g.kind, !grouped || strings.EqualFold(group, g.group)
		}
	}
	return "", false
}

func (m *metadata) identity(k kind) identity {
	id := identity{Kind: k, Name: strings.TrimSpace(m.Name)}
	if k == kindService || k == kindSlice || k == kindEndpoints {
		id.Namespace = cmp.Or(strings.TrimSpace(m.Namespace), services.DefaultNamespace)
	}
	return id
}

// place is where an object stands.
type place struct {
	file string
	line int
}

func (p place) problem(message string) conditions.Condition {
	return conditions.Condition{File: p.file, Line: p.line, Message: message}
}

func (p place) kindless() error {
	return p.problem("this item has no kind, and its list names none for it: add one, such as kind: Service")
}

// warning names the object, unless its name may be bytes of something else.
func (p place) warning(id identity, format string, args ...any) conditions.Condition {
	problem := p.problem(fmt.Sprintf(format, args...))
	name := strings.TrimPrefix(id.Namespace+"/"+id.Name, "/")
	switch {
	case len(name) > 320 || strings.ContainsFunc(name, func(r rune) bool { return r < ' ' || r == utf8.RuneError }):
		problem.Message = fmt.Sprintf("one %s: %s", id.Kind, problem.Message)
	case id.Kind == kindService:
		problem.Service = name
	default:
		problem.Message = fmt.Sprintf("%s %s: %s", id.Kind, name, problem.Message)
	}
	return problem
}

func (p place) invalid(id identity, cause error) *entry {
	return &entry{id: id, invalid: true, warnings: []conditions.Condition{p.warning(id, "%s; until then %s", forObject(cause.Error()), keptAsBefore)}}
}

// reduce boils the object down. It returns nil where nothing of it counts.
func (o *object) reduce(k kind, at place) *entry {
	id := o.Metadata.identity(k)
	var result part
	var err error
	switch k {
	case kindService:
		result, err = o.service(id, at)
	case kindSlice:
		result, err = o.slice(id)
	case kindEndpoints:
		result, err = o.endpoints(id)
	case kindNode:
		result = o.node(id)
	case kindServiceCIDR:
		result, err = o.serviceCIDR(id)
	default:
		result = o.allocation()
	}
	switch {
	case strings.Contains(id.Namespace+id.Name, "{{"):
		return at.invalid(id, errors.New(slip.Template))
	case errors.Is(err, errNoAddress):
		return &entry{id: id, warnings: []conditions.Condition{at.warning(id, "%v", err)}}
	case errors.Is(err, errNothingLeft):
		return at.invalid(id, o.skipped[0])
	case err != nil:
		return at.invalid(id, err)
	case result == nil:
		return nil
	}
	e := &entry{id: result.identity(), part: result}
	const shown = 10
	for _, cause := range o.skipped[:min(shown, len(o.skipped))] {
		e.warnings = append(e.warnings, at.warning(id, "%v; until then only that is skipped", cause))
	}
	if more := len(o.skipped) - shown; more > 0 {
		e.warnings = append(e.warnings, at.warning(id, "%d more of its addresses or ports are skipped", more))
	}
	return e
}

// node takes the first address of each family, as kube-proxy does.
func (o *object) node(id identity) part {
	n := &node{Name: id.Name, Zone: strings.TrimSpace(o.Metadata.Labels.Zone)}
	add := func(text string) {
		switch address, err := parseAddress("", text); {
		case err != nil || !usableNode(id.Name, address):
		case !n.Address.IsValid():
			n.Address = address
		case !n.Second.IsValid() && address.Is4() != n.Address.Is4():
			n.Second = address
		}
	}
	// LegacyHostIP is all that Kubernetes 1.1 recorded on bare metal.
	for _, preferred := range [...]corev1.NodeAddressType{corev1.NodeInternalIP, "LegacyHostIP", corev1.NodeExternalIP} {
		for _, a := range o.Status.Addresses {
			if a.Type == preferred {
				add(a.Address)
			}
		}
	}
	if add(id.Name); !n.Address.IsValid() && (n.Zone == "" || n.Name == "") {
		return nil
	}
	return n
}

func usableNode(name string, address netip.Addr) bool {
	probe := services.Endpoint{Address: address, Node: name}
	return checkEndpoints(probe) == nil
}

func (o *object) serviceCIDR(id identity) (part, error) {
	cidrs := parseEach(o, "spec.cidrs", o.Spec.CIDRs, parseRange)
	if len(cidrs) == 0 && len(o.skipped) > 0 {
		return nil, errNothingLeft
	}
	return &ranges{id.Kind, id.Name, cidrs}, nil
}

// allocation passes over the one for node ports, whose range is no CIDR.
// Allocations have no name, so the family is used instead.
func (o *object) allocation() part {
	cidr, err := parseRange("", o.Range)
	if err != nil {
		return nil
	}
	return &ranges{kindAllocation, services.FamilyOf(cidr.Addr()).String(), []netip.Prefix{cidr}}
}

// parseAddress also takes leading zeros and IPv4 in IPv6 form, as Kubernetes does.
func parseAddress(field, text string) (netip.Addr, error) {
	text = strings.TrimSpace(text)
	if address, err := netip.ParseAddr(text); err == nil && address.Zone() == "" {
		return address.Unmap(), nil
	}
	if address, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text)); ok {
		return address.Unmap(), nil
	}
	if r, err := netip.ParsePrefix(text); err == nil {
		return netip.Addr{}, fmt.Errorf("%s has %q, which is a range (CIDR), not an IP address: give one host's address, without the prefix length /%d", field, text, r.Bits())
	}
	return netip.Addr{}, fmt.Errorf("%s has %.60q, which is not an IP address: correct it", field, text)
}

func parseRange(field, text string) (netip.Prefix, error) {
	if _, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text)); err == nil {
		if cidr, err := netip.ParsePrefix(network.String()); err == nil {
			return cidr, nil
		}
	}
	return netip.Prefix{}, fmt.Errorf(`%s has %.60q, which is not a range: write one such as "10.0.0.0/8"`, field, text)
}

// parseEach keeps the order, skips what is bad, and drops repeats that stand together.
func parseEach[T comparable](o *object, field string, texts []string, parse func(field, text string) (T, error)) []T {
	var values []T
	for _, text := range texts {
		if value, err := parse(field, text); !o.skip(err) {
			values = append(values, value)
		}
	}
	return slices.Compact(values)
}

// parseServed reads an address at which a service can be served.
func parseServed(field, text string) (netip.Addr, error) {
	address, err := parseAddress(field, text)
	if err == nil && !address.IsGlobalUnicast() {
		err = fmt.Errorf("%s has %s, which is a loopback, link-local, multicast, broadcast or unspecified address: use one that other hosts can reach", field, address)
	}
	return address, err
}
