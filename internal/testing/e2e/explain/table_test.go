package explain

import (
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func nativeCluster(t *testing.T) cluster {
	t.Parallel()
	labtest.NeedTools(t, "nft")
	return cluster{labtest.New(t, lab.Options{Backend: lab.Native}), t}
}

func TestEditedTableIsJudgedAsItIs(t *testing.T) {
	c := nativeCluster(t)
	const key = " 172.21.145.28 . tcp . 5000 "
	edit := func(script string) {
		c.apply(shop)
		c.shell("nft '" + script + "'")
	}
	flow := lab.TCP("172.21.145.28:5000")
	for script, says := range map[string]string{
		"add element ip stillproxy address-slot-3 {" + key + ": 172.20.10.67 . 8080 }":                     "172.20.10.67:8080 25%",
		"flush map ip stillproxy address-slot-0":                                                           "refused: the service has no usable endpoint",
		"flush set ip stillproxy addresses":                                                                "no rule serves it here",
		"flush set ip stillproxy addresses; add element ip stillproxy address-chains {" + key + ": drop }": "dropped (a time-out) by the rule",
		"insert rule ip stillproxy services ip saddr 172.20.10.64/27 tcp dport { 22, 5000 } drop":          "dropped (a time-out) by the rule ip saddr 172.20.10.64/27",
		"insert rule ip stillproxy services tcp dport != 5000 drop":                                        "verdict sent to 172.20.10.130:9000",
		"insert rule ip stillproxy services tcp dport 5000 dnat to 172.20.10.67:8080":                      "sent to 172.20.10.67:8080",
		"flush chain ip stillproxy snat-cluster-ip":                                                        "source kept",
		"add chain ip stillproxy forward-guard { policy drop; }":                                           "the policy of ip stillproxy forward-guard is DROP",
		"add table ip stillproxy { flags dormant; }":                                                       "not served",
	} {
		edit(script)
		c.says(0, "explain nc-service --from 172.20.10.66", says, "!another program")
		if err := c.meets(c.A1, flow, c.explain(c.NodeA, c.A1, flow, true), 6); err != nil {
			t.Errorf("%s: %v", script, err)
		}
	}
	edit("insert rule ip stillproxy services meta length 60 drop")
	c.says(0, "explain nc-service", "verdict cannot be judged")
}

func TestNFTablesModeNeedsNoProgram(t *testing.T) {
	c := nativeCluster(t)
	c.shell("nft flush ruleset")
	c.apply(shop)
	without := func(check func()) {
		c.NodeA.Setenv("PATH", t.TempDir())
		check()
		c.NodeA.Setenv("PATH", c.NodeA.Path("bin")+":/usr/sbin:/sbin:/usr/bin:/bin")
	}
	without(func() {
		c.says(0, "explain shop/web --probe --timeout 20s", "the service and every endpoint answer", "!warning", "!iptables")
		c.says(0, "doctor", "no findings", "!iptables", "!nftables")
	})
	c.shell("iptables -t mangle -A OUTPUT -p udp -j DROP")
	without(func() {
		c.says(0, "explain nc-service", "sent to 172.20.10.130:9000", "cannot be judged: nftables table mangle")
		c.says(0, "doctor", "no findings", "the iptables tables mangle may stop service traffic")
	})
}
