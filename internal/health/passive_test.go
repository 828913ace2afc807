package health

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"stillproxy/internal/traffic"
	"stillproxy/services"
)

const (
	first, second, third = "10.0.0.1", "10.0.0.2", "10.0.0.3"
	alice, bob           = "10.9.0.1", "10.9.0.2"
)

var frontend = netip.MustParseAddrPort("10.96.0.1:80")

func socket(ip string, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr(ip), port)
}

func unchecked(edits ...func(*services.Service)) *services.Service {
	s := &services.Service{
		Name: services.Name{Namespace: "default", Name: "web"}, ClusterIPs: []netip.Addr{frontend.Addr()},
		Ports: []services.Port{{Port: 80}},
	}
	for _, ip := range []string{first, second, third} {
		s.Endpoints = append(s.Endpoints, services.Endpoint{Address: netip.MustParseAddr(ip)})
	}
	for _, edit := range edits {
		edit(s)
	}
	return s
}

func (r *rig) lastAnswer(netip.AddrPort) (at time.Time) {
	r.locked(func() { at = r.answered })
	return at
}

func (r *rig) eachFlow(_ services.Family, visit func(services.Flow)) error {
	r.locked(func() {
		for _, f := range r.flows {
			visit(f)
		}
	})
	return nil
}

// serve has the first endpoint accept a connection.
func (r *rig) serve(client string) {
	r.locked(func() {
		r.answered = time.Now()
		r.flows = append(r.flows, services.Flow{
			Client: socket(client, 1), Source: netip.MustParseAddr(client), Dialled: frontend, Target: socket(first, 80), Accepted: true,
		})
	})
}

// resend reports a client's second SYN to an endpoint.
func (r *rig) resend(client, endpoint string) {
	event := traffic.Event{Time: time.Now(), Client: socket(client, 1), Dialled: frontend, Endpoint: socket(endpoint, 80)}
	r.Suspect(event, services.Locality{NodeName: "here"})
}

func (r *rig) outAfter(d time.Duration, want string) {
	r.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	if got := r.out("web"); got != want {
		r.t.Fatalf("out: %q, want %q", got, want)
	}
}

func (r *rig) probesOf(ip string) (n int) {
	r.locked(func() { n = len(r.asked[ip]) })
	return n
}

func TestSuspectIsTakenOutAndComesBack(t *testing.T) {
	for fault, reason := range map[error]Reason{errSilent: Silent, syscall.ECONNREFUSED: Refusing, syscall.EHOSTUNREACH: Unreachable} {
		withRig(t, func(t *testing.T, r *rig) {
			r.set(unchecked())
			r.serve(alice)
			r.fault(fault, first)
			r.outAfter(time.Minute, "")
			r.resend(alice, first)
			r.outAfter(time.Second, first)
			if got := r.TakenOut(); len(got) != 1 || got[0].Reason != reason {
				t.Errorf("got %v, want one that is %s", got, reason)
			}
			r.outAfter(2*time.Minute, first)
			r.fault(nil, first)
			r.outAfter(6*time.Second, "")

			r.fault(fault, first)
			r.resend(alice, first)
			r.outAfter(time.Second, first)
			r.outAfter(longestOut+5*time.Second, "")
			r.outAfter(2*suspectLife, "")
			if len(r.suspects) > 0 {
				t.Error("the suspect is never forgotten")
			}
		})
	}
}

func TestWhichSuspectsStay(t *testing.T) {
	type service = services.Service
	for name, c := range map[string]struct {
		edit   func(*service)
		fault  error
		faulty []string
	}{
		"it passes the probe":         {func(*service) {}, nil, nil},
		"the node ran short":          {func(*service) {}, errShortage, []string{first}},
		"no sibling passes":           {func(*service) {}, errSilent, []string{first, second, third}},
		"the key is off":              {func(s *service) { s.PassiveCheck = services.Off }, errSilent, []string{first}},
		"a port of a range is closed": {func(s *service) { s.Ports[0].EndPort = 90 }, syscall.ECONNREFUSED, []string{first}},
		"the others are a backup and draining": {
			func(s *service) { s.Endpoints[1].Backup, s.Endpoints[2].State = true, services.Draining }, errSilent, []string{first},
		},
		"it is the last local one": {
			func(s *service) { s.InternalPolicy, s.Endpoints[0].Node = services.PolicyLocal, "here" }, errSilent, []string{first},
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.set(unchecked(c.edit))
				r.fault(c.fault, c.faulty...)
				for range 1000 {
					r.resend(alice, first)
					r.outAfter(10*time.Millisecond, "")
				}
				if n := r.probesOf(first); n > 11 {
					t.Errorf("%d probes in 10 s", n)
				}
			})
		})
	}
}

func TestSuspectStaysForTheClientsThatItServes(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.set(unchecked())
		r.serve(alice)
		r.serve(bob)
		r.outAfter(time.Minute, "")
		r.fault(errSilent, first) // a new policy lets in only alice
		r.resend(bob, first)
		r.outAfter(time.Second, "")
		r.serve(alice)
		// She need not connect again, whoever else is blocked.
		for range 60 {
			r.resend(bob, first)
			r.resend("10.9.0.3", first)
			r.outAfter(time.Second, "")
		}
		r.resend(alice, first)
		r.outAfter(6*time.Second, first)
	})
}

func TestClientsThatNeverReturnDoNotKeepADeadSuspect(t *testing.T) {
	for name, clients := range map[string]int{"one that it had served": 1, "many new ones": crowd} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.set(unchecked())
				r.serve(alice)
				r.serve(bob)
				r.fault(errSilent, first)
				r.outAfter(time.Second, "")
				for i := range clients {
					r.resend(fmt.Sprintf("10.9.%d.1", clients-1+i), first)
				}
				r.outAfter(1600*time.Millisecond, first)
			})
		})
	}
}

func TestMasqueradedClientsCountAsOne(t *testing.T) {
	const node = "10.9.9.9"
	for _, reported := range []string{alice, bob, node} {
		withRig(t, func(t *testing.T, r *rig) {
			r.set(unchecked())
			r.serve(alice)
			r.serve(bob)
			r.flows[0].Source, r.flows[1].Source = netip.MustParseAddr(node), netip.MustParseAddr(node)
			r.flows[1].Accepted = false
			r.fault(syscall.ECONNREFUSED, first)
			r.outAfter(time.Second, "")
			r.resend(reported, first)
			r.outAfter(0, first)
		})
	}
}

func TestChangesPutASuspectBack(t *testing.T) {
	for name, edit := range map[string]func(*services.Service){
		"the key is turned off": func(s *services.Service) { s.PassiveCheck = services.Off },
		"it gets a check":       func(s *services.Service) { s.HealthCheck = new(services.DefaultHealthCheck(services.ProbeTCP)) },
		"its siblings go":       func(s *services.Service) { s.Endpoints = s.Endpoints[:1] },
		"it goes":               func(s *services.Service) { s.Endpoints = s.Endpoints[1:] },
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, func(t *testing.T, r *rig) {
				r.set(unchecked())
				r.fault(errSilent, first)
				r.resend(alice, first)
				r.outAfter(time.Second, first)
				r.set(unchecked(func(s *services.Service) { s.Endpoints = slices.Delete(s.Endpoints, 1, 2) }))
				r.outAfter(0, first)
				r.set(unchecked(edit))
				r.outAfter(0, "")
			})
		})
	}
}

func TestSuspicionOnlyHurriesAHealthCheck(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		check := services.DefaultHealthCheck(services.ProbeTCP)
		check.Interval = time.Hour
		r.set(unchecked(func(s *services.Service) { s.HealthCheck = &check }))
		r.outAfter(time.Minute, "")
		r.fault(syscall.ECONNREFUSED, first)
		for range 19 {
			r.resend(alice, first)
			r.outAfter(100*time.Millisecond, "")
		}
		r.outAfter(time.Minute, "")
		r.resend(alice, first)
		r.outAfter(time.Second, first)
		if n := r.probesOf(first); n != 1+check.Fall {
			t.Errorf("%d probes, want %d", n, 1+check.Fall)
		}
	})
}

func TestOneLostSYNDoesNotCountAgainstAClientForEver(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.set(unchecked())
		r.fault(errSilent, first) // a policy lets in only alice
		r.resend(alice, first)
		r.serve(alice)
		for range 30 {
			r.outAfter(time.Second, "")
			r.resend(bob, first)
		}
		r.resend(alice, first)
		r.outAfter(6*time.Second, first)
	})
}

func TestSuspectIsPutBackWhenItAnswersAClient(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.set(unchecked())
		r.fault(errSilent, first)
		r.resend(bob, first)
		r.outAfter(time.Minute, first)
		r.serve(alice) // through another service
		r.outAfter(4*time.Second, "")
	})
}

func TestEndpointThatOptsOutIsNoSuspect(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.set(unchecked())
		r.fault(errSilent, first)
		r.resend(alice, first)
		r.outAfter(5*time.Second, first)
		r.set(unchecked(func(s *services.Service) { s.Endpoints[0].HealthCheck = services.Off }))
		r.outAfter(0, "")
		r.resend(alice, first)
		r.outAfter(5*time.Second, "")
	})
}
