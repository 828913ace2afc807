package faults

import (
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestUnreadableRuleInAnotherTableHoldsNothingUp(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.NeedTools(t, "nft")
		// The nft back end of iptables-save 1.8.9 gives up at this rule, and prints no later table.
		labtest.Shell(t, s.node, `
			nft add table ip raw
			nft 'add chain ip raw PREROUTING { type filter hook prerouting priority -300; }'
			nft add rule ip raw PREROUTING meta skuid 4 ip ttl 4 drop`)
		labtest.Stillproxy(t, s.node, "reload")
		s.move(s.B2)
		labtest.Stillproxy(t, s.node, "reload")
		labtest.Expect(t, s.A1, moving, "b2")
		labtest.Check(t, s.daemon.Stop())
		labtest.Stillproxy(t, s.node, "cleanup")
		labtest.Shell(t, s.node, "nft list table ip raw | grep skuid; ! { iptables -w -S; iptables -w -t nat -S; } | grep STILL")
	})
}

func TestRuleWrittenWithNFTInOurTablesHoldsNothingUp(t *testing.T) {
	eachScene(t, rarelySync, func(t *testing.T, s *scene) {
		labtest.NeedTools(t, "nft")
		if s.node.Backend != lab.NFT {
			return
		}
		labtest.Check(t, s.daemon.Stop())
		// Other nodes must still reach a2, which is an endpoint, or the state is rightly degraded.
		labtest.Shell(t, s.node, `
			nft flush table ip nat
			nft add rule ip nat PREROUTING meta skuid 4 ip ttl 4 ct mark set 1
			nft flush chain ip filter FORWARD
			nft 'add rule ip filter FORWARD ip saddr { 192.0.2.1, 192.0.2.9 } ct label set 1 drop'
			nft add rule ip filter FORWARD ip daddr 172.20.10.67 accept
			nft add rule ip filter FORWARD ip saddr 172.20.10.67 accept
			nft add rule ip filter FORWARD drop`)
		s.daemon = labtest.Start(t, s.node)
		s.move(s.B2)
		labtest.Stillproxy(t, s.node, "reload")
		labtest.Expect(t, s.A1, moving, "b2")
		labtest.Stillproxy(t, s.node, "diff")
		s.awaitState("ok")
	})
}
