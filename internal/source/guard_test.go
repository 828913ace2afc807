package source

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// hundred has ten files of ten services.
func hundred(t *testing.T, settings string) *world {
	t.Helper()
	w := newWorld(t, settings)
	for i := range 10 {
		w.edit(fmt.Sprintf("%d.toml", i), toml(many(10*i+1, 10*i+10, ">1")))
	}
	return w
}

func (w *world) deleteFiles(first, last int) {
	for i := first; i <= last; i++ {
		w.edit(fmt.Sprintf("%d.toml", i), "")
		w.pass(200 * time.Millisecond)
	}
}

func (w *world) holds(want bool) {
	w.t.Helper()
	if w.held() != want {
		w.t.Fatalf("held is %v; problems: %v", w.held(), w.allProblems())
	}
}

func TestGuardNeedsMoreThanTheShareAndMoreThanTen(t *testing.T) {
	for _, c := range []struct {
		settings   string
		from, left int
		held       bool
	}{
		{"", 10, 0, false}, {"", 11, 0, true}, {"", 100, 50, false}, {"", 100, 49, true},
		{"max_removal = 1", 100, 0, false}, {"max_removal = 0.1", 200, 179, true}, {"max_removal = 0", 200, 190, false},
	} {
		for _, write := range []struct {
			name string
			text func(string) string
		}{{"a.toml", toml}, {"a.json", exported}} {
			for _, rest := range []string{"", many(c.left+1, c.from, "")} {
				w := newWorld(t, c.settings, write.name, write.text(many(1, c.from, ">1")))
				before := w.Catalog.Revision()
				w.edit(write.name, write.text(many(1, c.left, ">1")+" "+rest))
				w.pass(time.Hour)
				// A node may not lose all its services, nor an export all its endpoints, however small.
				held := c.held || (write.name == "a.json" || rest == "") && c.left == 0 && c.settings == ""
				if w.held() != held || (w.Catalog.Revision() == before) != held {
					t.Errorf("%+v in %s, emptied %v: held is %v, with %d services", c, write.name, rest != "", w.held(), len(w.Catalog.Services()))
				}
			}
		}
	}
}

func TestGuardBlocksFilesDeletedOneByOne(t *testing.T) {
	w := hundred(t, "")
	w.deleteFiles(0, 9)
	w.pass(time.Hour)
	w.counts(100)
	w.problems("100 of 100 services*reload --force")

	// Neither more services, nor a reload, nor a restart lets go.
	w.edit("more.toml", toml(many(101, 250, ">1")))
	w.reload(false)
	w.restart(t.TempDir(), nil)
	w.counts(250)
	w.holds(true)

	w.reload(true)
	w.counts(150)
	w.problems()
	w.holds(false)
}

func TestGuardBlocksFilesEmptiedOneByOne(t *testing.T) {
	for name, rest := range map[string]func(i int) string{
		"of endpoints": func(i int) string { return many(10*i+1, 10*i+10, "") },
		"of services":  func(int) string { return "" },
	} {
		t.Run(name, func(t *testing.T) {
			w := hundred(t, "")
			for i := range 10 {
				w.edit(fmt.Sprintf("%d.toml", i), toml(rest(i)))
				w.pass(200 * time.Millisecond)
			}
			w.pass(time.Hour)
			w.serves(many(1, 100, ">1"))
			w.restart(t.TempDir(), nil)
			w.serves(many(1, 100, ">1"))
			w.problems("100 of 100")
			w.reload(true)
			w.counts(10 * len(strings.Fields(rest(0))))
			w.problems()
		})
	}
}

func TestStreamOfRemovalsStarvesNone(t *testing.T) {
	w := hundred(t, "")
	for i := 1; i <= 20; i++ {
		w.edit("0.toml", toml(many(2+i, 10, ">1")), "1.toml", toml(many(max(11, 2+i), 20, ">1")))
		w.pass(200 * time.Millisecond)
	}
	if first := w.Catalog.Services()[0].Name.Name; first == "s001" {
		t.Error("the first removal still waits after 4 s")
	}
}

func TestPuttingFilesBackOneByOneTakesNothingDown(t *testing.T) {
	for name, without := range map[string]string{"deleted": "", "emptied": toml("")} {
		t.Run(name, func(t *testing.T) {
			w := hundred(t, "")
			for i := range 10 {
				w.edit(fmt.Sprintf("%d.toml", i), without)
			}
			for i := range 10 {
				w.pass(time.Minute)
				if i == 7 {
					w.restart(t.TempDir(), nil)
				}
				w.counts(100)
				w.holds(true)
				// The last comes back one service short, which is a change of its own.
				w.edit(fmt.Sprintf("%d.toml", i), toml(many(10*i+1, min(99, 10*i+10), ">2")))
			}
			w.pass(time.Minute)
			w.serves(many(1, 99, ">2"))
			w.problems()
		})
	}
}

func TestNextGoodExportEndsABlock(t *testing.T) {
	w := newWorld(t, "", "a.json", exported(many(1, 20, ">1")))
	w.edit("a.json", exported(""))
	w.pass(time.Minute)
	w.holds(true)
	w.edit("a.json", exported(many(1, 19, ">2")))
	w.pass(time.Minute)
	w.serves(many(1, 19, ">2"))

	w.edit("a.json", "")
	w.pass(time.Minute)
	w.holds(true)
	w.edit("tuesday.json", exported(many(1, 18, ">3")))
	w.pass(time.Minute)
	w.serves(many(1, 18, ">3"))
	w.problems()
}

func TestDirectoryFilledAgainEndsABlock(t *testing.T) {
	w := hundred(t, "")
	w.deleteFiles(0, 5)
	w.holds(true)
	w.edit("9.toml", toml(many(91, 100, ">2")))
	if got := w.Catalog.Services()[99].Endpoints[0].String(); got != "10.0.0.2" {
		t.Errorf("a change in another file waits: the endpoint is %s", got)
	}
	w.edit("renamed.toml", toml(many(1, 50, ">1")))
	w.counts(100)
	w.pass(time.Second)
	w.counts(90)
	w.problems()
}

func TestGuardBlocksWhatCameWhileTheDaemonWasDown(t *testing.T) {
	w := hundred(t, "")
	w.restart(t.TempDir(), func() {
		for i := range 6 {
			w.put(fmt.Sprintf("%d.toml", i), toml(""))
		}
	})
	w.counts(100)
	w.holds(true)
}

func TestGuardIgnoresAMassMove(t *testing.T) {
	w := hundred(t, "")
	w.edit("all.toml", toml(many(1, 100, ">2")))
	w.deleteFiles(0, 9)
	w.holds(false)
	w.pass(time.Second)
	w.serves(many(1, 100, ">2"))
	w.problems()
}

func TestGuardBlocksAnExportOfEndpointsAlone(t *testing.T) {
	all := many(1, 20, ">1")
	for _, text := range []string{"", objects("s001@1>1", false, true)} {
		w := newWorld(t, "", "services.json", objects(all, true, false), "slices.json", objects(all, false, true))
		w.edit("slices.json", text)
		w.pass(time.Hour)
		w.serves(all)
		w.holds(true)
	}
}

func TestGuardBlocksAnOverride(t *testing.T) {
	w := hundred(t, "")
	w.editSettings("[overrides.\"*\"]\nendpoints = []")
	w.serves(many(1, 100, ">1"))
	w.problems("stillproxy.toml*guard blocked")
	w.holds(true)
	w.reload(true)
	w.serves(many(1, 100, ""))
}

// elsewhere moves the services of a summary to other addresses.
func elsewhere(summary, network string) string {
	return strings.ReplaceAll(summary, "@", "@"+network+".")
}

func (w *world) firstAddress(want string) {
	w.t.Helper()
	if got := w.Catalog.Services()[0].ClusterIPs[0].String(); got != want {
		w.t.Fatalf("the first service is at %s, want %s; problems: %v", got, want, w.allProblems())
	}
}

var exportFormats = map[string]func(string) string{"a.json": exported, "a.toml": func(summary string) string { return published(7, summary) }}

func TestGuardCountsAddressesAndNotNames(t *testing.T) {
	all := many(1, 40, ">1")
	for name, write := range exportFormats {
		w := newWorld(t, withRange, name, write(all))
		w.edit(name, write(strings.ReplaceAll(all, "s0", "renamed")))
		w.problems()
		w.edit(name, write(all))
		w.edit(name, write(elsewhere(all, "172.21.9")))
		for range 2 {
			w.pass(time.Hour)
			w.firstAddress("172.21.0.1")
			w.problems("40 of 40 services*reload --force")
			w.restart(t.TempDir(), nil)
		}
		w.reload(true)
		w.firstAddress("172.21.9.1")
		w.problems()
	}
}

func TestGuardCountsOutsideAndSharedAddresses(t *testing.T) {
	var shared strings.Builder
	for i := range 20 {
		fmt.Fprintf(&shared, "[services.s%d]\ncluster_ip = '172.21.0.1'\nports = [%d]\nexternal_ips = ['192.0.2.%[2]d']\n\n", i, 1+i)
	}
	first, _, _ := strings.Cut(shared.String(), "\n\n")
	for _, next := range []string{first, strings.ReplaceAll(shared.String(), "external_ips", "#")} {
		w := newWorld(t, "", "a.toml", shared.String())
		w.edit("a.toml", next)
		w.holds(true)
	}
}

func TestGuardCountsPortsAndEndpointsThatServeNone(t *testing.T) {
	const (
		web      = "cluster_ip = '172.21.0.NN'\nendpoints = ['10.0.0.1']\nports = "
		nodePort = "endpoints = ['10.0.0.1']\nports = [{ port = 80, node_port = 300NN }]"
	)
	twenty := func(name, body string) (text string) {
		for i := 10; i < 30; i++ {
			text += strings.ReplaceAll("[services."+name+"NN]\n"+body+"\n", "NN", fmt.Sprint(i))
		}
		return text
	}
	for _, c := range []struct {
		from, to string
		blocked  bool
	}{
		{web + "[80]", web + "[8080]", true},
		{web + "[80]", web + "['80/udp']", true},
		{web + "[80, 443]", web + "[443]", false},
		{web + "[{ port = 80, node_port = 300NN }]", web + "[80]", true},
		{nodePort, strings.Replace(nodePort, "300", "301", 1), true},
		{web + "[80]", strings.Replace(web, "10.0.0.1", "fd00::1", 1) + "[80]", true},
		{web + "[80]", web + "[443, { port = 80, target_port = 81, node_port = 300NN }]", false},
		{web + "[80]", web + "['70-90']", false},
		{nodePort, strings.Replace(nodePort, "= 80", "= 81", 1), false},
	} {
		for _, name := range []string{"s", "renamed"} {
			w := newWorld(t, "", "a.toml", twenty("s", c.from))
			first := w.Catalog.Services()[0]
			w.edit("a.toml", twenty(name, c.to))
			if w.pass(time.Hour); w.held() != c.blocked || (w.Catalog.Find(first.Name) == first) != c.blocked {
				t.Errorf("%+v as %s: blocked is %v; problems: %v", c, name, w.held(), w.allProblems())
			}
		}
	}

	all := exported(many(1, 20, ">1"))
	w := newWorld(t, "", "a.json", all)
	w.edit("a.json", strings.ReplaceAll(all, `[{"port":80}],"endpoints"`, `[{"name":"other","port":80}],"endpoints"`))
	w.holds(true)

	w = newWorld(t, "", "a.toml", twenty("s", web+"[80]\nexternal_ips = ['192.0.2.NN']"))
	before := w.Catalog.Revision()
	w.editSettings("[overrides.\"*\"]\nexternal_ips = []")
	if w.holds(true); w.Catalog.Revision() != before {
		t.Error("an override that is reported as blocked has taken effect")
	}
}

func TestAnotherClustersRangeDoesNotTakeTheRouteOfBlockedServices(t *testing.T) {
	all := many(1, 20, ">1")
	w := newWorld(t, "", "a.toml", published(3, all)+withRange+"nodes = '10.1.1.1'")
	w.edit("a.toml", published(2, elsewhere(all, "10.96.0"))+`service_cidr = "10.96.0.0/12"`)
	if len(w.Catalog.Cluster().Nodes) != 1 {
		t.Error("the nodes are gone")
	}
	for range 2 {
		w.holds(true)
		if got := fmt.Sprint(w.ServiceCIDRs, w.SourceRevision); !strings.Contains(got, "172.21.0.0/16") || w.SourceRevision == 2 {
			t.Errorf("ranges and revision: %s", got)
		}
		w.restart(t.TempDir(), nil)
	}
	w.reload(true)
	if got := fmt.Sprint(w.ServiceCIDRs, w.SourceRevision); got != "[10.96.0.0/12] 2" {
		t.Errorf("ranges and revision: %s", got)
	}
}

func TestMoveToAnotherServiceRangeIsNotBlocked(t *testing.T) {
	all := many(1, 40, ">1")
	for name, write := range map[string]func(string) string{"a.json": exported, "a.toml": toml} {
		for _, from := range []string{withRange, ""} {
			for _, to := range []string{`service_cidr = "10.96.0.0/12"`, `service_cidr = ["172.21.0.0/16", "10.96.0.0/12"]`} {
				for first := range 2 {
					w := newWorld(t, from, name, write(all))
					steps := []func(){func() { w.editSettings(to) }, func() { w.edit(name, write(elsewhere(all, "10.96.0"))) }}
					steps[first]()
					w.pass(time.Minute)
					w.firstAddress("172.21.0.1")
					steps[1-first]()
					w.firstAddress("10.96.0.1")
					w.problems()
				}
			}
		}
	}
}

func TestGuardCountsTheLastMinute(t *testing.T) {
	for _, c := range []struct {
		settings string
		apart    time.Duration
		left     int
	}{{"", 500 * time.Millisecond, 25}, {"", 10 * time.Second, 0}, {"max_removal = 1", 500 * time.Millisecond, 0}} {
		w := newWorld(t, c.settings)
		for i := 1; i <= 50; i++ {
			w.edit(fmt.Sprintf("%d.toml", i), toml(many(i, i, ">1")))
			w.pass(time.Millisecond)
		}
		for i := 1; i <= 50; i++ {
			w.edit(fmt.Sprintf("%d.toml", i), "")
			w.pass(c.apart)
		}
		w.pass(time.Hour)
		w.reload(false)
		w.restart(t.TempDir(), nil)
		w.counts(c.left)
		w.holds(c.left > 0)
	}
}

func TestServicesThatComeAndGoNeverAddUp(t *testing.T) {
	w := newWorld(t, "", "a.json", exported(many(1, 5, ">1")))
	for i := 6; i < 200; i += 4 {
		w.edit("a.json", exported(many(1, 5, ">1")+" "+many(i, i+3, ">1")))
		w.pass(time.Second)
		w.counts(9)
	}
	// Neither do those that are back, as in a rolling restart.
	w.edit("a.json", exported(many(1, 30, ">1")))
	for i := 1; i < 30; i++ {
		w.edit("a.json", exported(many(1, i-1, ">2")+" "+many(i, i, "")+" "+many(i+1, 30, ">1")))
		w.pass(time.Second)
		w.holds(false)
	}
}

func TestExportMayNotBeEmptied(t *testing.T) {
	for name, write := range exportFormats {
		for _, c := range []struct {
			settings, from, next string
			left                 int
		}{
			{"", many(1, 3, ">1"), write(""), 3},
			{"", many(1, 9, ">1") + " kubernetes@99>1", write("kubernetes@99>2"), 10},
			{"", many(1, 4, ">1") + " idle@5 kubernetes@99>1", write(many(1, 4, "") + " idle@5 kubernetes@99>1"), 6},
			{"", many(1, 4, ""), write("s001@1"), 1},
			{"", many(1, 1, ">1"), write(""), 0},
			{"", many(1, 10, ">1"), write("s001@1>1"), 1},
			{"", many(1, 9, ">1"), "", 10},
			{"max_removal = 1", many(1, 10, ">1"), write(""), 0},
		} {
			w := newWorld(t, c.settings, name, write(c.from), "own.toml", toml("own@200>1"))
			w.edit(name, c.next, "own.toml", toml(""))
			for range 2 {
				w.pass(time.Hour)
				w.counts(c.left)
				w.holds(c.left > 1)
				w.restart(t.TempDir(), nil)
			}
		}
	}
}

func TestBlockedChangeIsBlockedWhole(t *testing.T) {
	for name, write := range map[string]func(string) string{"a.json": exported, "a.toml": exportFormats["a.toml"], "own.toml": toml} {
		w := newWorld(t, "", name, write(many(1, 40, ">1")))
		for _, endpoint := range []string{">2", ">3"} {
			w.edit(name, write(many(1, 10, endpoint)+" "+many(11, 20, "")+" "+many(41, 41, endpoint)))
			for range 2 {
				w.pass(time.Hour)
				w.serves(many(1, 40, ">1"))
				w.problems("30 of 40")
				w.restart(t.TempDir(), nil)
			}
		}
		w.reload(true)
		w.serves(many(1, 10, ">3") + " " + many(11, 20, "") + " " + many(41, 41, ">3"))
	}
}

func TestSaveThatIsBlockedByLaterOnesIsUndone(t *testing.T) {
	w := hundred(t, "")
	w.edit("0.toml", toml("s001@1>2"))
	w.deleteFiles(1, 6)
	w.pass(time.Hour)
	w.serves(many(1, 100, ">1"))
}

func TestBlockedSettingsFileIsRejectedWhole(t *testing.T) {
	w := newWorld(t, toml(many(1, 20, ">1")))
	w.editSettings("stale_after = '1h'\n" + toml("s001@1>2"))
	for range 2 {
		w.pass(time.Hour)
		w.serves(many(1, 20, ">1"))
		w.problems("stillproxy.toml*19 of 20")
		if w.Settings.StaleAfter != 0 {
			t.Error("the blocked settings are used")
		}
		w.restart(t.TempDir(), nil)
	}
}

func TestBlockedExportOfEndpointsIsBlockedWhole(t *testing.T) {
	all := many(1, 20, ">1")
	w := newWorld(t, "", "services.json", objects(all, true, false), "slices.json", objects(all, false, true))
	w.edit("slices.json", objects("s001@1>2", false, true))
	w.pass(time.Hour)
	w.serves(all)
	w.edit("slices.json", objects(many(1, 19, ">3"), false, true))
	w.pass(time.Hour)
	w.serves(many(1, 19, ">3") + " s020@20")
	w.problems()
}

func TestChangeMayNotLeaveNoneOfThree(t *testing.T) {
	for count, left := range map[int]int{2: 0, 3: 3, 10: 10} {
		w := newWorld(t, "")
		for i := 1; i <= count; i++ {
			w.edit(fmt.Sprintf("%d.toml", i), toml(many(i, i, ">1")))
		}
		w.deleteFiles(1, count)
		for range 2 {
			w.pass(time.Hour)
			w.counts(left)
			w.holds(left > 0)
			w.restart(t.TempDir(), nil)
		}
		w.reload(true)
		w.counts(0)
	}
	w := newWorld(t, "", "a.toml", toml(many(1, 3, ">1")))
	w.edit("a.toml", toml(many(4, 6, ">1")))
	w.pass(time.Second)
	w.serves(many(4, 6, ">1"))
}

func TestBlockedExportAndRemovalsByHandAreJudgedApart(t *testing.T) {
	w := newWorld(t, "", "a.json", exported(many(1, 40, ">1")), "own.toml", toml("x@101>1 y@102>1"))
	w.edit("a.json", "", "own.toml", toml("x@101>1"))
	w.pass(time.Hour)
	w.counts(41)
	w.restart(t.TempDir(), func() { w.put("own.toml", "") })
	w.counts(40)
	w.holds(true)

	// Where neither is too much alone, they count together.
	w = newWorld(t, "", "a.json", exported(many(1, 10, ">1")), "own.toml", toml(many(11, 20, ">1")))
	w.edit("a.json", "", "own.toml", "")
	w.pass(time.Hour)
	w.counts(20)
}

// Whatever is saved, in whatever order, little is lost within a minute and nothing conflicts.
func TestNoRunOfSavesGetsPastTheGuard(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, "")
		for i := range 4 {
			w.edit(fmt.Sprintf("%d.toml", i), toml(many(10*i+1, 10*i+10, ">1")))
		}
		for range rapid.IntRange(1, 12).Draw(t, "saves") {
			i, shift := rapid.IntRange(0, 3).Draw(t, "file"), rapid.SampledFrom([]int{0, 0, 3, 10, 50}).Draw(t, "shift")
			text := ""
			for n := 10*i + 1; n <= 10*i+rapid.IntRange(0, 10).Draw(t, "left"); n++ {
				text += toml(fmt.Sprintf("%s%03d@%d%s", rapid.SampledFrom([]string{"s", "s", "r"}).Draw(t, "name"), n, n+shift, rapid.SampledFrom([]string{">1", ">1", ""}).Draw(t, "endpoint")))
			}
			w.edit(fmt.Sprintf("%d.toml", i), text)
			w.pass(time.Duration(rapid.IntRange(0, 2000).Draw(t, "ms")) * time.Millisecond)
			w.checkSound()
		}
		answering := 0
		for _, s := range w.Catalog.Services() {
			if s.ClusterIPs[0].As4()[3] <= 40 && len(s.Endpoints) > 0 {
				answering++
			}
		}
		if answering < 20 {
			t.Fatalf("%d of the 40 addresses answer: %s", answering, summary(w.Catalog))
		}
	})
}

func TestFilesPutBackOneByOneRightAfterABlockLoseNoService(t *testing.T) {
	w := newWorld(t, "", "a.toml", toml(many(1, 20, "1")), "b.toml", toml(many(21, 25, "1")))
	w.edit("a.toml", "# none", "b.toml", "# none")
	w.pass(500 * time.Millisecond)
	w.edit("a.toml", toml(many(1, 20, "1")))
	w.counts(25)
	w.pass(100 * time.Millisecond)
	w.edit("b.toml", toml(many(21, 25, "1")))
	w.counts(25)
	w.problems()
}
