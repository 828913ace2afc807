package source

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/services"
)

func TestInvalidFileKeepsItsLastGoodContentWhileOthersChange(t *testing.T) {
	w := newWorld(t, withRange, "a.toml", toml("x@1>1 y@2>1"), "b.toml", toml("z@3>1"))
	for text, problem := range map[string]string{
		typo:                        "a.toml:1",
		toml("x@1>2 y@10.9.9.9>1"):  "a.toml:6*outside the service range",
		toml("x@1>2 y@1>1"):         "a.toml:6*already used by default/x",
		toml("x@1>2 y@127.0.0.1>1"): "a.toml:6*loopback",
	} {
		w.edit("a.toml", text, "b.toml", toml("z@3>2"))
		w.pass(time.Hour)
		w.serves("x@1>1 y@2>1 z@3>2")
		w.problems(problem)
		if a := w.Sources[1]; !a.Rejected || a.Services != 2 || w.Sources[2].Rejected {
			t.Errorf("sources: %+v", w.Sources)
		}
	}
	w.edit("a.toml", toml("x@1>3 y@2>1"))
	w.serves("x@1>3 y@2>1 z@3>2")
	w.problems()
}

func TestUnchangedServicesKeepTheirPointers(t *testing.T) {
	const overrides = "[overrides.\"*\"]\nallow_from = \"10.0.0.0/8\"\n"
	w := newWorld(t, overrides, "a.toml", toml("a@1>1 b@2>1"), "b.json", exported("c@3>1 d@4>1"))
	before := w.Catalog
	w.edit("a.toml", toml("a@1>1 b@2>1")+"# a remark\n", "b.json", exported("c@3>1 d@4>1")+" ")
	w.editSettings(overrides + "# a remark")
	if w.Catalog != before {
		t.Error("a change without meaning gave a new catalog")
	}
	w.edit("a.toml", toml("a@1>1 b@2>2"), "b.json", exported("c@3>1 d@4>2"))
	for i, s := range w.Catalog.Services() {
		if kept := s == before.Services()[i]; kept != (i%2 == 0) || len(s.AllowFrom) != 1 {
			t.Errorf("%s: same pointer is %v, allow_from %v", s.Name, kept, s.AllowFrom)
		}
	}
}

func TestConflictsBetweenFiles(t *testing.T) {
	t.Run("with none active the first wins", func(t *testing.T) {
		w := newWorld(t, "", "a.toml", toml("x@1>1"), "b.toml", toml("x@2>2 y@1>2 z@3>2"))
		w.serves("x@1>1 z@3>2")
		w.problems("b.toml:1*also defined at*a.toml:1", "b.toml:6*already used by default/x")
	})
	t.Run("the one active wins, until it goes", func(t *testing.T) {
		w := newWorld(t, "", "b.toml", toml("x@1>1"))
		w.edit("a.toml", toml("y@1>2 z@3>2"), "b.toml", toml("x@1>5"))
		w.serves("x@1>5 z@3>2")
		w.restart(t.TempDir(), nil)
		w.serves("x@1>5 z@3>2")
		w.problems("a.toml:2*already used")
		w.edit("b.toml", "")
		w.pass(time.Second)
		w.serves("y@1>2 z@3>2")
		w.problems()
	})
	t.Run("a service that moves to a taken address stays where it was", func(t *testing.T) {
		w := newWorld(t, "", "a.toml", toml("x@1>1"), "b.toml", toml("y@2>1"))
		w.edit("a.toml", toml("x@2>2"), "b.toml", toml("y@2>2"), "c.toml", toml("z@1>1"))
		w.serves("x@1>1 y@2>2")
		w.problems("a.toml:2*used by default/y", "c.toml:2*used by default/x")
		w.restart(t.TempDir(), nil)
		w.serves("x@1>1 y@2>2")
		w.editSettings("[overrides.x]\nendpoints = \"10.0.0.9\"")
		w.serves("x@1>9 y@2>2")
	})
	t.Run("a swap is none", func(t *testing.T) {
		w := newWorld(t, "", "a.toml", toml("x@1>1"), "b.toml", toml("y@2>2"))
		w.edit("a.toml", toml("x@2>1"), "b.toml", toml("y@1>2"))
		w.serves("x@2>1 y@1>2")
		w.edit("a.toml", toml("x@1>1"))
		w.serves("x@2>1 y@1>2")
		w.edit("b.toml", toml("y@2>2"))
		w.serves("x@1>1 y@2>2")
		w.problems()
	})
	t.Run("an editor's save gives the loser no opening", func(t *testing.T) {
		w := newWorld(t, "", "b.toml", toml("x@1>1"))
		w.edit("a.toml", toml("x@2>2 y@1>2"))
		w.edit("b.toml", "")
		w.serves("x@1>1")
		w.edit("b.toml", toml("x@1>3"))
		w.serves("x@1>3")
	})
	t.Run("a service that cannot move yet keeps its address from others", func(t *testing.T) {
		w := newWorld(t, "", "a.toml", toml("x@1>1"), "b.toml", toml("y@2>1 z@3>1"))
		w.edit("c.toml", toml("x@2>2"), "b.toml", toml("y@2>1 z@1>1"))
		w.edit("a.toml", "")
		w.pass(time.Minute)
		w.serves("x@1>1 y@2>1 z@3>1")
	})
	t.Run("a renamed service takes its own address at once", func(t *testing.T) {
		w := newWorld(t, "", "a.toml", toml("x@1>1"))
		w.edit("a.toml", toml("y@1>1"))
		w.serves("y@1>1")
		w.problems()
	})
}

func TestExportLosesAConflictPortByPort(t *testing.T) {
	const holder = "[services.a]\ncluster_ip = '172.21.0.1'\nexternal_ips = '192.0.2.1'\nports = { port = 80, node_port = 30080 }\n"
	loser := func(endpoint int) string {
		return fmt.Sprintf("[services.b]\ncluster_ip = '172.21.0.2'\nexternal_ips = '192.0.2.1'\nendpoints = '10.0.0.%d'\n"+
			"ports = [80, { port = 443, node_port = 30080 }]\n", endpoint)
	}
	w := newWorld(t, "", "z.toml", holder)
	has := func(want string) {
		t.Helper()
		ports := w.Catalog.Services()[w.Catalog.Size().Services-1].Ports
		if got := fmt.Sprint(ports[0].NotAt.List(), ports[1].NotAt.List(), ports[1].NodePort); got != want {
			t.Fatalf("not at, and node port: %s, want %s", got, want)
		}
		w.checkSound()
	}
	w.edit("b.toml", loser(1))
	w.serves("a@1")
	for endpoint := 1; endpoint <= 2; endpoint++ {
		w.edit("b.toml", loser(endpoint)+published(1, ""))
		before := w.Catalog
		if w.reload(false); w.Catalog.TouchedSince(before) != nil {
			t.Error("a reload gave a new definition")
		}
		for range 2 {
			w.serves(fmt.Sprint("a@1 b@2>", endpoint))
			w.problems("b.toml*already used by default/a*its other addresses")
			has("[192.0.2.1] [] 0")
			w.restart(t.TempDir(), nil)
		}
	}
	w.edit("z.toml", "")
	has("[192.0.2.1] [] 0")
	w.pass(time.Second)
	w.problems()
	has("[] [] 30080")
}

func TestMoveBetweenFilesHasNoGap(t *testing.T) {
	for name, without := range map[string]string{"file deleted": "", "file edited": toml("")} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "", "a.toml", toml("x@1>1"))
			w.edit("a.toml", without)
			w.pass(250 * time.Millisecond)
			w.serves("x@1>1")
			w.problems()
			w.edit("b.toml", toml("x@1>2"))
			w.serves("x@1>2")

			w.edit("c.toml", toml("x@1>3"))
			w.edit("b.toml", without)
			w.serves(map[string]string{"file deleted": "x@1>2", "file edited": "x@1>3"}[name])
			w.pass(time.Second)
			w.serves("x@1>3")
			w.problems()

			w.edit("c.toml", without)
			w.pass(files.MoveTime)
			w.serves("")
		})
	}
}

func TestRemovalWaitsForAFileThatIsBeingRead(t *testing.T) {
	w := newWorld(t, "", "a.toml", toml("x@1>1"), "old.json", exported("y@2>1"))
	w.dirtySince = w.now
	w.edit("a.toml", "", "old.json", "")
	w.pass(time.Second)
	w.serves("x@1>1 y@2>1")
	w.pass(time.Minute)
	w.serves("y@2>1")
	w.dirtySince = time.Time{}
	w.edit("new.json", exported("y@2>2"))
	w.serves("y@2>2")
}

func TestEndpointSlicesMoveBetweenExportsWithoutAGap(t *testing.T) {
	w := newWorld(t, "", "services.json", objects("x@1>1", true, false), "old.json", objects("x@1>1", false, true))
	w.edit("old.json", "")
	w.serves("x@1>1")
	w.edit("renamed.json", objects("x@1>2", false, true))
	w.pass(time.Second)
	w.serves("x@1>2")
}

func TestInvalidObjectInAnExportIsAWarning(t *testing.T) {
	for address, warning := range map[string]string{"127.0.0.1": "loopback", "10.9.9.9": "outside the service range", "3": "already used"} {
		t.Run(warning, func(t *testing.T) {
			w := newWorld(t, withRange, "a.json", exported("x@1>1 z@3>1"))
			w.edit("a.json", exported("x@"+address+">1 z@3>2"))
			for range 2 {
				w.pass(time.Hour)
				w.serves("x@1>1 z@3>2")
				w.problems()
				w.warnings("default/x*" + warning)
				w.restart(t.TempDir(), func() { w.put("a.json", exported("x@"+address+">1 z@3>2")) })
			}
			w.edit("a.json", exported("z@3>2"))
			w.pass(time.Second)
			w.serves("z@3>2")
		})
	}
}

func TestSettingsNeverTakeServicesDown(t *testing.T) {
	const nodePort = "[services.n]\ncluster_ip = \"172.21.0.9\"\nports = { port = 80, node_port = 30080 }\n"
	for text, problems := range map[string][]string{
		`service_cidr = `:                                   {"stillproxy.toml:1"},
		`service_cidr = "172.21.0.0/29"`:                    {"settings are not used", "default/n*outside the service range"},
		`protected_ports = 30080`:                           {"settings are not used", "default/n*protected_ports"},
		"[overrides.y]\nendpoints = \"127.0.0.1\"":          {"stillproxy.toml:2*loopback"},
		"[overrides.y]\ncluster_ip = \"172.21.0.1\"":        {"stillproxy.toml:2*already used", "settings are not used"},
		withRange + toml("own@10.9.9.9>1"):                  {"stillproxy.toml:3*outside the service range"},
		"[overrides.x]\nexternal_name = \"db.example.org\"": {"settings are not used", "default/x*only a DNS alias"},
	} {
		w := newWorld(t, withRange, "a.toml", toml("x@1>1")+nodePort, "b.json", exported("y@2>1"))
		w.editSettings(text)
		w.edit("c.toml", toml("z@3>1"))
		for range 2 {
			w.serves("n@9 x@1>1 y@2>1 z@3>1")
			for _, want := range problems {
				if !slices.ContainsFunc(w.allProblems(), func(p conditions.Condition) bool { return match([]conditions.Condition{p}, []string{want}) == nil }) {
					t.Errorf("%q: problems %q lack %q", text, w.allProblems(), want)
				}
			}
			if got := w.ServiceCIDRs; len(got) != 1 || got[0].Bits() != 16 || len(w.Settings.Overrides) > 0 {
				t.Errorf("%q: the last good settings are gone: %+v", text, w.Settings)
			}
			w.restart(t.TempDir(), nil)
		}
	}
}

func TestRangeAndServicesChangeTogether(t *testing.T) {
	w := newWorld(t, withRange, "a.toml", toml("x@1>1"), "b.toml", toml("y@2>1"))
	w.editSettings(`service_cidr = "10.96.0.0/12"`)
	w.edit("a.toml", toml("x@10.96.0.11>1"))
	w.serves("x@1>1 y@2>1")
	w.edit("b.toml", toml("y@10.96.0.12>1"))
	w.serves("x@11>1 y@12>1")
	w.problems()
}

func TestRecordedRange(t *testing.T) {
	w := newWorld(t, "", "a.toml", toml("x@1>1"))
	w.edit("b.toml", "[cluster]\n"+`service_cidr = "10.96.0.0/12"`+"\n"+toml("y@2>1"))
	w.problems("b.toml:4*outside")
	if len(w.ServiceCIDRs) > 0 {
		t.Errorf("the range of a rejected file counts: %v", w.ServiceCIDRs)
	}
	w.edit("b.toml", "[cluster]\n"+`service_cidr = "10.96.0.0/12"`+"\n"+toml("y@10.96.0.2>1"))
	for range 2 {
		w.serves("x@1>1 y@2>1")
		w.problems("a.toml:2*outside")
		w.restart(t.TempDir(), nil)
	}
	if want := netip.MustParsePrefix("10.96.0.0/12"); !slices.Equal(w.ServiceCIDRs, []netip.Prefix{want}) {
		t.Errorf("ranges: %v", w.ServiceCIDRs)
	}
}

func TestOverrideThatMatchesNothingIsAWarning(t *testing.T) {
	w := newWorld(t, "[overrides.wbe]\nallow_from = \"10.0.0.0/8\"\n[overrides.\"other/*\"]\nallow_from = \"10.0.0.0/8\"", "a.toml", toml("web@1>1"))
	w.warnings("stillproxy.toml:1*default/wbe matches no service")
}

func TestMissingDirectoryKeepsItsFiles(t *testing.T) {
	w := newWorld(t, "")
	w.dirMissing = true
	w.reload(false)
	w.problems()

	w.dirMissing = false
	w.edit("a.toml", toml("x@1>1"))
	w.dirMissing = true
	for range 2 {
		w.reload(true)
		w.serves("x@1>1")
		w.problems("services.d: no such directory")
		w.restart(t.TempDir(), nil)
	}
}

func TestNothingValidLeavesTheKernelAlone(t *testing.T) {
	w := newWorld(t, "", "a.toml", typo)
	if w.edit("b.toml", toml("")); !w.Nothing {
		t.Error("an empty catalog would be applied")
	}
	if w.edit("b.toml", toml("x@1>1")); w.Nothing {
		t.Error("what is valid is not applied")
	}
	if w.restart(t.TempDir(), func() { w.put("b.toml", "") }); w.Nothing {
		t.Error("a deletion is not applied")
	}
	w.serves("")
}

func TestStaleExport(t *testing.T) {
	w := newWorld(t, `stale_after = "1m"`, "a.json", exported("x@1>1"), "b.toml", toml("y@2>1"))
	w.pass(59 * time.Second)
	w.problems()
	w.pass(time.Second)
	w.problems("a.json*stale")
	w.serves("x@1>1 y@2>1")
	w.edit("a.json", exported("x@1>1"))
	w.problems()
}

func TestTotalLimits(t *testing.T) {
	endpoints := make([]services.Endpoint, services.MaxEndpoints/2)
	sized := func(namespace string, count int, endpoints []services.Endpoint) *files.Reading {
		list := make([]*services.Service, count)
		for i := range list {
			list[i] = &services.Service{Name: services.Name{Namespace: namespace, Name: strconv.Itoa(i)}, Headless: true, Endpoints: endpoints}
		}
		return &files.Reading{Content: &files.Content{Kind: files.Services, Document: &services.Document{Services: list}}}
	}
	w := newWorld(t, "")
	w.files[worldDir+"/b.toml"] = sized("b", 2, endpoints)
	w.reload(false)
	w.problems()
	w.files[worldDir+"/a.toml"], w.files[worldDir+"/c.toml"] = sized("a", 1, endpoints[:1]), sized("c", services.MaxServices-1, nil)
	w.reload(false)
	w.problems("a.toml*1000001 endpoints, past the limit of 1000000", "c.toml*100001 services, past the limit of 100000")
	w.counts(2)
}
