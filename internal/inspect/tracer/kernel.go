package tracer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"stillproxy/internal/dataplane"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

// Kernel reads each family's rules once, when they are first asked for.
type Kernel [2]func() (*Ruleset, error)

// NewKernel returns a Kernel that has read nothing yet.
func NewKernel(ctx context.Context) (k Kernel) {
	for _, family := range services.Families() {
		k[family] = sync.OnceValues(func() (*Ruleset, error) {
			// The kernel may hold a large rule set however small the catalog is.
			tools, err := (&iptables.Runner{Rules: 100_000}).Open(ctx, family)
			if err != nil {
				return nil, err
			}
			dump, err := tools.Save(ctx)
			if err != nil {
				return nil, err
			}
			s := &Ruleset{family: family, saved: saved{Program(family), tools.NFT(), dump, tools.RandomFully()}}
			s.attachIPTables(dump, s.Program, false)
			return s, nil
		})
	}
	return k
}

// Prefetch starts to read a family's rules, so that the files can be read meanwhile.
func (k Kernel) Prefetch(family services.Family) { go func() { _, _ = k[family]() }() }

// Program names a family's iptables.
func Program(family services.Family) string { return [...]string{"iptables", "ip6tables"}[family] }

// saved is what one iptables variant holds.
type saved struct {
	Program     string
	NFT         bool
	dump        iptables.Dump
	randomFully bool
}

// Hooked reports whether every jump into our chains is there.
func (s *saved) Hooked() bool {
	return s.dump != nil && !slices.ContainsFunc(s.dump.JumpFaults(), func(f iptables.JumpFault) bool { return f.Copies == 0 })
}

// HasOurs reports whether any chain is ours.
func (s *saved) HasOurs() bool {
	return slices.ContainsFunc(render.Jumps(), func(j render.Jump) bool {
		_, exists := s.dump[j.Table.String()].Chains[j.To]
		return exists
	})
}

// Count returns the number of rules.
func (s *saved) Count() (n int) {
	for _, table := range s.dump {
		for _, text := range table.Chains {
			n += strings.Count(text, "\n")
		}
	}
	return n
}

// Holds reports whether a sync would leave our rules as they are.
func (s *Ruleset) Holds(in dataplane.Input, site *dataplane.Site) bool {
	if !in.Needs(s.family) && !s.HasOurs() {
		return true
	}
	want := s.dump.WithPinned(iptables.Render(site.Plan(s.family, in), s.randomFully, nil).Rules)
	return want.Since(s.dump.Ours()).Size()+len(s.dump.JumpFaults()) == 0
}

// NewExtensions lists the matches and targets that a sync would be the first to use.
func (s *Ruleset) NewExtensions(family services.Family, in dataplane.Input, site *dataplane.Site) []string {
	names := extensionsOf(iptables.Render(site.Plan(family, in), false, nil).Rules)
	if s != nil {
		for name := range extensionsOf(s.dump.Ours()) {
			delete(names, name)
		}
	}
	return slices.Collect(maps.Keys(names))
}

func extensionsOf(rules render.RuleSet) map[string]bool {
	names := map[string]bool{}
	for _, chains := range rules {
		for _, text := range chains {
			var flag string
			for word := range strings.FieldsSeq(text) {
				if flag == "-m" || flag == "-j" && !strings.HasPrefix(word, render.ChainPrefix) {
					names[word] = true
				}
				flag = word
			}
		}
	}
	return names
}

// OfKubeProxy reports whether kube-proxy made the chain.
func (c *Chain) OfKubeProxy() bool { return iptables.IsKubeProxyChain(c.Name) }

// KubeProxyJumps lists the rules of base chains that lead into kube-proxy's. The
// masquerading one may be kubelet's, and translates nothing.
func (s *Ruleset) KubeProxyJumps() (jumps []*Rule) {
	for _, c := range slices.Concat(s.hooks[:]...) {
		for _, r := range c.Rules() {
			if r.Next != nil && r.Next.OfKubeProxy() && r.Next.Name != "KUBE-POSTROUTING" && (c.NAT || c.Table.Name == "filter") {
				jumps = append(jumps, r)
			}
		}
	}
	return jumps
}

// ServicePort is a port of a service at one of its cluster IPs.
type ServicePort struct {
	Target
	Label string
	Last  uint16
}

// PortsOf finds a service by the comments of its rules.
func (s *Ruleset) PortsOf(name services.Name) (ports []ServicePort) {
	nat := s.dump["nat"]
	for chain, body := range nat.Chains {
		if role, _ := render.RoleOf(chain); role != render.RoleDispatch || !strings.Contains(body, name.String()) {
			continue
		}
		for _, text := range nat.Rules(chain) {
			clauses, all := clausesOf(text), clause{}
			for _, c := range clauses {
				all.options = append(all.options, c.options...)
			}
			service, label, _ := strings.Cut(all.get("--comment"), ":")
			role, _ := render.RoleOf(clauses[len(clauses)-1].name)
			first, last, _ := strings.Cut(all.get("--dport")+all.get("--dports"), ":")
			prefix, _ := netip.ParsePrefix(all.get("-d"))
			protocol, _ := services.ParseProtocol(all.get("-p"))
			if service == name.String() && (role == render.RolePick || role == render.RolePickLocal) && prefix.IsValid() {
				to := netip.AddrPortFrom(prefix.Addr(), uint16(number(first)))
				ports = append(ports, ServicePort{Target{to, protocol}, label, uint16(number(cmp.Or(last, first)))})
			}
		}
	}
	slices.SortFunc(ports, func(a, b ServicePort) int { return cmp.Or(a.To.Compare(b.To), cmp.Compare(a.Protocol, b.Protocol)) })
	return ports
}

// Tables are those in a network namespace that see a family's packets.
type Tables struct {
	Legacy, NFT []string // of each iptables variant
	// AnyLegacy also counts a table with no rule, whose policy may drop.
	AnyLegacy bool
	Native    []string // of other programs, such as "inet firewalld"
}

// ListTables looks at the calling thread's namespace. It loads no module.
func ListTables(family services.Family) (t Tables, err error) {
	own := [...]string{"ip", "ip6"}[family]
	// The file lists the tables that exist; asking for another would make it.
	names, _ := os.ReadFile("/proc/thread-self/net/" + own + "_tables_names")
	if names == nil {
		names, _ = os.ReadFile("/proc/self/net/" + own + "_tables_names") // before Linux 3.17
	}
	t.AnyLegacy = len(names) > 0
	t.Legacy = slices.DeleteFunc(strings.Fields(string(names)), func(name string) bool { return !iptables.LegacyTableInUse(family, name) })
	// Where netfilter is built as modules, asking would load nf_tables.
	if _, absent := os.Stat("/sys/module/nf_tables"); absent != nil {
		if _, err := os.Stat("/sys/module/x_tables/initstate"); err == nil {
			return t, nil
		}
	}
	chains, err := route.BaseChains()
	for _, c := range chains {
		list, name := &t.Native, c.Family+" "+c.Table
		if madeByIPTables(name, c.Name) {
			list, name = &t.NFT, c.Table
		}
		if c.Family != [...]string{"ip6", "ip"}[family] && c.Table != "stillproxy" && !slices.Contains(*list, name) {
			*list = append(*list, name)
		}
	}
	return t, err
}

func madeByIPTables(table, chain string) bool {
	family, name, _ := strings.Cut(table, " ")
	_, known := tablePriorities[name]
	return (family == "ip" || family == "ip6") && known && chain == strings.ToUpper(chain) && slices.Contains(hookNames, strings.ToLower(chain))
}

// ReadOther reads the iptables variant that stillproxy does not use. Unless it
// holds an old set of ours, walks go through its rules from then on.
func (s *Ruleset) ReadOther(ctx context.Context) (*Ruleset, error) {
	other := &Ruleset{family: s.family, saved: saved{Program: s.Program + "-nft", NFT: !s.NFT}}
	if s.NFT {
		other.Program = s.Program + "-legacy"
	}
	text, err := run(ctx, other.Program+"-save")
	if err == nil {
		other.dump, err = iptables.ParseDump(text)
	}
	if other.attachIPTables(other.dump, other.Program, true); !other.HasOurs() {
		s.attachIPTables(other.dump, other.Program, true)
	}
	return other, err
}

var plainName = regexp.MustCompile(`^[\w./ -]+$`)

// ReadNative makes walks go through another program's nftables table.
func (s *Ruleset) ReadNative(ctx context.Context, table string) error {
	// nft joins its arguments into a script, in which an odd name would be a command.
	if !plainName.MatchString(table) {
		return errors.New("its name is not one that nft takes")
	}
	listing, err := run(ctx, "nft", "-j", "list table "+table)
	if err != nil {
		return err
	}
	return s.attachNative(table, listing)
}

func run(ctx context.Context, program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	var complaint bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stderr, cmd.WaitDelay = &complaint, time.Second
	text, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s failed: %w %.300s", program, err, strings.Join(strings.Fields(complaint.String()), " "))
	}
	return text, nil
}
