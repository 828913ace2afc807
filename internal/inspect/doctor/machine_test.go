package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane"
	"stillproxy/internal/inspect/tracer"
	"stillproxy/internal/source"
	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

// These checks are about the whole machine, which no test may change. They get
// a made-up root directory, and their fixes are read, not run.

const sticky = `[services.web]
cluster_ip = "172.21.1.1"
ports = "5000/sctp"
session_affinity = "ClientIP"
endpoints = ["172.20.0.2", "172.20.0.3"]
`

type files map[string]string

func examOn(t *testing.T, machine files) *exam {
	root := fstest.MapFS{}
	for name, text := range machine {
		root[name] = &fstest.MapFile{Data: []byte(text)}
	}
	parsed, document, problems := config.Parse(config.DefaultPath, []byte(sticky), nil)
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	e := &exam{machine: root, served: []services.Family{services.IPv4}}
	e.Input = dataplane.Input{Settings: parsed, Catalog: services.NewCatalog(document.Services, services.Cluster{})}
	e.Options.ConfigPath = config.DefaultPath
	var err error
	host, err := dataplane.Survey(e.Input)
	if e.host = tracer.NewHost(host); err != nil {
		t.Fatal(err)
	}
	return e
}

// said returns the findings so far, and forgets them.
func (e *exam) said() (text string) {
	for _, f := range e.report.Findings {
		text += f.Cause + " => " + f.Fix + "\n"
	}
	e.report.Findings = nil
	return text
}

func expectSaid(t *testing.T, e *exam, parts ...string) {
	t.Helper()
	said := e.said()
	if len(parts) == 0 && said != "" {
		t.Errorf("want no finding, got %s", said)
	}
	for _, part := range parts {
		if !strings.Contains(said, part) {
			t.Errorf("want %q in %q", part, said)
		}
	}
}

func TestConntrackTableNearlyFull(t *testing.T) {
	for _, c := range []struct {
		limit string
		want  []string
	}{
		{"65536\n", []string{"holds 60000 of 65536", "=> sysctl -w net.netfilter.nf_conntrack_max=131072"}},
		{"131072\n", nil},
		{"0\n", nil},
	} {
		e := examOn(t, files{"proc/sys/net/netfilter/nf_conntrack_count": "60000\n", "proc/sys/net/netfilter/nf_conntrack_max": c.limit})
		checkConntrack(e)
		expectSaid(t, e, c.want...)
	}
}

const release = "6.12.0-55.el10.x86_64"

func kernelWith(modules string) files {
	var list string
	for _, name := range strings.Fields(modules) {
		list += "kernel/net/netfilter/" + name + ".ko.xz:\n"
	}
	return files{
		"proc/modules": "", "proc/sys/kernel/osrelease": release + "\n", "sys/module/nf_conntrack/refcnt": "1",
		"lib/modules/" + release + "/modules.builtin": "kernel/net/netfilter/xt_tcpudp.ko\n",
		"lib/modules/" + release + "/modules.dep":     list,
	}
}

func TestMissingModules(t *testing.T) {
	const base = "nf_nat nf_conntrack_netlink xt_nat xt_mark xt_connmark xt_conntrack xt_addrtype xt_comment ipt_REJECT ipt_MASQUERADE "
	const extra = "xt_recent xt_sctp xt_statistic br_netfilter"
	t.Setenv("PATH", t.TempDir())
	if err := os.Symlink("/bin/true", filepath.Join(os.Getenv("PATH"), "dnf")); err != nil {
		t.Fatal(err)
	}

	e := examOn(t, kernelWith(base))
	checkModules(e)
	expectSaid(t, e, "cannot load xt_recent, xt_sctp, xt_statistic, which", "=> dnf install -y kernel-modules-extra-"+release)
	e.foundNoBridgeNetfilter("docker0")
	expectSaid(t, e, "=> dnf install")

	e = examOn(t, kernelWith(base+extra))
	checkModules(e)
	expectSaid(t, e)
	e.foundNoBridgeNetfilter("docker0")
	expectSaid(t, e, "=> modprobe br_netfilter && ")

	locked := kernelWith(base + extra)
	locked["proc/sys/kernel/modules_disabled"] = "1\n"
	e = examOn(t, locked)
	checkModules(e)
	expectSaid(t, e, "xt_nat", "modules_disabled")

	e = examOn(t, files{}) // all is built in
	checkModules(e)
	expectSaid(t, e)
}

func TestNFTablesModeNeedsOnlyItsOwnModules(t *testing.T) {
	e := examOn(t, kernelWith("nf_nat nf_conntrack_netlink nf_tables nft_chain_nat nft_nat nft_masq nft_ct nft_fib_ipv4 nft_reject_ipv4"))
	e.Settings.ProxyMode = config.NFTables
	checkModules(e)
	expectSaid(t, e, "cannot load nft_numgen, which")
}

func TestIPIPAndGREPeersAreFound(t *testing.T) {
	e, addr := examOn(t, nil), netip.MustParseAddr
	e.host.SetPodRanges([]netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")})
	e.host.MainRoutes = func() []route.Route {
		return []route.Route{
			{Range: netip.MustParsePrefix("10.244.1.0/24"), Via: addr("192.0.2.1"), Device: "tunl0"},
			{Range: netip.MustParsePrefix("10.244.2.0/24"), Via: addr("10.244.2.1"), Device: "gre1"},
		}
	}
	e.host.Links = route.Links{
		{LinkAttrs: netlink.LinkAttrs{Name: "tunl0"}, Details: &netlink.Iptun{}},
		{LinkAttrs: netlink.LinkAttrs{Name: "gre1"}, Details: &netlink.Gretun{Remote: addr("192.0.2.2").AsSlice()}},
		{LinkAttrs: netlink.LinkAttrs{Name: "unused"}, Details: &netlink.Gretun{Remote: addr("192.0.2.3").AsSlice()}},
	}
	want := []tunnel{{link: "tunl0", peer: addr("192.0.2.1"), carrier: unix.IPPROTO_IPIP}, {link: "gre1", peer: addr("192.0.2.2"), carrier: unix.IPPROTO_GRE}}
	if got := e.tunnels(); !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
}

func TestNFTablesIsNotAskedUnlessItRuns(t *testing.T) {
	machine := kernelWith("nf_tables")
	if examOn(t, machine).modules().present("nf_tables") {
		t.Error("a module on disk counts as running")
	}
	machine["sys/module/nf_tables/refcnt"] = "1"
	if !examOn(t, machine).modules().present("nf_tables") {
		t.Error("a loaded module does not count as running")
	}
}

func TestAffinityListNearlyFull(t *testing.T) {
	e := examOn(t, nil)
	var now, tick unix.Timespec
	if err := errors.Join(unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &now), unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &tick)); err != nil {
		t.Fatal(err)
	}
	var clients []byte
	for i := range 90 {
		clients = fmt.Appendf(clients, "src=10.0.0.%d ttl: 64 last_seen: %d oldest_pkt: 1 %[2]d\n", i, uint32((now.Nano()-300e9)/tick.Nano()))
	}
	_, list, _ := strings.Cut(string(render.New(e.host.Plan(services.IPv4, e.Input), render.Options{}).Rules().Text()), "--set --name ")
	for limit, want := range map[string][]string{"100": {"has 90 clients", "=> echo 'options xt_recent ip_list_tot=10000' > /etc/modprobe.d/"}, "10000": nil} {
		machine := kernelWith("xt_recent")
		machine["sys/module/xt_recent/parameters/ip_list_tot"] = limit
		machine["proc/net/xt_recent/"+strings.Fields(list)[0]] = string(clients)
		e = examOn(t, machine)
		checkAffinity(e)
		expectSaid(t, e, want...)
	}
}

func TestSettingIsEditedOnlyWhereThatIsSafe(t *testing.T) {
	for text, runnable := range map[string]bool{
		"":                                    true,
		"# a note\r\nbridge = \"none\"\r\n":   true,
		"[dns]\nttl = 5":                      true,
		"\ufeffwatch = true\n":                false,
		"bridge = \"\"\"\nnone\"\"\"\n":       false,
		"\"bridge\" = \"none\"\nwatch = true": false,
	} {
		e := examOn(t, nil)
		path := filepath.Join(t.TempDir(), "it's $here.toml")
		e.Options.ConfigPath = path
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
		c := e.set("bridge", `"cni7"`)
		if c.runnable != runnable {
			t.Errorf("%q: the fix is %+v", text, c)
		}
		if edit, syncs := strings.CutSuffix(c.text, " && "+e.sync()); syncs {
			if output, err := exec.Command("sh", "-c", edit).CombinedOutput(); err != nil {
				t.Fatalf("%s: %v: %s", edit, err, output)
			}
			edited, _ := os.ReadFile(path)
			if parsed, _, problems := config.Parse(path, edited, nil); len(problems) > 0 || parsed.Bridge != "cni7" {
				t.Errorf("%q became %q: %v", text, edited, problems)
			}
		}
	}
}

func TestNoFixWritesAnInvalidSetting(t *testing.T) {
	e := examOn(t, nil)
	e.Options.ConfigPath = filepath.Join(t.TempDir(), "missing.toml")
	for _, value := range []string{`"rack 1"`, `"a\nb"`} {
		if c := e.set("node_name", value); c.runnable {
			t.Errorf("the fix is %s", c.text)
		}
	}
}

func TestOnlyAContainersOwnResolvConfIsRewritten(t *testing.T) {
	root := t.TempDir()
	at := func(name string) string { return filepath.Join(root, "etc", name) }
	if err := errors.Join(os.Mkdir(at(""), 0o755), os.WriteFile(at("resolv.conf"), nil, 0o644),
		os.WriteFile(at("container"), nil, 0o644), os.Symlink(at("container"), at("link"))); err != nil {
		t.Fatal(err)
	}
	e := examOn(t, nil)
	e.machine, e.Settings.DNS.Addresses = os.DirFS(root), []netip.Addr{netip.MustParseAddr("172.21.0.10")}
	for name, runnable := range map[string]bool{"container": true, "resolv.conf": false, "link": false} {
		e.ResolvConf = at(name)
		if c := e.resolverFix(func(netip.Addr) error { return nil }); c.runnable != runnable || !strings.Contains(c.text, "172.21.0.10") {
			t.Errorf("%s: the fix is %+v", name, c)
		}
	}
}

func TestHostWithNoFilesIsToldSo(t *testing.T) {
	e := examOn(t, nil)
	e.Sources = &source.Result{Nothing: true}
	checkRules(e)
	if notes := e.report.Notes; len(notes) != 1 || !strings.Contains(notes[0].Cause, "no settings file and no source") {
		t.Errorf("got %+v", notes)
	}
}

func TestFirewalldIsToldOfABridgeOutsideThePodRange(t *testing.T) {
	e := examOn(t, nil)
	e.host.PodRanges = []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16")}
	e.host.Locality.BridgeSubnets = []netip.Prefix{netip.MustParsePrefix("172.17.0.0/16")}
	e.host = tracer.NewHost(e.host.Host)
	e.host.SetPodRanges(slices.Concat(e.host.PodRanges, e.host.Locality.BridgeSubnets))
	c := e.firewalldFix(stop{leg: &leg{Walk: tracer.Walk{Client: &tracer.Client{Source: netip.MustParseAddr("172.17.0.2"), Link: "docker0"}}}})
	if !strings.Contains(c.text, "--add-source=10.244.0.0/16 --add-source=172.17.0.0/16 ") {
		t.Errorf("the fix is %s", c.text)
	}
}

func TestCentOS7IsNeverToldToInstallModulesExtra(t *testing.T) {
	machine := files{
		"proc/modules": "", "proc/sys/kernel/osrelease": "3.10.0-1160.el7.x86_64\n",
		"lib/modules/3.10.0-1160.el7.x86_64/modules.dep": "",
	}
	e := examOn(t, machine)
	checkModules(e)
	expectSaid(t, e, "=> reinstall the package of kernel 3.10.0-1160")

	e.Settings.ProxyMode = config.NFTables
	checkModules(e)
	expectSaid(t, e, `needs Linux 5.10 or later, and this is 3.10.0-1160.el7.x86_64: set proxy_mode = "iptables"`)
}
