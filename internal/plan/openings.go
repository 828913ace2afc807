package plan

import "stillproxy/services"

// Opening is traffic of a service that the host's firewall must let by, and that
// no service range covers.
type Opening struct {
	Socket
	Kind OpeningKind
}

// OpeningKind says how a firewall recognises the traffic.
type OpeningKind uint8

// The kinds of opening.
const (
	// DialledAddress and DialledNodePort are frontends. The firewall sees their
	// connections translated, so it goes by what the client dialled.
	DialledAddress OpeningKind = iota
	DialledNodePort
	// HealthPort is a health check node port, at any address of the host.
	HealthPort
	// OwnTarget is an endpoint on this host that clients dial directly.
	OwnTarget
)

// Openings returns what the service needs of the host's firewall. One may stand twice.
func (s *Service) Openings() (list []Opening) {
	if n := s.HealthPort; n != 0 {
		list = append(list, Opening{Socket{Protocol: services.TCP, First: n, Last: n}, HealthPort})
	}
	for i := range s.Ports {
		port := &s.Ports[i]
		for _, f := range port.Frontends {
			if f.Kind == NodePort {
				list = append(list, Opening{f.Socket, DialledNodePort})
			} else if !f.InRange {
				list = append(list, Opening{f.Socket, DialledAddress})
			}
		}
		for _, t := range port.Targets() {
			if t.Open {
				list = append(list, Opening{port.SocketOf(t), OwnTarget})
			}
		}
	}
	return list
}
