// Package lab builds hosts and a small cluster out of network namespaces, for the tests, the demo
// and the benchmark. It needs root. The namespaces have no names and no link leaves them: they
// vanish with the process, also after kill -9, and any number of labs can run side by side.
//
//	outside 10.62.66.1 and .2   every node's gateway; routes 192.0.2.0/24 to node-a; does not forward
//	   │  LAN 10.62.66.0/24, fd00:62::/64, eth0 on every host
//	   ├─ node-a 10.62.66.223   docker0 172.20.10.65/26    pods a1 .66,  a2 .67    fd00:20:64::/64
//	   ├─ node-b 10.62.66.224   docker0 172.20.10.129/26   pods b1 .130, b2 .131   fd00:20:128::/64
//	   └─ master 10.62.66.254   no bridge, no pods
//
// IPv4 pod traffic crosses the VXLAN device flannel.1, and IPv6 is routed over the LAN. A host's
// IPv6 address ends in the same digits as its IPv4 one. Reverse-path filtering is strict. Nodes
// forward, and are otherwise untouched: no bridge netfilter, no hairpin mode, no rules. Pods and
// the master answer on [EchoPorts] with their name, the port and the client address that they saw.
//
// With errors left out:
//
//	l, err := lab.New(lab.Options{Backend: lab.NFT, Binary: lab.Prebuilt("bin/stillproxy")})
//	defer l.Close()
//
//	l.NodeA.WriteSettings(lab.Ranges + "masquerade_all = true")
//	l.NodeA.WriteSource("web.toml", services)
//	daemon, err := l.NodeA.StartDaemon()
//
//	web := lab.TCP("172.21.1.1:80")
//	l.A1.Ask(web).String()             // "b1:8080/rewritten", "refused" or "timeout"
//	l.A1.Sample(web, 50).Backends()    // "b1 b2"
//	traffic := l.A1.StartTraffic(web, 10*time.Millisecond)
//	daemon.Kill()
//	traffic.Stop().Failures            // none
//
//	rules, err := l.NodeA.Output("iptables-save", "-t", "nat")
//	l.NodeA.Stillproxy("diff").Code    // 0
//
// [NewHost] makes one bare namespace where no cluster is needed. Tests get both through the
// labtest package. The file system is shared with the machine, so /sys/class/net does not show a
// lab host's links: use [Host.Netlink].
package lab
