package kube

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"stillproxy/services"
)

// service is a Service without its endpoints.
type service struct {
	Name            services.Name  `json:"name"`
	UID             string         `json:"uid,omitempty"` // only of APIService
	Line            int            `json:"line,omitempty"`
	ClusterIPs      []netip.Addr   `json:"cluster_ips,omitempty"`
	ExternalName    string         `json:"external_name,omitempty"`
	Ports           []port         `json:"ports,omitempty"`
	ExternalIPs     []netip.Addr   `json:"external_ips,omitempty"`
	LoadBalancerIPs []netip.Addr   `json:"load_balancer_ips,omitempty"`
	SourceRanges    []netip.Prefix `json:"source_ranges,omitempty"`
	StickySeconds   int32          `json:"sticky_seconds,omitempty"`
	HealthNodePort  uint16         `json:"health_node_port,omitempty"`
	Headless        bool           `json:"headless,omitempty"`
	ExternalLocal   bool           `json:"external_local,omitempty"`
	InternalLocal   bool           `json:"internal_local,omitempty"`
}

// port is a port of a Service, or one that endpoints serve.
type port struct {
	Name     string   `json:"name,omitempty"`
	Protocol protocol `json:"protocol,omitempty"`
	Number   uint16   `json:"port"`
	Target   uint16   `json:"target,omitempty"` // zero also for a named target port
	NodePort uint16   `json:"node_port,omitempty"`
}

// protocol is stored as a word.
type protocol services.Protocol

func (p protocol) MarshalText() ([]byte, error) { return []byte(services.Protocol(p).String()), nil }

func (p *protocol) UnmarshalText(text []byte) error {
	parsed, err := services.ParseProtocol(string(text))
	*p = protocol(parsed)
	return err
}

func (s *service) identity() identity { return identity{kindService, s.Name.Namespace, s.Name.Name} }
func (s *service) addTo(c *content)   { c.Services = append(c.Services, s) }

// model returns the service, still without endpoints.
func (s *service) model(file string) *services.Service {
	m := &services.Service{
		Name:                     s.Name,
		ClusterIPs:               s.ClusterIPs,
		Headless:                 s.Headless,
		ExternalName:             s.ExternalName,
		ExternalIPs:              s.ExternalIPs,
		LoadBalancerIPs:          s.LoadBalancerIPs,
		LoadBalancerSourceRanges: s.SourceRanges,
		HealthCheckNodePort:      s.HealthNodePort,
		Origin:                   services.Origin{File: file, Line: s.Line},
	}
	for _, p := range s.Ports {
		m.Ports = append(m.Ports, services.Port{Name: p.Name, Protocol: services.Protocol(p.Protocol), Port: p.Number, TargetPort: p.Target, NodePort: p.NodePort})
	}
	if s.ExternalLocal {
		m.ExternalPolicy = services.PolicyLocal
	}
	if s.InternalLocal {
		m.InternalPolicy = services.PolicyLocal
	}
	if timeout := time.Duration(s.StickySeconds) * time.Second; timeout != 0 {
		m.Affinity = services.AffinityClientIP
		if timeout != services.DefaultAffinityTimeout {
			m.AffinityTimeout = timeout
		}
	}
	return m
}

var errNoAddress = errors.New("skipped, as it has no cluster IP, like a manifest that was never applied: set spec.clusterIP, or export it from the cluster")

var serviceTypes = []corev1.ServiceType{corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeExternalName}

func (o *object) service(id identity, at place) (part, error) {
	if o.Metadata.Labels.ProxyName != nil {
		return nil, nil
	}
	s := &service{Name: services.Name{Namespace: id.Namespace, Name: id.Name}, Line: at.line}
	if s.Name == APIService {
		s.UID, _ = o.Metadata.UID.(string)
	}
	for _, read := range [...]func(*service) error{o.readType, o.readPorts, o.readOutside, o.readPolicies, o.readAffinity} {
		if err := read(s); err != nil {
			return nil, err
		}
	}
	err := firstProblem(s.model(at.file))
	if err != nil && len(o.skipped) > 0 && (len(s.Ports) == 0 || len(s.ClusterIPs) == 0 && !s.Headless) {
		err = errNothingLeft
	}
	return s, err
}

func firstProblem(s *services.Service) error {
	if problems, _ := s.Validate(); len(problems) > 0 {
		return errors.New(problems[0].Message)
	}
	return nil
}

func (o *object) readType(s *service) error {
	spec := &o.Spec
	given := cmp.Or(strings.TrimSpace(string(spec.Type)), string(corev1.ServiceTypeClusterIP))
	i := slices.IndexFunc(serviceTypes, func(t corev1.ServiceType) bool { return strings.EqualFold(string(t), given) })
	if i < 0 {
		return fmt.Errorf("spec.type %.60q is not known: use ClusterIP, NodePort, LoadBalancer or ExternalName", given)
	}
	spec.Type = serviceTypes[i]

	first := strings.TrimSpace(cmp.Or(spec.ClusterIP, spec.PortalIP))
	all := slices.DeleteFunc(spec.ClusterIPs, func(text string) bool { return text == "" })
	if len(all) == 0 && first != "" {
		all = []string{first}
	}
	switch {
	case spec.Type == corev1.ServiceTypeExternalName || len(all) == 0:
		if s.ExternalName = strings.TrimSpace(spec.ExternalName); s.ExternalName == "" {
			return errNoAddress
		}
	case first != "" && !strings.EqualFold(first, strings.TrimSpace(all[0])):
		return errors.New("spec.clusterIP is not the first of spec.clusterIPs: make them agree")
	case len(all) == 1 && strings.EqualFold(strings.TrimSpace(all[0]), corev1.ClusterIPNone):
		s.Headless = true
	default:
		s.ClusterIPs = parseEach(o, "spec.clusterIP", all, parseServed)
	}
	return nil
}

func (o *object) readPorts(s *service) error {
	unnamed := 0
	for _, given := range o.Spec.Ports {
		if strings.TrimSpace(given.Name) == "" {
			unnamed++
		}
	}
	names, numbers, nodePorts := map[string]bool{}, map[port]bool{}, map[port]bool{}
	for _, given := range o.Spec.Ports {
		p, err := newPort(given.Name, given.Protocol, given.Port)
		number := port{Protocol: p.Protocol, Number: p.Number}
		switch {
		case err != nil:
		case p.Name == "" && unnamed > 1:
			err = errors.New("a port has no name, and endpoints are matched to several ports by name: name each one")
		case names[p.Name]:
			err = fmt.Errorf("a second port is named %.60q: rename it", p.Name)
		case numbers[number]:
			err = fmt.Errorf("port %s is given a second time: list each port once", p)
		default:
			err = firstProblem(&services.Service{Name: anyName, Headless: true, Ports: []services.Port{{Name: p.Name, Port: p.Number}}})
		}
		if o.skip(err) {
			continue
		}
		names[p.Name], numbers[number] = true, true
		// Endpoints bring their own numbers, so the port works without a target.
		// A name gives zero. Some programs write 8080 as 8080.0.
		written, _ := strconv.Atoi(strings.TrimSuffix(strings.TrimSpace(given.TargetPort.String()), ".0"))
		if target, err := portNumber("targetPort", written); !o.skip(err) && target != p.Number {
			p.Target = target
		}
		if len(s.ClusterIPs) > 0 && given.NodePort != 0 {
			number.Number, err = portNumber("nodePort", int(given.NodePort))
			if nodePorts[number] {
				err = fmt.Errorf("nodePort %s is given a second time: pick another", number)
			}
			if !o.skip(err) {
				p.NodePort, nodePorts[number] = number.Number, true
			}
		}
		s.Ports = append(s.Ports, p)
	}
	if len(s.Ports) == 0 && len(o.Spec.Ports) > 0 && len(s.ClusterIPs) > 0 {
		return errNothingLeft
	}
	return nil
}

func (p port) String() string { return fmt.Sprintf("%d/%s", p.Number, services.Protocol(p.Protocol)) }

func newPort(name string, word corev1.Protocol, number int32) (p port, err error) {
	p.Name = strings.TrimSpace(name)
	if p.Protocol, err = parseWord[protocol]("protocol", string(word), services.ParseProtocol); err != nil {
		return p, err
	}
	p.Number, err = portNumber("port", int(number))
	return p, err
}

func portNumber(field string, number int) (uint16, error) {
	if number == notANumber {
		return 0, fmt.Errorf("a %s is not a whole number: use 1 to 65535", field)
	}
	if number < 0 || number > math.MaxUint16 {
		return 0, fmt.Errorf("%s %d is out of range: use 1 to 65535", field, number)
	}
	return uint16(number), nil
}

// parseWord takes an absent word as the first of its kind, which is Kubernetes' default too.
func parseWord[R, T ~uint8](field, word string, parse func(string) (T, error)) (R, error) {
	if word == "" {
		return 0, nil
	}
	value, err := parse(word)
	if err != nil {
		return 0, fmt.Errorf("%s %w", field, err)
	}
	return R(value), nil
}

// readOutside keeps only addresses in the families of the cluster IPs, since
// kube-proxy serves no others.
func (o *object) readOutside(s *service) error {
	if len(s.ClusterIPs) == 0 {
		return nil
	}
	external := slices.Concat(o.Spec.ExternalIPs, o.Spec.DeprecatedPublicIPs, o.Spec.PublicIPs)
	s.ExternalIPs = s.served(parseEach(o, "spec.externalIPs", external, parseServed))
	var virtual []string
	for _, ingress := range o.Status.LoadBalancer.Ingress {
		// A balancer in Proxy mode must see the traffic itself, also that from pods.
		if ingress.IP != "" && (ingress.IPMode == nil || !strings.EqualFold(string(*ingress.IPMode), string(corev1.LoadBalancerIPModeProxy))) {
			virtual = append(virtual, ingress.IP)
		}
	}
	s.LoadBalancerIPs = s.served(parseEach(o, "status.loadBalancer.ingress", virtual, parseServed))
	field, allowed := "spec.loadBalancerSourceRanges", o.Spec.LoadBalancerSourceRanges
	if annotation := strings.TrimSpace(o.Metadata.Annotations.SourceRanges); len(allowed) == 0 && annotation != "" {
		field, allowed = "the annotation load-balancer-source-ranges", strings.Split(annotation, ",")
	}
	before := len(o.skipped)
	if s.SourceRanges = parseEach(o, field, allowed, parseRange); len(o.skipped) > before {
		// With no range left, an address would be open to everyone.
		s.LoadBalancerIPs = slices.DeleteFunc(s.LoadBalancerIPs, func(a netip.Addr) bool {
			return len(services.FamilyOf(a).Ranges(s.SourceRanges)) == 0 &&
				o.skip(fmt.Errorf("load balancer IP %s has no valid source range left: correct %s", a, field))
		})
	}
	// Ranges of a family that is not served matter only if there are no others: they then shut everyone out.
	unserved := func(r netip.Prefix) bool { return !s.servesFamilyOf(r.Addr()) }
	if served := slices.DeleteFunc(slices.Clone(s.SourceRanges), unserved); len(served) > 0 {
		s.SourceRanges = served
	}
	s.SourceRanges = services.SortedRanges(s.SourceRanges)
	return nil
}

func (s *service) served(addresses []netip.Addr) []netip.Addr {
	addresses = slices.DeleteFunc(addresses, func(a netip.Addr) bool { return !s.servesFamilyOf(a) })
	if len(addresses) == 0 {
		return nil
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses)
}

func (s *service) servesFamilyOf(address netip.Addr) bool {
	return s.Headless || slices.ContainsFunc(s.ClusterIPs, services.FamilyOf(address).Has)
}

func (o *object) readPolicies(s *service) error {
	spec := &o.Spec
	external, err := parseWord[services.Policy]("spec.externalTrafficPolicy", string(spec.ExternalTrafficPolicy), services.ParsePolicy)
	if err != nil || len(s.ClusterIPs) == 0 {
		return err
	}
	reachable := spec.Type != corev1.ServiceTypeClusterIP || len(s.ExternalIPs) > 0
	s.ExternalLocal = reachable && external == services.PolicyLocal
	if s.ExternalLocal && spec.Type == corev1.ServiceTypeLoadBalancer {
		number, err := portNumber("spec.healthCheckNodePort", int(spec.HealthCheckNodePort))
		if number != 0 && slices.ContainsFunc(s.Ports, func(p port) bool { return p.NodePort == number && p.Protocol == protocol(services.TCP) }) {
			err = fmt.Errorf("spec.healthCheckNodePort %d is also a node port: pick another", number)
		}
		if !o.skip(err) {
			s.HealthNodePort = number
		}
	}
	if spec.InternalTrafficPolicy == nil {
		return nil
	}
	internal, err := parseWord[services.Policy]("spec.internalTrafficPolicy", string(*spec.InternalTrafficPolicy), services.ParsePolicy)
	s.InternalLocal = internal == services.PolicyLocal
	return err
}

func (o *object) readAffinity(s *service) error {
	affinity, err := parseWord[services.Affinity]("spec.sessionAffinity", string(o.Spec.SessionAffinity), services.ParseAffinity)
	if affinity == services.AffinityNone {
		return err
	}
	s.StickySeconds = corev1.DefaultClientIPServiceAffinitySeconds
	if c := o.Spec.SessionAffinityConfig; c != nil && c.ClientIP != nil && c.ClientIP.TimeoutSeconds != nil {
		s.StickySeconds = cmp.Or(*c.ClientIP.TimeoutSeconds, s.StickySeconds)
	}
	return nil
}
