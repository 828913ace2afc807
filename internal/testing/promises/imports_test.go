package promises

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// layers go from the bottom up. A package may import its own layer and those
// below. It belongs to the longest name that it starts with.
var layers = [][]string{
	{"services", "internal/tomlvalue", "internal/version", "internal/screen", "internal/nudge"},
	{"internal/plan", "internal/config", "internal/health", "internal/netfilter"},
	{"render", "route", "internal/control", "internal/dataplane/backend"},
	{"internal/source", "internal/fleet", "internal/dataplane/iptables", "internal/dataplane/nftables"},
	{"internal/dataplane", "internal/history"},
	{"internal/daemon", "internal/inspect"},
	{"internal/cli"},
}

func layerOf(path string) (layer int) {
	layer, longest := len(layers), ""
	for i, names := range layers {
		for _, name := range names {
			if strings.HasPrefix(path+"/", "stillproxy/"+name+"/") && len(name) > len(longest) {
				layer, longest = i, name
			}
		}
	}
	return layer
}

func TestImportsPointOneWay(t *testing.T) {
	list := exec.Command("go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, ".")
	list.Dir = labtest.Root()
	out, err := list.Output()
	labtest.Check(t, err)
	rules := regexp.MustCompile(`^stillproxy/(render|internal/dataplane/(ip|nf)tables)$`)
	mayKnowRules := regexp.MustCompile(`^stillproxy/internal/(dataplane|inspect/(doctor|explain|trace))`)
	for line := range strings.Lines(string(out)) {
		words := strings.Fields(line)
		if !strings.HasPrefix(words[0], "stillproxy/") {
			continue
		}
		if layerOf(words[0]) == len(layers) {
			t.Errorf("%s is in no layer", words[0])
		}
		for _, imported := range words[1:] {
			if strings.HasPrefix(imported, "stillproxy/") && layerOf(imported) > layerOf(words[0]) {
				t.Errorf("%s imports %s, which is above it", words[0], imported)
			}
			if rules.MatchString(imported) && !mayKnowRules.MatchString(words[0]) {
				t.Errorf("%s imports %s, and so knows a rule syntax", words[0], imported)
			}
		}
	}
}
