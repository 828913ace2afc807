package doctor

import (
	"errors"
	"maps"
	"os/exec"
	"slices"
	"strings"

	"stillproxy/internal/cli/screen"
	"stillproxy/internal/daemon/api"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/inspect/diff"
	"stillproxy/render"
	"stillproxy/services"
)

func checkPrograms(e *exam) {
	for _, family := range e.served {
		switch err := e.tables[family].err; {
		case errors.Is(err, exec.ErrNotFound):
			e.found(install("iptables").and("If it is installed, put /usr/sbin on PATH."), "%s is not on PATH, so no %s service can be served", iptablesProgram(family), family)
			return
		case err != nil:
			e.blind(err)
		}
	}
}

func checkRules(e *exam) {
	unreadable := slices.ContainsFunc(e.served, func(f services.Family) bool { return e.tables[f].err != nil })
	if unreadable || e.overlap != nil || !e.knowsWhatIsInForce() {
		e.drifted = true
		if len(e.report.Findings) == 0 && e.Sources.Nothing {
			e.note("the rules and routes are not compared, as there is no settings file and no source")
		} else {
			e.note("the rules and routes are not compared with the files until the findings above are mended")
		}
		return
	}
	difference, err := diff.Compare(e.ctx, e.Input, e.site)
	if err != nil {
		e.blind(err)
		return
	}
	if !difference.RulesDiffer() {
		return
	}
	e.drifted = true
	var names []string
	for _, change := range difference.Services {
		names = append(names, change.Subject)
	}
	var which string
	if len(names) > 0 {
		which = " for " + screen.Some(names, 3)
	}
	advice := `"` + e.self("diff") + `" shows what that changes.`
	if e.Daemon == nil {
		advice += " If the rules came from a daemon with flags, or from other sources, start or apply that again instead."
	}
	e.found(run("%s", e.sync()).and("%s", advice), "the kernel's rules differ from the files%s: %s", which, difference.Summary())
}

// knowsWhatIsInForce reports whether the sources, as read here, are what a sync would apply.
func (e *exam) knowsWhatIsInForce() bool {
	switch {
	case e.Sources.Nothing || e.Unanswered != nil:
		return false
	case e.Daemon == nil:
		// Nothing says what a rejected file last held.
		return !slices.ContainsFunc(e.Sources.Sources, func(s api.Source) bool { return s.Rejected })
	}
	// The daemon may have last good content that it could not save.
	return len(e.Daemon.Problems) == 0 || e.Daemon.Revision == e.Catalog.Revision()
}

// kubeProxyHooks lists the chains of kube-proxy that a built-in chain jumps to.
// The masquerading one may be kubelet's, and translates nothing.
func kubeProxyHooks(dump iptables.Dump) (hooks []hook) {
	for _, name := range []string{"nat", "filter"} {
		table := dump[name]
		for _, chain := range slices.Sorted(maps.Keys(table.Policies)) {
			for _, rule := range table.Rules(chain) {
				if target, _ := iptables.Target(rule); iptables.IsKubeProxyChain(target) && target != "KUBE-POSTROUTING" {
					hooks = append(hooks, hook{name, chain, rule, target})
				}
			}
		}
	}
	return hooks
}

// hook is a rule in a built-in chain.
type hook struct{ table, chain, rule, target string }

func (h hook) String() string { return h.table + " " + h.chain + " -> " + h.target }

func (h hook) deletion(program string) string {
	return shell(append([]string{program, "-w", "-t", h.table, "-D", h.chain}, iptables.Words(h.rule)...)...)
}

func checkKubeProxy(e *exam) {
	var hooks []string
	for _, family := range services.Families() {
		for _, h := range kubeProxyHooks(e.tables[family].dump) {
			hooks = append(hooks, iptablesProgram(family)+" "+h.String())
		}
	}
	if len(hooks) > 0 {
		e.foundKubeProxy(e.self("cleanup", "--kube-proxy"), "kube-proxy's rules are still hooked in ("+screen.Some(hooks, 2)+")")
	}
}

// foundKubeProxy never offers a removal that would leave no proxy at all.
func (e *exam) foundKubeProxy(removal, what string) {
	if len(e.Catalog.Services()) == 0 {
		e.note("%s; leave that until stillproxy has the services", what)
		return
	}
	if e.drifted {
		removal = e.sync() + " && " + removal
	}
	e.found(run("%s", removal).and("Stop kube-proxy first, or it writes them again."),
		"%s, so flows may go to endpoints that the files no longer name, or be refused", what)
}

// checkFirewall looks at others' rules in the tables that ours are in.
func checkFirewall(e *exam) {
	for _, family := range e.served {
		dump := e.tables[family].dump
		// A jump that is missing altogether is the rules check's finding.
		if dump == nil || slices.ContainsFunc(dump.JumpFaults(), func(f iptables.JumpFault) bool { return f.Copies == 0 }) {
			continue
		}
		for _, b := range e.blocks(family, iptablesWalls(dump, true)) {
			c := b.iptablesCure(iptablesProgram(family), e.mark())
			if _, builtIn := dump[b.wall.table].Policies[b.chain]; builtIn && b.wall.table == render.Filter.String() {
				// The sync puts our jumps in their places around the new rule.
				c.text += " && " + e.sync()
				if b.rule != nil && len(b.rule.tests) == 0 && b.chain != "OUTPUT" {
					c = run("%s", e.sync()).and("That moves stillproxy's jump ahead of the rule.")
				}
			}
			e.found(c, "%s %s ahead of stillproxy's rules: %s", b.where(iptablesProgram(family)), b.effect(), b.text())
		}
	}
}

func checkOtherBackend(e *exam) {
	for _, family := range e.served {
		tools := e.tables[family].tools
		if tools == nil {
			continue
		}
		ours, other, inUse := "legacy", "nft", e.hasNFTablesChains(family)
		if tools.NFT() {
			// The file lists the tables that exist; asking for one would make it.
			names, _ := e.machineText("proc/net/" + [...]string{"ip", "ip6"}[family] + "_tables_names")
			ours, other, inUse = "nft", "legacy", names != ""
		}
		program := iptablesProgram(family) + "-" + other
		if !inUse {
			continue
		} else if !installed(program + "-save") {
			e.note("the %s back end has %s tables, which cannot be read without %s-save", other, family, program)
			continue
		}
		text, err := e.output(program + "-save")
		var dump iptables.Dump
		if err == nil {
			dump, err = iptables.ParseDump(text)
		}
		if err != nil {
			e.note("the %s back end has %s tables that cannot be read: %v", other, family, err)
			continue
		}
		e.judgeOtherBackend(family, dump, program, "stillproxy uses the "+ours+" back end, but the kernel runs both")
	}
}

func (e *exam) judgeOtherBackend(family services.Family, dump iptables.Dump, program, why string) {
	before := len(e.report.Findings)
	if left := dump.Ours(); len(left[render.NAT])+len(left[render.Filter]) > 0 {
		removal := program + "-save -c | grep -v " + render.ChainPrefix + " | " + program + "-restore -c"
		if e.drifted {
			removal = e.sync() + " && " + removal
		}
		e.found(run("%s", removal).and("If the service runs with another iptables on its PATH than this shell, these are its live rules: mend PATH instead."),
			"%s holds an old set of stillproxy's rules, which may still take flows; %s", program, why)
		return
	}
	if hooks := kubeProxyHooks(dump); len(hooks) > 0 {
		var deletions []string
		for _, h := range hooks {
			deletions = append(deletions, h.deletion(program))
		}
		e.foundKubeProxy(strings.Join(deletions, " && "), "kube-proxy's rules are hooked into "+program+" ("+screen.Some(hooks, 2)+")")
	}
	for _, b := range e.blocks(family, iptablesWalls(dump, false)) {
		e.found(b.iptablesCure(program, e.mark()), "%s %s: %s; %s", b.where(program), b.effect(), b.text(), why)
	}
	rules := 0
	for _, table := range dump {
		for _, text := range table.Chains {
			rules += strings.Count(text, "\n")
		}
	}
	if rules > 0 && len(e.report.Findings) == before {
		e.note("%s holds %s, of which none was seen to stop a service; %s", program, screen.Count(rules, "rule"), why)
	}
}
