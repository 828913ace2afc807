package kube

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	netutils "k8s.io/utils/net"

	"stillproxy/services"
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
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	Continue  string `json:"continue"`
	Labels    struct {
		ServiceName string  `json:"kubernetes.io/service-name"`
		ProxyName   *string `json:"service.kubernetes.io/service-proxy-name"`
		Headless    *string `json:"service.kubernetes.io/headless"`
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

func (p place) problem(message string) services.Problem {
	return services.Problem{File: p.file, Line: p.line, Message: message}
}

func (p place) kindless() error {
	return p.problem("this item has no kind, and its list names none for it: add one, such as kind: Service")
}

// warning names the object, unless its name may be bytes of something else.
func (p place) warning(id identity, format string, args ...any) services.Problem {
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
	return &entry{id: id, invalid: true, warnings: []services.Problem{p.warning(id, "%v; until then %s", cause, keptAsBefore)}}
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
	case errors.Is(err, errNoAddress):
		return &entry{id: id, warnings: []services.Problem{at.warning(id, "%v", err)}}
	case err != nil:
		return at.invalid(id, err)
	case result == nil:
		return nil
	}
	return &entry{id: result.identity(), part: result}
}

func (o *object) node(id identity) part {
	// LegacyHostIP is all that Kubernetes 1.1 recorded on bare metal.
	for _, preferred := range [...]corev1.NodeAddressType{corev1.NodeInternalIP, "LegacyHostIP", corev1.NodeExternalIP} {
		for _, a := range o.Status.Addresses {
			if address, err := parseAddress("", a.Address); err == nil && a.Type == preferred && usableNode(id.Name, address) {
				return &node{id.Name, address}
			}
		}
	}
	if address, err := parseAddress("", id.Name); err == nil && usableNode(id.Name, address) {
		return &node{id.Name, address}
	}
	return nil
}

func usableNode(name string, address netip.Addr) bool {
	probe := services.Endpoint{Address: address, Node: name}
	return checkEndpoints([]services.Endpoint{probe}) == nil
}

func (o *object) serviceCIDR(id identity) (part, error) {
	cidrs, err := parseEach("spec.cidrs", o.Spec.CIDRs, parseRange)
	return &ranges{id.Kind, id.Name, cidrs}, err
}

// allocation passes over the one for node ports, whose range is no CIDR.
// Allocations have no name, so the family stands in for it.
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

// parseEach keeps the order, and drops repeats that stand together.
func parseEach[T comparable](field string, texts []string, parse func(field, text string) (T, error)) ([]T, error) {
	var values []T
	for _, text := range texts {
		value, err := parse(field, text)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return slices.Compact(values), nil
}
