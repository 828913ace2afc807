package services

import (
	"cmp"
	"slices"
)

func (v *validation) ports() {
	for _, p := range v.Ports {
		switch {
		case p.Port == 0:
			v.fail(KeyPorts, "a port has no number: give one from 1 to 65535")
		case p.EndPort != 0 && p.EndPort < p.Port:
			v.fail(KeyPorts, "port range %d-%d runs backwards: write the lower port first", p.Port, p.EndPort)
		case p.IsRange() && (p.Target() != p.Port || p.NodePort != 0):
			v.fail(KeyPorts, "port range %s is never remapped: remove its target_port and node_port", p)
		case p.NodePort != 0 && len(v.ClusterIPs) == 0 && v.Headless:
			v.fail(KeyPorts, "a headless service has no node ports: remove node_port, or give a cluster_ip")
		}
		if v.Proxied() && p.NodePort == 0 && len(v.ClusterIPs)+len(v.ExternalIPs)+len(v.LoadBalancerIPs) == 0 {
			v.warn(KeyPorts, "port %s is not served, as the service has no address: give it a node_port, or give a cluster_ip", p)
		}
		if len(p.NotAt.Without(v.ClusterIPs)) < len(v.ClusterIPs) {
			v.warn(KeyPorts, "port %s is served at the cluster IP despite not_at: list only external and load balancer IPs there", p)
		}
		if p.Name != "" && !isLabel(p.Name) {
			v.fail(KeyPorts, "port name %s is not valid: %s", quote(p.Name), labelRule)
		}
	}
	if len(v.Ports) > 1 {
		v.repeatedPorts()
	}
	for _, p := range v.Ports {
		if p.Protocol == TCP && p.NodePort != 0 && p.NodePort == v.HealthCheckNodePort {
			v.fail(KeyHealthCheckNodePort, "%d is also the node port of %s: pick another", p.NodePort, p)
		}
	}
}

func (v *validation) repeatedPorts() {
	sorted := slices.SortedFunc(slices.Values(v.Ports), comparePorts)
	overlap := false
	for i, p := range sorted[1:] {
		if before := sorted[i]; before.Protocol == p.Protocol && p.Port <= before.Last() {
			v.fail(KeyPorts, "ports %s and %s overlap: list each port once", before, p)
			overlap = true
		}
	}
	names, nodePorts := map[string]bool{}, map[Port]bool{}
	for _, p := range v.Ports {
		if p.Name != "" && names[p.Name] {
			v.fail(KeyPorts, "two ports are named %s: rename one", quote(p.Name))
		}
		nodePort := Port{Protocol: p.Protocol, Port: p.NodePort}
		if p.NodePort != 0 && nodePorts[nodePort] {
			v.fail(KeyPorts, "node port %s is given twice: pick another for one of the ports", nodePort)
		}
		names[p.Name], nodePorts[nodePort] = true, true
	}
	for i, label := range v.PortLabels() {
		if !overlap && label != v.Ports[i].Name && names[label] {
			v.fail(KeyPorts, "one port is named %s, which is the number of an unnamed one: rename it", quote(label))
		}
	}
}

func comparePorts(a, b Port) int {
	return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
}
