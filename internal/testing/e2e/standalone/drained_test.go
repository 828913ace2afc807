package standalone

import (
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestDrainedNeedsEvidence(t *testing.T) {
	const (
		bare     = "'172.20.10.66', '172.20.10.130'"
		labelled = "'172.20.10.66', { address = '172.20.10.130', node = 'node-b' }"
		nodes    = "cluster.nodes = [{ name = 'node-b', address = '10.62.66.224' }]\n"
		noPods   = "service_cidr = '172.21.0.0/16'\n"
		other    = "[services.other]\ncluster_ip = '172.21.1.2'\nports = 80\nendpoints = "
	)
	l := labtest.New(t, lab.Options{Backend: lab.Native})
	node := l.NodeA
	newNameServer(t, node, map[string]string{"db1.lan": "10.62.66.51", "db2.lan": "10.62.66.52"})
	labtest.Check(t, node.WriteSource("web.toml", webAt(bare)))
	labtest.Start(t, node)
	for _, c := range []struct{ name, settings, machine, file, obstacle string }{
		{"bare pod addresses", lab.Ranges, "node-b", webAt(bare), "cannot tell"},
		{"the same, of a recorded node", lab.Ranges + nodes, "node-b", webAt(bare), "cannot tell whether it has 172.20.10.130"},
		{"the same, with no pod range", noPods + nodes, "node-b", webAt(bare), "cannot tell whether it has 172.20.10.130"},
		{"only some name their node", lab.Ranges + nodes, "node-b", webAt(labelled + ", '172.20.10.131'"), "it has 172.20.10.131"},
		{"another service has the address bare", lab.Ranges, "node-b", webAt(labelled) + other + "'172.20.10.130'", "from default/other"},
		{"the node's own address is not known", lab.Ranges, "node-b", webAt(labelled) + other + "'10.62.66.224'", "it has 10.62.66.224"},
		{"a mistyped name", lab.Ranges + nodes, "nodeb", webAt(labelled), "check the spelling"},
		{"a host name with no address", lab.Ranges, "gone.lan", webAt("'gone.lan', 'db2.lan'"), "cannot tell"},
		{"a host name that is also used by address", lab.Ranges, "db1.lan", webAt("'db1.lan', 'db2.lan'") + other + "'10.62.66.51'", "from default/other"},

		{"a host name", lab.Ranges, "db1.lan", webAt("'db1.lan', 'db2.lan', '10.62.66.53'"), ""},
		{"a pod range", lab.Ranges, "172.20.10.128/26", webAt(bare), ""},
		{"this node", lab.Ranges, "node-a", webAt(bare), ""},
		{"endpoints name their node", lab.Ranges, "node-b", webAt(labelled), ""},
		{"a server outside the cluster", lab.Ranges + nodes, "node-b", webAt(labelled) + other + "'192.0.2.7'", ""},
		{"a neighbour, with no pod range", noPods + nodes, "node-b", webAt(labelled) + other + "'10.62.66.254'", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			labtest.Check(t, node.WriteSource("web.toml", c.file))
			reload(t, node, c.settings+"maintenance = '"+c.machine+"'")
			expect(t, node, "drained "+c.machine, min(1, len(c.obstacle)), c.obstacle)
		})
	}

	// The pod left the files before its node was listed.
	labtest.Check(t, node.WriteSource("web.toml", webAt(labelled)))
	reload(t, node, lab.Ranges+nodes)
	open := holdAt(t, l.A2, web, "b1")
	labtest.Check(t, node.WriteSource("web.toml", webAt("'172.20.10.66'")))
	reload(t, node, lab.Ranges+nodes)
	reload(t, node, lab.Ranges+nodes+"maintenance = 'node-b'")
	expect(t, node, "drained node-b", 1, "cannot tell whether it has 172.20.10.130")
	open.Close()
	expect(t, node, "drained node-b --wait 1m", 0)
}
