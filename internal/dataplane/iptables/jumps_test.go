package iptables

import (
	"slices"
	"strings"
	"testing"

	"stillproxy/render"
)

func TestWhereJumpsBelong(t *testing.T) {
	const (
		guard, accept = "-j STILL-GUARD-FORWARD", "-j STILL-FORWARD"
		reject        = `-m comment --comment "no -j ACCEPT here" -j REJECT --reject-with icmp-host-prohibited`
		docker        = "-j STILL-DOCKER"
		stays         = 0
	)
	table := Table{Chains: render.Chains{"DOCKER-USER": "", "DOCKER-FORWARD": "", "POLICY": "", "STILL-FORWARD": "", "STILL-GUARD-FORWARD": ""}}
	for _, c := range []struct {
		name, ours string
		rules      []string
		position   int
	}{
		{"guard is missing", guard, []string{"-j POLICY"}, 1},
		{"guard stays behind a policy chain", guard, []string{"-j POLICY", guard}, stays},
		{"guard passes an accept", guard, []string{"-i docker0 -j ACCEPT", guard}, 1},
		{"guard is doubled", guard, []string{guard, guard}, 1},
		{"accept goes last", accept, []string{"-j DOCKER-USER", "-j POLICY"}, 3},
		{"accept goes ahead of the final reject", accept, []string{"-j POLICY", reject, accept}, 2},
		{"accept goes behind a later drop", accept, []string{accept, "-s 10.0.0.1/32 -j DROP"}, 2},
		{"accept stays ahead of a later accept", accept, []string{accept, "-m mark --mark 0x10000/0x10000 -j ACCEPT"}, stays},
		{"accept goes between Docker's chains", accept, []string{"-j DOCKER-USER", "-j DOCKER-FORWARD"}, 2},
		{"accept never passes a policy chain", accept, []string{"-j DOCKER-FORWARD", "-j POLICY"}, 3},
		{"without Docker there is no jump for it", docker, []string{"-j POLICY"}, stays},
		{"Docker 1.13's isolation is passed", docker, []string{"-j DOCKER-ISOLATION", "-j POLICY"}, 1},
		{"isolation is passed behind DOCKER-USER", docker, []string{docker, "-j DOCKER-USER", "-j DOCKER-ISOLATION-STAGE-1"}, 2},
		{"DOCKER-USER is never passed", docker, []string{"-j DOCKER-ISOLATION-STAGE-1", "-j DOCKER-USER"}, stays},
	} {
		jumps := render.Jumps()
		jump := jumps[slices.IndexFunc(jumps, func(j render.Jump) bool { return "-j "+j.To == c.ours })]
		fault, faulty := checkJump(jump, table, c.rules)
		if faulty != (c.position != stays) || faulty && fault.position != c.position {
			t.Errorf("%s: faulty is %v, at position %d", c.name, faulty, fault.position)
		}
	}
}

func TestWordsUndoQuoting(t *testing.T) {
	got := Words(`-m comment --comment "say \"hi\" \\ -j X" -m comment --comment "" -j DROP`)
	if want := []string{"-m", "comment", "--comment", `say "hi" \ -j X`, "-m", "comment", "--comment", "", "-j", "DROP"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestDumpWithoutProtocolNamesReadsTheSame(t *testing.T) {
	dump, err := ParseDump([]byte("*filter\n:OUTPUT DROP [0:0]\n:STILL-X - [0:0]\n-A STILL-X -p 58 -m icmp6 --icmpv6-type 137 -j DROP\nCOMMIT\n"))
	if got := dump.Ours()[render.Filter]["STILL-X"]; err != nil || got != "-p ipv6-icmp -m icmp6 --icmpv6-type 137 -j DROP\n" || dump["filter"].Policies["OUTPUT"] != "DROP" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestTableThatIptablesCannotShowIsAnError(t *testing.T) {
	if _, err := ParseDump([]byte("# Table `nat' is incompatible, use 'nft' tool.\n")); err == nil || !strings.Contains(err.Error(), "another program wrote to it with nft") {
		t.Errorf("got %v", err)
	}
}
