package render

import (
	"fmt"
	"strings"

	"stillproxy/internal/plan"
	"stillproxy/services"
)

// WatchTable holds the rules that log samples of connections. They are no part of a
// RuleSet, as services are served without them.
const WatchTable = "mangle"

// WatchJumps lead to those rules. Their chain is named like that of the nat
// table, which lets the cleanup of a release without them remove them too.
func WatchJumps() []Jump {
	return []Jump{
		{From: "PREROUTING", To: chainServices, Placement: AheadOfAccepts},
		{From: "OUTPUT", To: chainServices, Placement: AheadOfAccepts},
	}
}

// Watch returns the chains of WatchTable.
func Watch(family services.Family) Chains {
	const (
		flags      = "-p tcp -m tcp --tcp-flags "
		syn        = flags + "SYN,RST,ACK SYN"
		state      = " -m conntrack --ctstate "
		translated = state + "DNAT"
	)
	icmp := [...]string{"-p icmp -m icmp --icmp-type 3", "-p ipv6-icmp -m icmp6 --icmpv6-type 1"}[family]
	// A REJECT on this host gives its reset the connection's entry, which is then not confirmed.
	matches := [plan.Samples]string{
		plan.SampleFirst:       syn + state + "NEW ! --ctstatus CONFIRMED",
		plan.SampleUntracked:   syn + state + "UNTRACKED",
		plan.SampleResent:      syn + translated + " ! --ctstatus SEEN_REPLY",
		plan.SampleAccepted:    flags + "SYN,RST,ACK SYN,ACK" + translated + " --ctdir REPLY",
		plan.SampleReset:       flags + "RST,ACK RST,ACK" + translated + " --ctstatus CONFIRMED --ctdir REPLY -m conntrack ! --ctstatus ASSURED",
		plan.SampleAborted:     flags + "RST RST" + translated + " ! --ctstatus SEEN_REPLY --ctdir ORIGINAL",
		plan.SampleUnreachable: icmp + translated + " --ctproto 6 ! --ctstatus SEEN_REPLY --ctdir REPLY",
	}
	// What comes in by lo has met the chain on its way out.
	chains := Chains{chainServices: flags + "SYN,RST NONE -j RETURN\n-i lo -j RETURN\n"}
	for sample := range plan.Samples {
		log := fmt.Sprintf("%s -j NFLOG --nflog-group %d\n", limits(sample), sample.Group())
		if sample.Routine() {
			own := "STILL-WATCH-" + strings.ToUpper(sample.String())
			chains[own], log = log[1:], " -g "+own+"\n"
		}
		chains[chainServices] += matches[sample] + log
	}
	return chains
}

func limits(sample plan.Sample) (text string) {
	for i, l := range sample.Limits() {
		if !l.Keyed() {
			text += fmt.Sprintf(" -m limit --limit %d/sec --limit-burst %[1]d", l.PerSecond)
			continue
		}
		var mode []string
		for field, set := range []bool{l.Source, l.SourcePort, l.Destination, l.DestinationPort} {
			if set {
				mode = append(mode, [...]string{"srcip", "srcport", "dstip", "dstport"}[field])
			}
		}
		// An entry lasts two seconds at most, so the table stays far from full.
		text += fmt.Sprintf(" -m hashlimit --hashlimit-upto %d/sec --hashlimit-burst %[1]d --hashlimit-mode %s --hashlimit-name still-%s%d"+
			" --hashlimit-htable-size 2048 --hashlimit-htable-max 1048576", l.PerSecond, strings.Join(mode, ","), sample, i)
	}
	return text
}

// WatchText is RuleSet.Text for WatchTable.
func WatchText(family services.Family) []byte {
	u := Update{Table: WatchTable, Write: Watch(family)}
	for _, jump := range WatchJumps() {
		u.Commands = append(u.Commands, "-I "+jump.From+" -j "+jump.To)
	}
	return u.Text(false)
}
