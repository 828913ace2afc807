package source

import (
	"fmt"
	"strings"
	"testing"
)

const pastMaxRules = "past the limit of 1500000"

// items lists count things, numbered from 1. The format gets that number, and its high and low bytes.
func items(count int, format string) string {
	list := make([]string, count)
	for i := range list {
		list[i] = fmt.Sprintf(format, i+1, (i+1)>>8, (i+1)&255)
	}
	return "[" + strings.Join(list, ",") + "]"
}

const aPort, anAddress = "%[1]d", `"10.1.%[2]d.%[3]d"`

// wide is a service with ports that count as 990, and the given keys.
func wide(n int, keys string) string {
	return fmt.Sprintf("[services.wide%d]\ncluster_ip = '172.21.1.%[1]d'\nports = %s\n%s\n", n, items(206, aPort), keys)
}

func endpointsKey(count int) string { return "endpoints = " + items(count, anAddress) }

func TestFileThatNeedsTooManyRulesKeepsItsLastGoodContent(t *testing.T) {
	for name, keys := range map[string]string{
		"endpoints":     endpointsKey(999),
		"addresses":     "external_ips = " + items(999, anAddress),
		"source ranges": "load_balancer_source_ranges = " + items(999, anAddress),
		"affinity":      endpointsKey(249) + "\nsession_affinity = 'ClientIP'",
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, withRange, "a.toml", toml("x@1>1"))
			w.edit("a.toml", toml("x@1>2")+wide(1, keys)+wide(2, keys))
			w.problems("a.toml*wide2*" + pastMaxRules)
			w.serves("x@1>1")
		})
	}
}

func TestServiceWaitsForRoomAmongAllFiles(t *testing.T) {
	w := newWorld(t, withRange, "b.toml", wide(1, endpointsKey(999)))
	w.edit("a.toml", wide(2, endpointsKey(900))+toml("x@1>1"))
	w.problems("a.toml*wide2*" + pastMaxRules)
	w.counts(2)
	w.restart(t.TempDir(), nil)
	w.problems("a.toml*wide2*" + pastMaxRules)

	w.edit("b.toml", wide(1, endpointsKey(400)))
	w.problems()
	w.counts(3)
	w.edit("b.toml", wide(1, endpointsKey(999)))
	w.problems("b.toml*wide1*" + pastMaxRules)
	if got := w.Catalog.Size().Endpoints; got != 1301 {
		t.Errorf("%d endpoints are active, want the 1301 of before", got)
	}
}

func TestHugeServicesOfAnExportCostOnlyThemselves(t *testing.T) {
	huge := func(n int) string {
		return fmt.Sprintf(`{"apiVersion":"v1","kind":"Service","metadata":{"name":"a%d"},`+
			`"spec":{"clusterIP":"172.21.1.%[1]d","ports":%s,"externalIPs":%s}},`,
			n, items(158, `{"name":"p%[1]d","port":%[1]d}`), strings.ReplaceAll(items(999, anAddress), `"10.1.`, fmt.Sprintf(`"10.%d.`, n)))
	}
	// Two of them would leave no room for all the small ones.
	small := "ports = " + items(20, aPort)
	export := strings.Replace(exported(many(1, 100, ">1")), "[", "["+huge(1)+huge(2), 1)
	w := newWorld(t, withRange+"[overrides.'s*']\n"+small+"\n", "a.json", export)
	w.problems("a.json*default/a2*" + pastMaxRules)
	w.counts(101)
}

func TestOverrideThatNeedsTooManyRulesIsNotUsed(t *testing.T) {
	for name, text := range map[string]string{"a.toml": toml(many(1, 20, ">1")), "a.json": exported(many(1, 20, ">1"))} {
		w := newWorld(t, withRange, name, text)
		w.editSettings(withRange + "[overrides.'*']\nports = " + items(300, aPort) + "\nload_balancer_source_ranges = " + items(300, anAddress))
		if said := fmt.Sprint(w.allProblems()); !strings.Contains(said, "settings are not used") || !strings.Contains(said, pastMaxRules) {
			t.Errorf("%s: problems: %s", name, said)
		}
		if got := w.Catalog.Size().Ports; got != 20 {
			t.Errorf("%s: %d ports are active, want 20", name, got)
		}
	}
}
