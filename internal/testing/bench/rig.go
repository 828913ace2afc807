package main

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"stillproxy/internal/testing/lab"
)

var lan = netip.MustParsePrefix("10.62.0.0/16")

// network is what outlives the nodes: the LAN, with the old endpoints and the API
// server on one host, and the new endpoints on another.
type network struct {
	old, new *lab.Host
	binary   string
	nodes    int
}

func onLAN(n int) netip.Prefix { return netip.PrefixFrom(nth(lan, n), lan.Bits()) }

func newNetwork(binary string) (s *network, err error) {
	s = &network{binary: binary}
	if s.old, err = lab.NewHost("old", lab.Options{Backend: lab.Legacy}); err != nil {
		return nil, err
	}
	if s.new, err = lab.NewHost("new", lab.Options{Backend: lab.Legacy}); err != nil {
		return nil, err
	}
	return s, errors.Join(
		s.old.AddBridge("lan", onLAN(1)),
		s.old.Plug(s.new, "lan", 1500, onLAN(2)),
		s.old.Run("ip", "route", "add", "local", oldEndpoints.String(), "dev", "lo"),
		// A packet that nobody translated is refused at once, so probes never wait.
		s.old.Run("ip", "route", "add", "local", lab.ServiceRange.String(), "dev", "lo"),
		s.old.Run("ip", "route", "add", "local", externalRange.String(), "dev", "lo"),
		s.new.Run("ip", "route", "add", "local", newEndpoints.String(), "dev", "lo"),
		s.old.Echo.Serve(servedPorts...), s.new.Echo.Serve(targetPort),
	)
}

func (s *network) close() { _, _ = s.old.Close(), s.new.Close() }

// node is a host with an empty kernel, and the pod that is the client.
type node struct {
	*lab.Host
	pod      *lab.Host
	address  netip.Addr
	patience time.Duration // how long await waits
}

func (s *network) newNode(backend lab.Backend) (n *node, err error) {
	s.nodes++
	address := onLAN(10 + s.nodes)
	// Each node has a subnet of its own, as several run side by side.
	gateway, client := nth(nodeSubnet, 4*s.nodes+1), nth(nodeSubnet, 4*s.nodes+2)
	subnet := netip.PrefixFrom(gateway, 30)
	n = &node{address: address.Addr(), patience: patience}
	options := lab.Options{Backend: backend, Binary: lab.Prebuilt(s.binary)}
	if n.Host, err = lab.NewHost(fmt.Sprint("node", s.nodes), options); err != nil {
		return nil, err
	}
	if n.pod, err = lab.NewHost("pod", options); err != nil {
		return nil, err
	}
	everywhere := netip.MustParsePrefix("0.0.0.0/0")
	return n, errors.Join(
		s.old.Plug(n.Host, "lan", 1500, address),
		s.old.AddRoute(subnet.Masked(), n.address), s.new.AddRoute(subnet.Masked(), n.address),
		n.AddRoute(everywhere, onLAN(1).Addr()),
		// Without a route of their own the daemon takes pods for lost, and is never idle.
		n.AddRoute(oldEndpoints, onLAN(1).Addr()), n.AddRoute(newEndpoints, onLAN(2).Addr()),
		n.AddBridge(lab.Bridge, subnet),
		n.Plug(n.pod, lab.Bridge, 1500, netip.PrefixFrom(client, 30)),
		n.pod.AddRoute(everywhere, gateway),
		n.SetSysctls("net.ipv4.ip_forward=1", "net.bridge.bridge-nf-call-iptables=1"),
		n.WriteSettings(fmt.Sprintf("service_cidr = %q\ncluster_cidr = %q\n", lab.ServiceRange, podRange)),
		n.await(lab.TCP(netip.AddrPortFrom(onLAN(1).Addr(), targetPort).String()), "old", 1),
		n.await(lab.TCP(netip.AddrPortFrom(onLAN(2).Addr(), targetPort).String()), "new", 1),
	)
}

func (n *node) close() { _, _ = n.pod.Close(), n.Close() }

const patience = 3 * time.Minute

// await sends bursts of flows from the pod until the backend answers one. It pauses
// for a hundredth of the time so far, which takes little of a core from the proxy.
func (n *node) await(flow lab.Flow, backend string, burst int) error {
	var last lab.Answer
	for began := time.Now(); time.Since(began) < n.patience; pause(time.Since(began) / 100) {
		for range burst {
			if last = n.pod.Ask(flow.Within(200 * time.Millisecond)); last.Backend == backend {
				return nil
			}
		}
	}
	return fmt.Errorf("%s never reached %s; at last it met %s", flow, backend, last)
}

// pause skips what is shorter than the runtime's timers can do.
func pause(d time.Duration) {
	if d > time.Millisecond/4 {
		time.Sleep(d)
	}
}

// expectAll proves that a time which ended at one service held for all, or for
// a sample of so many as conntrack holds.
func (n *node) expectAll(w workload) error {
	for i := 0; i < w.services; i += 1 + w.services/(maxServices+1) {
		if answer := n.pod.Ask(serviceFlow(i)); answer.Err != nil {
			return fmt.Errorf("service %d: %w", i, answer.Err)
		}
	}
	return nil
}
