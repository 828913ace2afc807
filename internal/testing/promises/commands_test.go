package promises

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/BurntSushi/toml"

	"stillproxy/internal/testing/lab/labtest"
)

func matches(pattern, text string) (found []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}

// help returns what a command line prints once --help keeps it from doing anything.
func help(t *testing.T, command string, rest ...string) (string, bool) {
	out, err := exec.Command(labtest.StaticBinary(t), append(append(strings.Fields(command)[1:], "--help"), rest...)...).CombinedOutput()
	return string(out), err == nil
}

// tryCommand returns the line for a command and maybe a flag, or nothing if there is none such.
func tryCommand(t *testing.T, command string, flag ...string) string {
	line := strings.Join(append([]string{command}, flag...), " ")
	switch out, ok := help(t, command, flag...); {
	case ok && strings.Contains(out, "Usage:\n  "+command):
		return line
	case strings.Contains(out, "flag needs an argument"):
		return line + " VALUE"
	}
	return ""
}

func TestCommandsAndFlags(t *testing.T) {
	found := lines{}
	if renewing() {
		listCommands(t, found, "stillproxy")
		// Help leaves out what is hidden, so try each word that the code has.
		files, _ := filepath.Glob(filepath.Join(tree(), "internal/cli/*.go"))
		for _, file := range files {
			code, err := os.ReadFile(file)
			labtest.Check(t, err)
			for _, word := range matches(`"([a-z][a-z0-9-]+)[" ]`, string(code)) {
				found[tryCommand(t, "stillproxy "+word)], found[tryCommand(t, "stillproxy run", "--"+word)] = true, true
			}
		}
		delete(found, "")
	}
	labtest.Check(t, keeps(t, "commands.txt", found, func(line string) bool {
		if command, flag, ok := strings.Cut(strings.TrimSuffix(line, " VALUE"), " -"); ok {
			return tryCommand(t, command, "-"+flag) == line
		}
		return tryCommand(t, line) == line
	}))
}

func listCommands(t *testing.T, found lines, command string) {
	found[command] = true
	text, _ := help(t, command)
	_, usage, _ := strings.Cut(text, "\nUsage:")
	commands, flags, _ := strings.Cut(usage, "\nFlags:")
	for _, flag := range append(matches(`(?m)^  (-\w),`, flags), matches(`(?m)^  (?:-\w,|   ) (--[\w-]+)`, flags)...) {
		found[tryCommand(t, command, flag)] = true
	}
	_, commands, _ = strings.Cut(commands, "Available Commands:")
	for _, name := range matches(`(?m)^  ([\w-]+) `, commands) {
		listCommands(t, found, command+" "+name)
	}
}

// testdata/tour is the release's examples/tour, which has every setting and
// service key. An unknown key is an error, so they work while it passes.
func TestSettingsAndRevision(t *testing.T) {
	if renewing() {
		labtest.Check(t, os.RemoveAll("testdata/tour"), os.CopyFS("testdata/tour", os.DirFS(filepath.Join(tree(), "examples/tour"))))
	}
	h := newHost(t)
	var report struct{ Revision string }
	labtest.Check(t, json.Unmarshal([]byte(labtest.Stillproxy(t, h, "check", "--json")), &report))
	found := lines{"revision " + report.Revision: true}
	files, _ := filepath.Glob("testdata/tour/services.d/*")
	for _, file := range append(files, "testdata/tour/stillproxy.toml") {
		meta, err := toml.DecodeFile(file, new(any))
		labtest.Check(t, err)
		for _, key := range meta.Keys() {
			if len(key) > 1 && (key[0] == "services" || key[0] == "overrides") {
				key = append([]string{key[0], "NAME"}, key[2:]...)
			}
			found[strings.Join(key, ".")] = true
		}
	}
	labtest.Check(t, keeps(t, "settings.txt", found, found.has))
}

func TestChainNames(t *testing.T) {
	h, found := newHost(t), lines{}
	for _, family := range [][]string{{"render"}, {"render", "--ipv6"}} {
		for _, chain := range matches(`(?m)^:(\S+)`, labtest.Stillproxy(t, h, family...)) {
			found.add("%s: %s", strings.Join(family, " "), chain)
		}
	}
	// Many services bring out the trees, of whose chains only the prefixes count.
	var many strings.Builder
	for i := range 200 {
		fmt.Fprintf(&many, `[services.s%[1]d]
cluster_ip = "172.21.9.%[1]d"
ports = [{ port = 80, node_port = %[2]d }]
endpoints = ["172.20.11.%[1]d", "192.0.2.%[1]d"]
external_ips = ["192.0.2.%[1]d"]
external_traffic_policy = "Local"
health_check_node_port = %[3]d
`, 20+i, 31000+i, 32000+i)
	}
	labtest.Check(t, h.WriteSource("many.toml", many.String()))
	for _, prefix := range matches(`(?m)^:([A-Z]+-[A-Z]+-)`, labtest.Stillproxy(t, h, "render")) {
		found.add("prefix: %s", prefix)
	}
	labtest.Check(t, keeps(t, "chains.txt", found, found.has))
}
