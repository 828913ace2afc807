package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/testing/lab"
)

const serversFile = `[announce]
addresses = ["10.62.66.100"]
peers = ["10.62.66.11", "10.62.66.12", "10.62.66.13"]
key_file = "announce.key"

[services.web]
external_ips = ["10.62.66.100"]
ports = [{ port = 80, target_port = 8080 }]
endpoints = ["10.62.66.11", "10.62.66.12", "10.62.66.13"]
`

var floating = lab.TCP("10.62.66.100:80")

// servers are the scenes with no cluster. Each checks what it claims.
type servers struct {
	*screen
	*lab.Lab

	alive  []*lab.Host
	holder *lab.Host
}

func (s *servers) start() {
	fmt.Println("\nWITH THREE SERVERS AND NO KUBERNETES: s1, s2 and s3, at 10.62.66.11 to .13")
	s.title("One file, the same on each, gives them one address")
	s.say("%s", serversFile)
	s.say("every server# stillproxy run &")
	key := rand.Text()
	for i, name := range []string{"s1", "s2", "s3"} {
		s.do(func() error {
			server, err := s.AddHost(name, byte(11+i))
			if err != nil {
				return err
			}
			s.alive = append(s.alive, server)
			return errors.Join(server.WriteKey(key), server.WriteSettings(serversFile))
		})
	}
	for _, server := range s.alive {
		s.do(func() error { _, err := server.StartDaemon(); return err })
	}
	s.awaitHolder()
	s.do(func() error { s.say("%s holds the address.", s.holder.Name); return nil })
	s.connectMany()
}

func (s *servers) loseEndpoint() {
	s.title("A dead endpoint costs no new connection, even with no health check")
	dead := s.alive[slices.IndexFunc(s.alive, func(h *lab.Host) bool { return h != s.holder })]
	s.unplug(dead)
	s.connectMany()
	s.say("Those that were first sent to %s waited, and went on to another server.\n"+
		"A server that refuses cannot be waited for: its clients fail for up to 1.5 s.", dead.Name)
	s.do(func() error { return s.holder.Daemon().WaitLog("endpoint is down") })
	s.stillproxy(s.holder, "status web", 0)
}

func (s *servers) loseHolder() {
	s.title("When its holder dies too, the address moves")
	s.unplug(s.holder)
	began := time.Now()
	s.awaitHolder()
	s.do(func() error {
		s.say("%s holds the address, after %.1f s.", s.holder.Name, time.Since(began).Seconds())
		return nil
	})
	s.connectMany()
}

func (s *servers) unplug(server *lab.Host) {
	s.shell(server, "ip link set eth0 down")
	s.alive = slices.DeleteFunc(s.alive, func(h *lab.Host) bool { return h == server })
}

// awaitHolder waits until a living server answers the client's ARP request for the address.
func (s *servers) awaitHolder() {
	s.await(func() error {
		macs, err := s.Outside.WhoHas(floating.To.Addr())
		for _, server := range s.alive {
			link, err := server.Netlink.LinkByName(lab.Uplink)
			if err == nil && slices.Equal(macs, []string{link.Attrs().HardwareAddr.String()}) {
				s.holder = server
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("the address is answered by %v", macs))
	})
}

// connectMany counts what a burst of new connections meets. All must be answered.
func (s *servers) connectMany() {
	s.do(func() error {
		began := time.Now()
		answers := s.Outside.Sample(floating, 90)
		failed := len(answers)
		var counts []string
		for _, server := range s.alive {
			failed -= answers.Count(server.Name)
			counts = append(counts, fmt.Sprintf("%d to %s", answers.Count(server.Name), server.Name))
		}
		s.say("A client makes %d connections to %s, in %.1f s: %s, %d failed.",
			len(answers), floating.To, time.Since(began).Seconds(), strings.Join(counts, ", "), failed)
		if failed > 0 {
			return fmt.Errorf("the connections met %s", answers)
		}
		return nil
	})
}
