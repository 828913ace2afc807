package explain

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/route"
	"stillproxy/services"
)

// unseenRules warns of tables that also judge the packet, and that iptables-save does not show.
func (e *Explainer) unseenRules(family services.Family, k *snapshot) (warnings []string) {
	var tables []string
	// Where netfilter is built as modules, asking would load nf_tables.
	askNFT := k.nft || exists("/sys/module/nf_tables") || !exists("/sys/module/x_tables/initstate")
	if askNFT {
		tables = nftTables(family, func(name string) bool { return k.nft && k.rules.dump[name].Chains != nil })
	}
	if k.nft {
		tables = append(tables, legacyTables("self", family)...)
	}
	if len(tables) > 0 {
		warnings = append(warnings, "rules that this host's iptables does not show cannot be judged: "+strings.Join(tables, ", "))
	}
	if e.container == nil {
		return warnings
	}
	_ = e.container.do(func() {
		tables = legacyTables(fmt.Sprint(e.container.pid), family)
		if askNFT {
			tables = append(tables, nftTables(family, func(string) bool { return false })...)
		}
	})
	if len(tables) > 0 {
		warnings = append(warnings, "rules inside the container cannot be judged: "+strings.Join(tables, ", "))
	}
	return warnings
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func legacyTables(process string, family services.Family) (tables []string) {
	names, _ := os.ReadFile("/proc/" + process + "/net/" + [...]string{"ip", "ip6"}[family] + "_tables_names")
	for _, name := range strings.Fields(string(names)) {
		if iptables.LegacyTableInUse(family, name) {
			tables = append(tables, "legacy table "+name)
		}
	}
	return tables
}

// nftTables lists the tables that see a family's packets. shown tells those of
// the family's own that iptables-save printed.
func nftTables(family services.Family, shown func(name string) bool) (tables []string) {
	chains, _ := route.BaseChains()
	for _, c := range chains {
		name := "nftables table " + c.Table
		if (c.Family == "inet" || c.Family == [...]string{"ip", "ip6"}[family] && !shown(c.Table)) && !slices.Contains(tables, name) {
			tables = append(tables, name)
		}
	}
	return tables
}
