package doctor

import (
	"slices"
	"strconv"
	"strings"

	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/screen"
	"stillproxy/services"
)

// These follow a finding, and say why an accept of ours does not help.
const (
	bothVariantsRun    = "; stillproxy uses the other iptables variant, but the kernel runs both"
	despiteOtherTables = ", whatever other tables accept"
)

// reportRules reports the stops at other programs' rules in some tables.
func (e *exam) reportRules(in func(*tracer.Table) bool, remark string) {
	e.reportStops(func(s stop, what string) (string, fix) {
		if s.rule == nil || !in(s.rule.Chain.Table) {
			return "", fix{}
		}
		c, verb, text := s.rule.Chain, " stops ", s.rule.Text
		if s.rule != s.way.EndedBy && s.rule.Action != tracer.Untrack {
			verb = " takes "
		}
		if text == "" {
			text = "its policy is to drop"
		}
		return c.Table.Program + " " + c.Table.Name + " " + c.Name + verb + what + ": " + text + remark, e.ruleFix(s)
	})
}

// ruleFix lets a leg past a rule and leaves the rule as it is. Before translation
// nothing tells a service's traffic from other, so there the rule must go.
func (e *exam) ruleFix(s stop) fix {
	c, advice := s.rule.Chain, "Make the same change where the rules come from, or the next restore undoes it."
	if s.rule.OfDocker() {
		advice = `Docker 28 writes this rule again. For good, put "allow-direct-routing": true in daemon.json (from 28.2), ` +
			"and give the network the option com.docker.network.bridge.gateway_mode_ipv4=nat-unprotected."
	}
	if s.kind == toHostPort {
		advice += " The new rule admits anyone: narrow it to the other nodes if the port must stay closed to the rest."
	}
	if c.Table.Native() {
		advice += ` "stillproxy trace" shows what real packets meet there.`
	}
	early := s.rule != s.way.EndedBy || s.way.Early()
	var commands []string
	switch {
	case c.Table.Name == "inet firewalld":
		return e.firewalldFix(s)
	case early:
		commands, advice = []string{shell(s.rule.Removal()...)}, "If the rule is needed, narrow it so that it spares this traffic. "+advice
	case s.way.Reply && s.kind != toService:
		commands = []string{shell(s.rule.AcceptAhead(tracer.Traffic{Replies: true})...)}
	default:
		for _, t := range s.pass {
			commands = append(commands, shell(s.rule.AcceptAhead(t)...))
		}
	}
	if commands[0] == "" {
		return byHand("change that rule so that it spares this traffic")
	}
	if c.Base && c.Table.Name == "filter" && !c.Table.Other {
		if s.rule.Unconditional() && c.Name != "OUTPUT" && s.kind <= toHealthCheck {
			return run("%s", e.sync()).and("That moves stillproxy's jump ahead of the rule.")
		}
		// The sync puts our jumps in their places around the new rule.
		commands = append(commands, e.sync())
	}
	return run("%s", strings.Join(commands, " && ")).and("%s", advice)
}

// firewalldFix goes through firewalld, which writes its table again on each reload.
func (e *exam) firewalldFix(s stop) fix {
	words := []string{"firewall-cmd", "--permanent"}
	switch {
	case s.Client.Forwarded() && e.host.IsPod(s.Client.Source):
		words = append(words, "--zone=trusted")
		subnets := slices.Clone(e.host.PodRanges)
		for _, own := range e.host.Locality.BridgeSubnets {
			if !services.InRanges(subnets, own.Addr()) {
				subnets = append(subnets, own)
			}
		}
		for _, pods := range subnets {
			if slices.Contains(e.served, services.FamilyOf(pods.Addr())) {
				words = append(words, "--add-source="+pods.String())
			}
		}
	case s.Client.Forwarded() && s.Carrier != 0:
		words = append(words, "--add-protocol="+strconv.Itoa(int(s.Carrier)))
	case s.Client.Forwarded() && e.owns(s.way.To.Addr()):
		words = append(words, "--add-port="+strconv.Itoa(int(s.way.To.Port()))+"/"+s.Protocol.String())
	case s.kind == toLocalPod:
		// What other nodes masquerade comes from their own addresses.
		words = append(words, "--zone=trusted")
		for _, r := range e.podRoutes() {
			if word := "--add-source=" + r.Via.String(); r.Device == s.Client.Link && r.Via.IsValid() && !slices.Contains(words, word) {
				words = append(words, word)
			}
		}
	default:
		return byHand("add a firewalld policy that accepts this traffic; from version 1.0 on, firewalld lets translated connections pass unless told otherwise")
	}
	return run("%s && firewall-cmd --reload", shell(words...))
}

func inOurVariant(t *tracer.Table) bool { return !t.Other && !t.Native() }

func checkFirewall(e *exam) {
	e.reportRules(inOurVariant, "")
	told := map[*tracer.Table]bool{}
	for _, r := range e.walked().unjudged {
		if t := r.Chain.Table; !told[t] && !t.Native() && r.Foreign() && !r.Chain.OfKubeProxy() {
			told[t] = true
			e.note(`the %s rule %s cannot be judged, and may stop service traffic: "stillproxy trace" shows whether it does`, t.Program, r)
		}
	}
}

// kubeProxyJumps names those of one iptables variant, and the commands that delete them.
func kubeProxyJumps(rules *tracer.Ruleset) (names, deletions []string) {
	for _, r := range rules.KubeProxyJumps() {
		c := r.Chain
		names, deletions = append(names, c.Table.Program+" "+c.Table.Name+" "+c.Name+" -> "+r.Next.Name), append(deletions, shell(r.Removal()...))
	}
	return names, deletions
}

func checkKubeProxy(e *exam) {
	var all []string
	for _, rules := range e.rules {
		if rules.Ruleset != nil {
			names, _ := kubeProxyJumps(rules.Ruleset)
			all = append(all, names...)
		}
	}
	if len(all) > 0 {
		e.foundKubeProxy(e.self("cleanup", "--kube-proxy"), "kube-proxy's rules are still hooked in ("+screen.Some(all, 2)+")")
	}
}

// foundKubeProxy never offers a removal that would leave no proxy at all.
func (e *exam) foundKubeProxy(removal, what string) {
	if len(e.Catalog.Services()) == 0 {
		e.note("%s; leave that until stillproxy has the services", what)
		return
	}
	e.found(e.afterSync(removal).and("Stop kube-proxy first, or it writes them again."),
		"%s, so connections may go to endpoints that the files no longer name, or be refused", what)
}

func (e *exam) afterSync(removal string) fix {
	if e.drifted {
		return run("%s && %s", e.sync(), removal)
	}
	return run("%s", removal)
}

func checkOtherVariant(e *exam) {
	for _, family := range e.served {
		other, before := e.rules[family].other, len(e.report.Findings)
		if other == nil {
			continue
		}
		program, why := other.Program, bothVariantsRun
		if err := e.rules[family].otherErr; err != nil {
			e.note("%s has tables that cannot be read: %v", program, err)
			continue
		}
		if other.HasOurs() {
			e.found(e.afterSync(other.RemovalOfOurs()).
				and("If the service runs with another iptables on its PATH than this shell, these are its live rules: correct PATH instead."),
				"%s holds an old set of stillproxy's rules, which may still take connections%s", program, why)
		} else if names, deletions := kubeProxyJumps(other); len(names) > 0 {
			e.foundKubeProxy(strings.Join(deletions, " && "), "kube-proxy's rules are hooked into "+program+" ("+screen.Some(names, 2)+")")
		}
		e.reportRules(func(t *tracer.Table) bool { return t.Program == program }, why)
		if rules := other.Dump.Size(); rules > 0 && len(e.report.Findings) == before {
			e.note("%s holds %s, of which none was seen to stop a service%s", program, screen.Count(rules, "rule"), why)
		}
	}
}

// checkNFTables looks at tables such as firewalld's. A packet must get past
// every base chain, so no accept of ours helps there.
func checkNFTables(e *exam) {
	var ofKubeProxy []string
	told := map[string]bool{} // An inet table sees both families.
	doubt := func(table, why string) {
		if !told[table] {
			told[table] = true
			e.note(`the nftables table %s may stop service traffic, %s: "stillproxy trace" shows whether it does`, table, why)
		}
	}
	for _, family := range e.served {
		r := e.rules[family]
		if r.err != nil {
			continue
		} else if r.Tables.Err != nil {
			e.blind(r.Tables.Err)
		}
		for _, name := range r.Tables.Native {
			switch err := r.unread[name]; {
			case isKubeProxyTable(name):
				ofKubeProxy = append(ofKubeProxy, name)
			case err != nil:
				doubt(name, "and cannot be judged ("+err.Error()+")")
			}
		}
	}
	if len(ofKubeProxy) > 0 {
		e.foundKubeProxy(e.self("cleanup", "--kube-proxy"), "kube-proxy's nftables table is still hooked in ("+strings.Join(ofKubeProxy, ", ")+")")
	}
	e.reportRules((*tracer.Table).Native, despiteOtherTables)
	for _, r := range e.walked().unjudged {
		if t := r.Chain.Table; t.Native() && r.Foreign() {
			doubt(t.Name, "as "+r.String()+" cannot be judged")
		}
	}
}

func isKubeProxyTable(name string) bool { return name == "ip kube-proxy" || name == "ip6 kube-proxy" }
