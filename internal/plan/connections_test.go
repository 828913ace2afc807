package plan

import (
	"net/netip"
	"testing"

	"stillproxy/services"
)

func TestWhichConnectionsAreStale(t *testing.T) {
	const kept = `
		[services.log]
		cluster_ip = "172.21.0.2"
		ports = [{ port = 514, protocol = "udp", node_port = 30514 }, "7000-7100/udp", "80/tcp"]
		endpoints = ["10.0.0.1", { address = "10.0.0.2", state = "draining" }, { address = "10.0.0.3", backup = true }]
	`
	previous := planFrom(t, nodeA(), nil, kept+"[services.gone]\ncluster_ip = '172.21.0.3'\nports = '53/udp'")
	p := planFrom(t, nodeA(), nil, kept)
	if !p.Since(previous).MovesConnections() || p.Since(p).MovesConnections() {
		t.Error("only a change of a UDP port should ask for a look at conntrack")
	}
	marked, _ := p.Since(nil).Suspects()
	const ours = 1 << 14
	for _, c := range []struct {
		name, dialled, target string
		protocol              services.Protocol
		mark                  uint32
		stale, staleAtStart   bool
	}{
		{"in use", "172.21.0.2:514", "10.0.0.1:514", services.UDP, ours, false, false},
		{"draining", "172.21.0.2:514", "10.0.0.2:514", services.UDP, ours, false, false},
		{"backup beside a ready one", "172.21.0.2:514", "10.0.0.3:514", services.UDP, ours, true, true},
		{"removed", "172.21.0.2:514", "10.0.0.9:514", services.UDP, ours, true, true},
		{"old target port", "172.21.0.2:514", "10.0.0.1:515", services.UDP, ours, true, true},
		{"removed, at the node port", "10.62.66.223:30514", "10.0.0.9:514", services.UDP, ours, true, true},
		{"began before the node port", "10.62.66.223:30514", "10.62.66.223:30514", services.UDP, 0, true, true},
		{"another host's node port", "10.62.66.224:30514", "10.62.66.224:30514", services.UDP, 0, false, false},
		{"inside a range", "172.21.0.2:7050", "10.0.0.1:7050", services.UDP, ours, false, false},
		{"removed, inside a range", "172.21.0.2:7100", "10.0.0.9:7100", services.UDP, ours, true, true},
		{"deleted service", "172.21.0.3:53", "10.0.0.1:53", services.UDP, ours, true, true},
		{"began before the range", "172.21.9.9:53", "172.21.9.9:53", services.UDP, 0, true, true},
		{"another program's", "10.62.66.223:8053", "172.17.0.2:53", services.UDP, 0, false, false},
		{"TCP", "172.21.0.2:80", "10.0.0.9:80", services.TCP, ours, false, false},
	} {
		flow := services.Flow{Protocol: c.protocol, Dialled: netip.MustParseAddrPort(c.dialled), Target: netip.MustParseAddrPort(c.target), Mark: c.mark}
		if got, atStart := p.Index().Stale(flow, previous.Index().Covers), p.Index().Stale(flow, marked); got != c.stale || atStart != c.staleAtStart {
			t.Errorf("%s: stale is %v, and %v at a start", c.name, got, atStart)
		}
	}
}
