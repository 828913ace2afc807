package doctor

import (
	"cmp"
	"io/fs"
	"path"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/netfilter"
	"stillproxy/render"
	"stillproxy/services"
)

// kernelModules is what the running kernel has, and what it could load.
type kernelModules struct {
	machine fs.FS
	release string
	modular bool // it takes modules at all
	listed  bool // its lists of modules are installed
	locked  bool // it loads no more
	builtIn string
	onDisk  string
}

func (e *exam) modules() kernelModules {
	m := kernelModules{machine: e.machine}
	m.release, _ = e.machineText("proc/sys/kernel/osrelease")
	_, m.modular = e.machineText("proc/modules")
	locked, _ := e.machineNumber("proc/sys/kernel/modules_disabled")
	m.locked = locked != 0
	dir := path.Join("lib/modules", m.release)
	m.builtIn, _ = e.machineText(dir + "/modules.builtin")
	m.onDisk, m.listed = e.machineText(dir + "/modules.dep")
	return m
}

// present reports whether using the module would load nothing.
func (m kernelModules) present(name string) bool {
	_, err := fs.Stat(m.machine, "sys/module/"+name)
	return !m.modular || err == nil || strings.Contains(m.builtIn, "/"+name+".ko")
}

func (m kernelModules) loadable(name string) bool {
	return !m.locked && strings.Contains(m.onDisk, "/"+name+".ko")
}

func (m kernelModules) fix() fix {
	switch {
	case m.locked:
		return byHand("name the modules in a file in /etc/modules-load.d and reboot, as kernel.modules_disabled is 1")
	case strings.Contains(m.release, ".el7"):
		// CentOS 7 has all its modules in one package.
		return byHand("reinstall the package of kernel %s, or boot a kernel that has the modules", m.release)
	case strings.Contains(m.release, ".el") || strings.Contains(m.release, ".fc"):
		return install("kernel-modules-extra-" + m.release)
	}
	return byHand("install the rest of the modules of kernel %s, or boot a kernel that has them", m.release)
}

func (e *exam) lacksOwnTable(family services.Family) bool {
	rules := e.rules[family].Ruleset
	return rules == nil || !rules.Tables.Own
}

func checkModules(e *exam) {
	m := e.modules()
	if e.native() && nftables.TooOld(netfilter.Release(m.release)) && slices.ContainsFunc(e.served, e.lacksOwnTable) {
		e.found(e.set("proxy_mode", `"iptables"`),
			`nftables mode needs Linux 5.10 or later, and this is %s: set proxy_mode = "iptables"`, m.release)
		return
	}
	if !m.modular || len(e.served) == 0 {
		return
	}
	if !m.listed {
		e.note("/lib/modules/%s is missing, so no further module can be loaded; after a kernel update, reboot", m.release)
		return
	}
	var needs [][]string // Any one of each will do.
	need := func(names ...string) { needs = slices.AppendSeq(needs, slices.Chunk(names, 1)) }
	need("nf_conntrack", "nf_conntrack_netlink", "nf_nat")
	for _, family := range e.served {
		p, rules := e.host.Plan(family, e.Input), cmp.Or(e.rules[family].Ruleset, &tracer.Ruleset{})
		var wanted render.RuleSet
		if !e.native() {
			wanted = render.New(p, render.Options{}).Rules()
		} else {
			version := [...]string{"_ipv4", "_ipv6"}[family]
			need("nf_tables", "nft_chain_nat", "nft_nat", "nft_masq", "nft_ct", "nft_numgen", "nft_fib"+version, "nft_reject"+version)
			if p.Hashes() {
				need("nft_hash")
			}
			if e.DNSPort != 0 {
				need("nft_redir")
			}
			if !rules.Dump.HasFirewall() {
				continue
			}
			wanted = render.New(p, render.Options{OpeningsOnly: true}).Rules()
		}
		if prefix := [...]string{"iptable_", "ip6table_"}[family]; rules.NFT {
			need("nf_tables", "nft_compat")
		} else if rules.Dump != nil && !e.native() {
			need(prefix+"nat", prefix+"filter")
		}
		needs = append(needs, rules.Dump.ModulesFor(family, wanted)...)
	}
	var missing []string
	for _, names := range needs {
		if !slices.ContainsFunc(names, m.present) && !slices.ContainsFunc(names, m.loadable) {
			missing = append(missing, names[0])
		}
	}
	if slices.Sort(missing); len(missing) > 0 {
		e.found(m.fix(), "the kernel cannot load %s, which the rules need", strings.Join(slices.Compact(missing), ", "))
	}
}
