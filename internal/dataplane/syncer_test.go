package dataplane

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/config"
	"stillproxy/internal/dataplane/backend"
	"stillproxy/internal/dataplane/iptables"
	"stillproxy/internal/testing/fixtures"
	"stillproxy/internal/testing/fixtures/churn"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/render"
	"stillproxy/route"
	"stillproxy/services"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func shell(t *testing.T, script string) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
}

func input(t *testing.T, extra string) Input {
	t.Helper()
	parsed, _, problems := config.Parse(t.TempDir()+"/stillproxy.toml", []byte(lab.Ranges+"node_name = 'node-a'\nflannel_env = 'none'\n"+extra), nil)
	if len(problems) > 0 {
		t.Fatal(problems)
	}
	return Input{Settings: parsed, ServiceRanges: parsed.ServiceCIDRs, DNSPort: 10053}
}

func addBridge(t *testing.T) {
	labtest.NeedTools(t, "ip")
	shell(t, `ip link add docker0 up type bridge
		ip address add 172.20.10.65/26 dev docker0
		ip address add fd00:20:64::65/64 dev docker0 nodad`)
}

// expectFreshRender also proves that we spell every rule as iptables-save does.
func expectFreshRender(t *testing.T, in Input) {
	t.Helper()
	host, err := Survey(in)
	labtest.Check(t, err)
	for _, family := range services.Families() {
		tools, err := new(iptables.Runner).Open(t.Context(), family)
		labtest.Check(t, err)
		dump, err := tools.Save(t.Context())
		labtest.Check(t, err)
		want := render.New(host.Plan(family, in), render.Options{}).Rules()
		if !reflect.DeepEqual(dump.Ours(), want) || len(dump.JumpFaults()) > 0 {
			t.Fatalf("the kernel has\n%s\nwhere a fresh render has\n%s\njump faults: %v", dump.Ours().Text(), want.Text(), dump.JumpFaults())
		}
	}
}

// settle syncs until what was read back has been used, and sums up the writes.
func settle(t *testing.T, syncer *Syncer, in Input, depth Depth) (total Outcome) {
	t.Helper()
	labtest.Eventually(t, func() error {
		out, err := syncer.Sync(t.Context(), in, depth)
		labtest.Check(t, err)
		total.Chains, total.Jumps, total.Repaired = total.Chains+out.Chains, total.Jumps+out.Jumps, total.Repaired+out.Repaired
		if total.Read, depth = total.Read || out.Read, Trust; syncer.Checking() {
			return errors.New("the rules are still being read")
		}
		return nil
	})
	return total
}

func TestPartialUpdatesLeaveWhatOneFullApplyWould(t *testing.T) {
	labtest.Inside(t, lab.Variants, func(t *testing.T, _ lab.Backend) {
		addBridge(t)
		variants := []Input{
			input(t, ""),
			input(t, "masquerade_all = true\nmasquerade_bit = 31\nprotected_ports = [22, 2222]"),
			input(t, "nodeport_addresses = ['10.62.66.0/24']\n[dns]\naddress = ['172.21.0.10', 'fd00:21::a']"),
		}
		r := rand.New(rand.NewPCG(1, 4))
		world, in := churn.NewWorld(r, 80), variants[0]
		syncer := NewSyncer(Linux(backend.Hooks{}), nil)
		defer syncer.Close()
		for step := range 40 {
			if r.IntN(6) == 0 {
				in = variants[r.IntN(len(variants))]
			}
			in.Catalog = world.Step()
			out, err := syncer.Sync(t.Context(), in, Trust)
			labtest.Check(t, err)
			if step > 0 && out.Read {
				t.Fatalf("step %d read the rules back", step)
			}
			if step%3 == 0 {
				expectFreshRender(t, in)
			}
		}
		restarted := NewSyncer(Linux(backend.Hooks{}), nil)
		defer restarted.Close()
		out, err := restarted.Sync(t.Context(), in, Check)
		if err != nil || out.Chains+out.Jumps+len(out.Added)+len(out.Removed)+len(out.Switched) > 0 {
			t.Errorf("a start with nothing changed did %+v, %v", out, err)
		}
	})
}

func TestOwnWritesAreToldFromOthers(t *testing.T) {
	labtest.Inside(t, lab.Variants, func(t *testing.T, _ lab.Backend) {
		addBridge(t)
		world, in := churn.NewWorld(rand.New(rand.NewPCG(2, 4)), 30), input(t, "")
		syncer := NewSyncer(Linux(backend.Hooks{}), nil)
		defer syncer.Close()
		sync := func(depth Depth) Outcome {
			return settle(t, syncer, in, depth)
		}
		for step := range 10 {
			in.Catalog = world.Step()
			if sync(Trust); syncer.Touched() {
				t.Fatalf("step %d: our own write looks like someone else's", step)
			}
		}
		// A write of ours right after theirs must not hide it.
		shell(t, "ip6tables -t nat -F STILL-MASQ")
		in.Catalog = world.Step()
		if sync(Trust); !syncer.Touched() {
			t.Fatal("a flushed chain went unnoticed")
		}
		if out := sync(Check); out.Repaired != 1 || out.Chains != 1 || syncer.Touched() {
			t.Errorf("the repair did %+v", out)
		}
		shell(t, "iptables -A INPUT -s 192.0.2.1 -j ACCEPT")
		if out := sync(Check); out.Repaired > 0 || out.Chains+out.Jumps > 0 || syncer.Touched() {
			t.Errorf("a harmless rule of someone else's led to %+v", out)
		}
		expectFreshRender(t, in)
	})
}

func TestChainThatAnotherRulePointsAtDoesNotBlockChanges(t *testing.T) {
	labtest.Inside(t, lab.Variants, func(t *testing.T, _ lab.Backend) {
		addBridge(t)
		shell(t, "iptables -t nat -N STILL-SVC-OLD; iptables -t nat -A STILL-SVC-OLD -j ACCEPT; iptables -t nat -A OUTPUT -d 192.0.2.1 -j STILL-SVC-OLD")
		syncer := NewSyncer(Linux(backend.Hooks{}), nil)
		defer syncer.Close()
		_, err := syncer.Sync(t.Context(), input(t, ""), Check)
		labtest.Check(t, err)
		removal, err := Cleanup(t.Context())
		if err != nil || len(removal.Left) != 1 || removal.Left[0] != "STILL-SVC-OLD" {
			t.Errorf("cleanup left %v, %v", removal.Left, err)
		}
		shell(t, `iptables -t nat -C OUTPUT -d 192.0.2.1 -j STILL-SVC-OLD; test "$(iptables-save | grep -c STILL)" = 2`)
	})
}

// breakTool makes a program fail until fix is called.
func breakTool(t *testing.T, name string) (fix func()) {
	t.Helper()
	dir := t.TempDir()
	labtest.Check(t, lab.WriteProgram(filepath.Join(dir, name), []byte("#!/bin/sh\nexit 4\n")))
	// The test has this process to itself, but counts as parallel, which t.Setenv refuses.
	labtest.Check(t, os.Setenv("PATH", dir+":"+os.Getenv("PATH")))
	return func() { labtest.Check(t, os.Remove(filepath.Join(dir, name))) }
}

func TestLeftoversGoThoughTheFirstLookFails(t *testing.T) {
	labtest.Inside(t, lab.Variants, func(t *testing.T, _ lab.Backend) {
		addBridge(t)
		shell(t, "ip6tables -t nat -N STILL-SVC-OLD")
		in := input(t, "")
		in.ServiceRanges = services.IPv4.Ranges(in.ServiceRanges)
		syncer := NewSyncer(Linux(backend.Hooks{}), nil)
		defer syncer.Close()
		fix := breakTool(t, "ip6tables-save")
		_, err := syncer.Sync(t.Context(), in, Check)
		labtest.Check(t, err)
		fix()
		_, err = syncer.Sync(t.Context(), in, Check)
		labtest.Check(t, err)
		expectFreshRender(t, in)
	})
}

func TestRouteStaysWithTheOldRules(t *testing.T) {
	labtest.Inside(t, lab.Variants, func(t *testing.T, _ lab.Backend) {
		addBridge(t)
		expectRoute := func(want string) {
			t.Helper()
			shell(t, fmt.Sprintf(`test "$(ip route show proto %d | cut -d' ' -f1)" = %s`, route.Protocol, want))
		}
		in := input(t, "")
		syncer := NewSyncer(Linux(backend.Hooks{}), nil)
		defer syncer.Close()
		_, err := syncer.Sync(t.Context(), in, Check)
		labtest.Check(t, err)
		fix := breakTool(t, "iptables-restore")
		in.ServiceRanges = []netip.Prefix{netip.MustParsePrefix("172.22.0.0/16")}
		if _, err = syncer.Sync(t.Context(), in, Trust); err == nil {
			t.Fatal("the write did not fail")
		}
		expectRoute("172.21.0.0/16")
		fix()
		_, err = syncer.Sync(t.Context(), in, Check)
		labtest.Check(t, err)
		expectRoute("172.22.0.0/16")
	})
}

func TestServicesWithoutARangeGetAWarning(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, variant lab.Backend) {
		host := labtest.NewHost(t, variant)
		labtest.Check(t, host.WriteSettings("[services.web]\ncluster_ip = '172.21.0.2'\nports = 80"))
		if r := host.Stillproxy("apply"); r.Code != 0 || !strings.Contains(r.Stderr, "no IPv4 service range") || strings.Contains(r.Stderr, "IPv6") {
			t.Errorf("status %d, %q", r.Code, r.Stderr)
		}
	})
}

func TestStaleExportIsStillApplied(t *testing.T) {
	labtest.EachBackend(t, func(t *testing.T, variant lab.Backend) {
		host := labtest.NewHost(t, variant)
		labtest.Check(t, host.WriteSettings("stale_after = '1m'"), host.CopySource(fixtures.Path("etcd2/kubernetes-1.1.json")))
		labtest.Shell(t, host, "touch -d yesterday "+host.SourceDir()+"/*")
		if r := host.Stillproxy("apply"); r.Code != 0 || !strings.Contains(r.Stderr, "the export is stale") {
			t.Errorf("status %d, %q", r.Code, r.Stderr)
		}
		labtest.Shell(t, host, "{ iptables-save; nft list ruleset; } | grep default/nc-service")
	})
}

func TestPeriodicCheckReadsOnlyWhatMayDiffer(t *testing.T) {
	labtest.Inside(t, lab.Variants, func(t *testing.T, _ lab.Backend) {
		addBridge(t)
		syncer, in := NewSyncer(Linux(backend.Hooks{}), nil), input(t, "")
		defer syncer.Close()
		check := func() Outcome {
			return settle(t, syncer, in, Check)
		}
		for _, tool := range []string{"iptables", "ip6tables"} {
			check()
			check()
			// These move the counters of both families.
			for _, address := range []string{"172.21.0.1:80", "[fd00:21::1]:80"} {
				if _, err := net.DialTimeout("tcp", address, time.Second); err == nil {
					t.Fatalf("%s answers", address)
				}
			}
			if check().Read {
				t.Error("the rules were read though nobody wrote")
			}
			shell(t, tool+" -t nat -R STILL-MASQ 2 -j MARK --set-xmark 0x1/0x1")
			if out := check(); out.Repaired != 1 {
				t.Errorf("%s: a rule replaced by one of the same size led to %+v", tool, out)
			}
		}
	})
}
