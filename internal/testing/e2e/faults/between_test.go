package faults

import (
	"errors"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// rejectTheRest gives the node a firewall that lets in only replies, the overlay and connections to a2.
func (s *scene) rejectTheRest() {
	s.admitLocalEndpoint()
	labtest.Shell(s.t, s.node, `
		iptables -w -I INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
		iptables -w -I INPUT -p udp --dport 8472 -j ACCEPT
		iptables -w -A INPUT -j REJECT
		iptables -w -A FORWARD -j REJECT`)
	labtest.Stillproxy(s.t, s.node, "reload")
}

// betweenTables holds a change at the moment when only the filter table has it.
// It checks then, after the write was tried again, and once the change is whole.
func (s *scene) betweenTables(change func() error, check func()) {
	s.t.Helper()
	if s.node.Backend == lab.Native {
		s.betweenWrites(change, check)
		return
	}
	labtest.Check(s.t, s.node.ReplaceTool("iptables-restore", `sed '/^\*nat/,$d' | "$REAL" "$@"; exit 1`), change())
	for range 2 {
		if r := s.node.Stillproxy("reload"); r.Code != 1 {
			s.t.Fatalf("reload: status %d, %q", r.Code, r.Stderr)
		}
		check()
	}
	labtest.Check(s.t, s.node.RestoreTool("iptables-restore"))
	labtest.Stillproxy(s.t, s.node, "reload")
	check()
	labtest.Stillproxy(s.t, s.node, "diff")
}

// betweenWrites checks when our table has a change, and iptables has taken only its first write.
func (s *scene) betweenWrites(change func() error, check func()) {
	s.t.Helper()
	once := s.node.Path("written")
	labtest.Check(s.t, s.node.ReplaceTool("iptables-restore", `[ ! -e `+once+` ] && touch `+once+` && exec "$REAL" "$@"`), change())
	s.node.Stillproxy("reload")
	check()
	labtest.Check(s.t, s.node.RestoreTool("iptables-restore"))
	s.awaitState("ok")
	check()
}

func TestNewMasqueradeBitLeavesNoGapBetweenTables(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		s.rejectTheRest()
		s.betweenTables(func() error { return s.node.WriteSettings(lab.Ranges + rarelySync + "\nmasquerade_bit = 9") }, func() {
			labtest.Expect(t, s.A1, web, "b1:8080/kept")
			labtest.Expect(t, s.Outside, lab.TCP("10.62.66.223:30080"), "b1:8080/rewritten")
			labtest.Expect(t, s.node, lab.TCP("172.21.9.9:80"), "refused")
		})
	})
}

func TestEndpointAtTheServicesOwnAddressLeavesNoGapBetweenTables(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		ingress := func(endpoint *lab.Host) error {
			return s.node.WriteSource("ingress.toml", fmt.Sprintf(
				"[services.ingress]\ncluster_ip = '172.21.1.4'\nexternal_ips = '%s'\nports = 8080\nendpoints = '%s'\n", s.node.IP, endpoint.IP))
		}
		labtest.Check(t, s.node.Echo.Serve(8080), ingress(s.node))
		s.rejectTheRest()
		s.betweenTables(func() error { return ingress(s.B1) }, func() {
			if got := s.Outside.Sample(lab.TCP("10.62.66.223:8080"), 2).Backends(); got != "node-a" && got != "b1" {
				t.Fatalf("the ingress gave %q", got)
			}
		})
	})
}

// Conntrack calls a flow new for as long as it is not answered, as with syslog.
func TestOneWayUDPOutlastsANewMasqueradeBit(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.Check(t, s.node.WriteSource("syslog.toml", "[services.syslog]\ncluster_ip = '172.21.1.4'\nports = '514/udp'\nendpoints = '172.20.10.130'"))
		s.rejectTheRest()
		server, err := s.B1.ListenPacket("udp4", ":514")
		labtest.Check(t, err)
		defer server.Close()
		client, err := s.A1.ListenPacket("udp4", ":0")
		labtest.Check(t, err)
		defer client.Close()
		expectArrival := func(line string) {
			t.Helper()
			labtest.Eventually(t, func() error {
				_, err := client.WriteTo([]byte(line), &net.UDPAddr{IP: net.IPv4(172, 21, 1, 4), Port: 514})
				labtest.Check(t, err, server.SetReadDeadline(time.Now().Add(200*time.Millisecond)))
				for buffer := make([]byte, 64); ; {
					n, _, err := server.ReadFrom(buffer)
					if errors.Is(err, os.ErrDeadlineExceeded) {
						return fmt.Errorf("%q did not arrive", line)
					} else if err != nil || string(buffer[:n]) == line {
						return err
					}
				}
			})
		}
		expectArrival("before")
		labtest.Check(t, s.node.WriteSettings(lab.Ranges+rarelySync+"\nmasquerade_bit = 9"))
		labtest.Stillproxy(t, s.node, "reload")
		expectArrival("after")
	})
}
