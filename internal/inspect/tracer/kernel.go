package tracer

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/dataplane/nftables"
	"stillproxy/internal/netfilter"
	"stillproxy/render"
	"stillproxy/services"
)

// Kernel reads each family's rules once, when they are first asked for.
type Kernel [2]func() (*Ruleset, error)

// NewKernel returns a Kernel that has read nothing yet.
func NewKernel(ctx context.Context) (k Kernel) {
	for _, family := range services.Families() {
		k[family] = sync.OnceValues(func() (*Ruleset, error) { return read(ctx, family) })
	}
	return k
}

// read goes by what the kernel holds, whatever the proxy mode: both modes' rules may be there.
func read(ctx context.Context, family services.Family) (*Ruleset, error) {
	s := &Ruleset{family: family, Program: Program(family), Tables: ListTables(family)}
	// The kernel may hold a large rule set however small the catalog is.
	tools, err := (&iptables.Runner{Rules: 100_000}).Open(ctx, family)
	if err == nil {
		s.NFT = tools.NFT()
		s.Dump, err = tools.Save(ctx)
	}
	s.Unread = err
	if err != nil && len(s.Tables.IPTables()) > 0 && (!s.Tables.Own || !errors.Is(err, exec.ErrNotFound)) {
		return nil, err
	}
	s.attachIPTables(s.Dump, s.Program, false)
	s.socket = sync.OnceValues(func() (netfilter.Socket, error) {
		socket, err := netfilter.Open()
		if err == nil {
			context.AfterFunc(ctx, socket.Close)
		}
		return socket, err
	})
	if s.Tables.Own {
		return s, s.ReadNative(ownTable(family))
	}
	return s, nil
}

func ownTable(family services.Family) string { return nftFamily(family) + " " + nftables.TableName }

func nftFamily(family services.Family) string { return [...]string{"ip", "ip6"}[family] }

// Prefetch starts to read a family's rules, so that the files can be read meanwhile.
func (k Kernel) Prefetch(family services.Family) { go func() { _, _ = k[family]() }() }

// Look is a dataplane.Look that dumps no rules a second time.
func (k Kernel) Look(family services.Family) (iptables.Dump, error) {
	s, err := k[family]()
	if err != nil {
		return nil, err
	}
	return s.Dump, nil
}

// Program names a family's iptables.
func Program(family services.Family) string { return [...]string{"iptables", "ip6tables"}[family] }

// Hooked reports whether either mode's rules see all packets.
func (s *Ruleset) Hooked() bool {
	lacksOurs := func(h hook) bool {
		return !slices.ContainsFunc(s.hooks[h], func(c *Chain) bool { return c.Role != render.RoleForeign && len(c.Rules()) > 0 })
	}
	return !slices.ContainsFunc([]hook{prerouting, output, postrouting}, lacksOurs) ||
		s.Dump != nil && !slices.ContainsFunc(s.Dump.JumpFaults(), func(f iptables.JumpFault) bool { return f.Copies == 0 && f.AheadOf == "" })
}

// HasOurs reports whether any chain is ours.
func (s *Ruleset) HasOurs() bool { return s.Tables.Own || s.Dump.HasOurs() }

// OfKubeProxy reports whether kube-proxy made the chain.
func (c *Chain) OfKubeProxy() bool { return iptables.IsKubeProxyChain(c.Name) }

// KubeProxyJumps lists the rules of this variant's base chains that lead into kube-proxy's.
// The masquerading one may be kubelet's, and translates nothing.
func (s *Ruleset) KubeProxyJumps() (jumps []*Rule) {
	for _, c := range slices.Concat(s.hooks[:]...) {
		for _, r := range c.Rules() {
			if c.Table.Program == s.Program && r.Next != nil && r.Next.OfKubeProxy() && r.Next.Name != "KUBE-POSTROUTING" && (c.NAT || c.Table.Name == "filter") {
				jumps = append(jumps, r)
			}
		}
	}
	return jumps
}

// Tables are those in a network namespace that see a family's packets.
type Tables struct {
	Legacy, NFT []string // of each iptables variant
	// AnyLegacy also counts a table with no rule, whose policy may drop.
	AnyLegacy bool
	Native    []string // of other programs, such as "inet firewalld"
	Own       bool     // that of nftables mode
	Err       error    // from listing those of nftables

	bases map[string][]netfilter.BaseChain // of the native tables and our own
}

// IPTables lists those of both variants.
func (t Tables) IPTables() []string { return slices.Concat(t.Legacy, t.NFT) }

// LegacyTableNames lists iptables-legacy's tables in the calling thread's namespace. It loads no module.
func LegacyTableNames(family services.Family) []string {
	// The file lists the tables that exist; asking for another would make it.
	file := "/net/" + nftFamily(family) + "_tables_names"
	names, _ := os.ReadFile("/proc/thread-self" + file)
	if names == nil {
		names, _ = os.ReadFile("/proc/self" + file) // before Linux 3.17
	}
	return strings.Fields(string(names))
}

// LegacyTables lists those that have rules, and reports whether there are any tables at all.
func LegacyTables(family services.Family) (inUse []string, some bool) {
	names := LegacyTableNames(family)
	isUnused := func(name string) bool { return !iptables.LegacyTableInUse(family, name) }
	return slices.DeleteFunc(names, isUnused), len(names) > 0
}

// ListTables looks at the calling thread's namespace. It loads no module.
func ListTables(family services.Family) (t Tables) {
	t.Legacy, t.AnyLegacy = LegacyTables(family)
	chains, err := netfilter.BaseChains()
	t.bases = map[string][]netfilter.BaseChain{}
	for _, c := range chains {
		list, name := &t.Native, netfilter.FamilyNames[c.Family]+" "+c.Table
		if madeByIPTables(c) {
			list, name = &t.NFT, c.Table
		}
		t.bases[name] = append(t.bases[name], c)
		if name == ownTable(family) {
			t.Own = true
		} else if c.Family != netfilter.Family(1-family) && !slices.Contains(*list, name) {
			*list = append(*list, name)
		}
	}
	t.Err = err
	return t
}

func madeByIPTables(c netfilter.BaseChain) bool {
	_, known := tablePriorities[c.Table]
	return known && (c.Family == unix.NFPROTO_IPV4 || c.Family == unix.NFPROTO_IPV6) &&
		c.Name == strings.ToUpper(c.Name) && slices.Contains(hookNames, strings.ToLower(c.Name))
}

// ReadOther reads the iptables variant that stillproxy does not use. Unless it
// holds an old set of ours, walks go through its rules from then on.
func (s *Ruleset) ReadOther(ctx context.Context) (*Ruleset, error) {
	other := &Ruleset{family: s.family, Program: s.Program + "-nft", NFT: !s.NFT}
	if s.NFT {
		other.Program = s.Program + "-legacy"
	}
	text, err := netfilter.Output(ctx, time.Minute, other.Program+"-save")
	if err == nil {
		other.Dump, err = iptables.ParseDump(text)
	}
	other.attachIPTables(other.Dump, other.Program, true)
	if !other.HasOurs() {
		s.attachIPTables(other.Dump, other.Program, true)
	}
	return other, err
}
